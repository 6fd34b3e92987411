"""The `oxccl` command, which the compiled module carries."""

import signal
import sys

from oxccl import _native, library


def main() -> None:
    # Python's own dispositions would outlast Ctrl-C, and pass to the program of `oxccl run`.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    _native.command(len(sys.orig_argv) - len(sys.argv), library())


if __name__ == "__main__":
    main()
