"""Compiles neural networks to PyTorch, Keras and TensorFlow, and checks the numbers.

The public interface is the names in `__all__`, and `irconv.backend` for targets of your own.
Every other submodule is internal.
"""

from irconv.api import build, list_ops, list_passes, verify
from irconv.batching.api import batch
from irconv.core.errors import (
    IrconvError,
    SetupError,
    SourceError,
    UnsupportedError,
    UsageError,
    VerificationError,
)
from irconv.debug.api import diff, inspect, reduce
from irconv.matching.api import transfer
from irconv.report import Report

__all__ = [
    "IrconvError",
    "Report",
    "SetupError",
    "SourceError",
    "UnsupportedError",
    "UsageError",
    "VerificationError",
    "batch",
    "build",
    "diff",
    "inspect",
    "list_ops",
    "list_passes",
    "reduce",
    "transfer",
    "verify",
]
