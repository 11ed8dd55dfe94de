import ctypes
import os
import pickle
import sys

import pytest

import ignis
import ignis.rdma.networkdirect
from ignis.rdma import networkdirect as nd

STATUSES = {name: value for name, value in vars(nd).items() if name.startswith("ND_")}


def test_the_statuses_are_microsofts() -> None:
    assert nd is ignis.rdma.networkdirect and len(set(STATUSES.values())) == 44
    assert (nd.ND_SUCCESS, nd.ND_TIMEOUT, nd.ND_PENDING) == (0, 0x102, 0x103)
    assert (nd.ND_BUFFER_OVERFLOW, nd.ND_CONNECTION_REFUSED) == (0x80000005, 0xC0000236)


def test_only_success_and_pending_pass_the_check() -> None:
    for name, value in STATUSES.items():
        for status in (value, ctypes.c_int32(value).value):
            if name in ("ND_SUCCESS", "ND_PENDING"):
                assert nd.check_status(status, "Connect") == value
                continue
            with pytest.raises(ignis.RdmaError, match=f"^Connect: .*{name}, {value:#010x}") as caught:
                nd.check_status(status, "Connect")
            error = pickle.loads(pickle.dumps(caught.value))
            assert (error.code, error.code_name) == (value, name)
    with pytest.raises(ignis.RdmaError, match="unknown status, 0x00000001"):
        nd.check_status(1, "Connect")


@pytest.mark.parametrize("status", [2**32, -(2**31) - 1, "ND_SUCCESS", 0.0, None])
def test_what_is_no_status_is_refused(status: int) -> None:
    with pytest.raises(ignis.InvalidArgumentError, match="32 bits"):
        nd.check_status(status, "Connect")


@pytest.mark.skipif(sys.platform == "win32", reason="this is Windows")
def test_other_systems_say_that_networkdirect_needs_windows() -> None:
    assert not nd.available() and "only on Windows" in str(nd.load_error())
    for call in (
        nd.startup,
        lambda: nd.startup("provider.dll"),
        nd.query_address_list,
        lambda: nd.open_adapter("127.0.0.1"),
        nd.cleanup,
        lambda: ignis.rdma.Adapter("127.0.0.1", provider="networkdirect", nd_provider="provider.dll"),
    ):
        with pytest.raises(ignis.ResourceError, match="only on Windows"):
            call()


@pytest.mark.skipif(
    sys.platform != "win32" or "IGNIS_ND_PROVIDER" not in os.environ,
    reason="needs Windows, and the software provider in IGNIS_ND_PROVIDER",
)
def test_addresses_are_listed_and_opened_between_startup_and_cleanup() -> None:
    assert nd.available() and nd.load_error() is None
    with pytest.raises(ignis.ResourceError, match="missing.dll"):
        nd.startup("missing.dll")
    with pytest.raises(ignis.ResourceError, match="missing.dll"):
        ignis.rdma.Adapter("127.0.0.1", provider="networkdirect", nd_provider="missing.dll")
    nd.startup()
    with pytest.raises(ignis.InvalidArgumentError, match="call `cleanup` first"):
        nd.startup(os.environ["IGNIS_ND_PROVIDER"])
    assert "127.0.0.1" in nd.query_address_list()
    with nd.open_adapter("127.0.0.1") as adapter:
        assert adapter.info["provider"] == "networkdirect" and adapter.handle
    nd.cleanup()
    for call in (nd.query_address_list, nd.cleanup):
        with pytest.raises(ignis.UsageError, match="call `startup`") as caught:
            call()
        assert caught.value.code == nd.ND_DEVICE_NOT_READY
