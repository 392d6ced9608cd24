import pytest

from irconv.verification import sharing_workers


@pytest.fixture(scope="session", autouse=True)
def _shared_children():
    """Importing a framework afresh for every verified build would take most of the time."""
    with sharing_workers():
        yield
