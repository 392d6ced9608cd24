"""The registry of targets. Importing a target imports no framework; using it does."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from irconv.core.interfaces.target import Target

# The targets that `irconv ops` lists. TorchScript and SavedModel reuse their tables.
MAIN = ("keras", "onnx", "tf", "torch")
NAMES = (*MAIN, "torchscript", "savedmodel", "tflite", "gluon", "npy")
ADDED: dict[str, Target] = {}  # by plugins


def names() -> tuple[str, ...]:
    """The names of the built-in targets, followed by those that plugins added."""
    return (*NAMES, *ADDED)


def target(name: str) -> Target:
    """Look a target up by name. `npy` is not a `Target`, since it takes no graph."""
    return ADDED.get(name) or importlib.import_module(f"{__name__}.{name}").TARGET


def loader(name: str) -> Any:
    """The target, or a module that imports sooner and has its `load` and `load_to_train`."""
    return (
        importlib.import_module(f"{__name__}.runners.pytorch") if name == "torch" else target(name)
    )
