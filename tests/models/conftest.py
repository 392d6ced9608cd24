"""These tests download pretrained models by name, so `make models` runs them, not `make test`."""

from pathlib import Path

import huggingface_hub
import pytest


@pytest.fixture(scope="session")
def download():
    """Gives a model's snapshot in the hub's cache, without the files for other frameworks."""
    patterns = ["*.json", "*.txt", "model.safetensors", "model-*.safetensors"]
    return lambda name: Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
