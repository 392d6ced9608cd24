"""The `irconv` command. Nothing heavy is imported until a command runs."""

import atexit
import gc
import os
import signal

from irconv.core.host import NO_SPINNING


def main() -> None:
    """The entry point."""
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback before a command takes it over
    os.environ.setdefault(*NO_SPINNING)
    from irconv.cli.commands import app

    # A graph is many small objects that live long. By default Python would look for garbage among
    # them every 700 allocations, and again as it exits.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    app(prog_name="irconv")
