import signal

import pytest

from irconv.verification import sharing_workers


@pytest.fixture(scope="session", autouse=True)
def _shared_children():
    """Importing a framework afresh for every verified build would take most of the time."""
    with sharing_workers():
        yield


@pytest.fixture(scope="session", autouse=True)
def _heed_ctrl_c():
    """A suite run in the background ignores SIGINT, and so would the commands that it stops."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
