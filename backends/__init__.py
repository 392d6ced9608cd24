"""The targets. Importing one imports no framework; using it does."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from irconv.core.target import Target

NAMES = ("keras", "onnx", "tf", "torch")


def target(name: str) -> Target:
    return importlib.import_module(f"{__name__}.{name}").TARGET
