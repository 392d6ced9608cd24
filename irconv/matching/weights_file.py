"""Tells whether a transfer's output would replace more than an earlier file of weights."""

from __future__ import annotations

from pathlib import Path

from irconv.core.files import output_file


def check(path: Path, framework: str, force: bool) -> None:
    """Refuse to replace a whole model or a checkpoint, unless `force` is set."""
    if framework == "torch":
        from irconv.frontends.pytorch.loading.saved_files import is_state_file

        output_file.check_kind(path, "plain state dict", is_state_file, force)
    else:
        output_file.check_kind(path, "file of Keras weights", _is_keras_weights, force)


def _is_keras_weights(path: Path) -> bool:
    import h5py

    try:
        with h5py.File(path, "r") as file:
            is_weights = "layers" in file or "vars" in file or "layer_names" in file.attrs
            return is_weights and "model_config" not in file.attrs
    except OSError:
        return False
