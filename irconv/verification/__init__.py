"""Runs the source and the written files in child processes, and compares what they give."""

import importlib
from typing import TYPE_CHECKING, Any

from irconv.verification.result import Settings, Verification

if TYPE_CHECKING:
    from irconv.verification.pool import sharing_workers
    from irconv.verification.verifier import Verifier

__all__ = ["Settings", "Verification", "Verifier", "sharing_workers"]

_ON_DEMAND = {
    "Verifier": "verifier",
    "sharing_workers": "pool",
}  # so that --no-verify starts faster


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_ON_DEMAND[name]}"), name)
