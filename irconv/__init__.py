"""Compiles neural networks to PyTorch, Keras and TensorFlow, and checks the numbers.

The public interface is the names in `__all__`, and `irconv.backend` for targets of your own.
Every other submodule is internal.
"""

import importlib as _importlib
import typing as _typing

from irconv.core.errors import (
    IrconvError,
    SetupError,
    SourceError,
    UnsupportedError,
    UsageError,
    VerificationError,
)

# These are loaded when first named, since a child process needs none of them.
_FUNCTIONS = "batch build diff inspect list_ops list_passes reduce transfer verify"
_ON_DEMAND = {
    **dict.fromkeys(_FUNCTIONS.split(), "api"),
    "BatchReport": "batching.summary",
    "DiffReport": "debug.difference",
    "InspectReport": "driver.inspection",
    "Plugin": "plugins",
    "Port": "core.ports",
    "ReduceReport": "driver.reduce.search",
    "Report": "driver.report",
    "TransferReport": "matching.result",
    **dict.fromkeys(["Verification", "VerifyReport"], "verification.result"),
}

if _typing.TYPE_CHECKING:
    from irconv.api import (
        batch,
        build,
        diff,
        inspect,
        list_ops,
        list_passes,
        reduce,
        transfer,
        verify,
    )
    from irconv.batching.summary import BatchReport
    from irconv.core.ports import Port
    from irconv.debug.difference import DiffReport
    from irconv.driver.inspection import InspectReport
    from irconv.driver.reduce.search import ReduceReport
    from irconv.driver.report import Report
    from irconv.matching.result import TransferReport
    from irconv.plugins import Plugin
    from irconv.verification.result import Verification, VerifyReport
else:

    def __getattr__(name):
        if name not in _ON_DEMAND:
            raise AttributeError(f"module 'irconv' has no attribute {name!r}")
        return getattr(_importlib.import_module(f"irconv.{_ON_DEMAND[name]}"), name)

    def __dir__():
        return sorted({*globals(), *_ON_DEMAND})


__all__ = [
    "BatchReport",
    "DiffReport",
    "InspectReport",
    "IrconvError",
    "Plugin",
    "Port",
    "ReduceReport",
    "Report",
    "SetupError",
    "SourceError",
    "TransferReport",
    "UnsupportedError",
    "UsageError",
    "Verification",
    "VerificationError",
    "VerifyReport",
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
