"""Compiles neural networks to PyTorch, Keras and TensorFlow, and checks the numbers.

The names in `__all__` are the whole public interface. Every submodule is internal.
"""

from irconv.api import build, list_ops, list_passes
from irconv.core.errors import (
    IrconvError,
    SetupError,
    SourceError,
    UnsupportedError,
    UsageError,
    VerificationError,
)
from irconv.report import Report

__all__ = [
    "IrconvError",
    "Report",
    "SetupError",
    "SourceError",
    "UnsupportedError",
    "UsageError",
    "VerificationError",
    "build",
    "list_ops",
    "list_passes",
]
