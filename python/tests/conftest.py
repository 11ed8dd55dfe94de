import os

os.environ |= {
    "IGNIS_INTERFACE": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "IGNIS_TIMEOUT": "120",
    "OMP_NUM_THREADS": "1",
}
