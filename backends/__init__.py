"""The targets. Importing one imports no framework; using it does."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from irconv.core.interfaces.target import Target

# Each of these has a table of operators. The others write one of them in another format.
MAIN = ("keras", "onnx", "tf", "torch")
NAMES = (*MAIN, "torchscript", "savedmodel", "tflite", "gluon", "npy")
ADDED: dict[str, Target] = {}  # by plugins


def names() -> tuple[str, ...]:
    return (*NAMES, *ADDED)


def target(name: str) -> Target:
    """Any but `npy`, which takes no graph."""
    return ADDED.get(name) or importlib.import_module(f"{__name__}.{name}").TARGET
