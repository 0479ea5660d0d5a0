"""The `samebits` command, and `python -m samebits`."""

import os
import signal
import sys
from typing import NoReturn

from . import _native


def _start_as_rust_does() -> None:
    # Python's handler would note a Ctrl-C, and act on it only once the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # A file that is opened later must not take the place of a closed standard stream.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def main() -> NoReturn:
    arguments = sys.argv[1:]
    if arguments[:1] == ["run"]:
        from ._run import main as run

        sys.exit(run(arguments[1:]))
    _start_as_rust_does()
    # Workers of `check` must find this very package. `-m` would look in the working folder first.
    path = [each for each in sys.path if isinstance(each, str)]
    worker = f"import sys; sys.path[:] = {path!a}; from samebits.__main__ import main; main()"
    sys.exit(_native.run_command(sys.executable, ["-c", worker], arguments))


if __name__ == "__main__":
    main()
