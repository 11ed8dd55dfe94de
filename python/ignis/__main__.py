"""The `ignis` command."""

import signal
import sys

from . import _native


def main() -> None:
    # Python's handler would not run until the command had returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # With -P, a folder named ignis in the working directory is not taken for this package.
    sys.exit(_native.command([sys.executable, "-P", "-m", "ignis"], sys.argv))


if __name__ == "__main__":
    main()
