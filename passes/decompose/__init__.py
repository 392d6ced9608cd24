"""Operators in terms of simpler ones, for all targets. Every module here is auto-imported."""

import importlib
import pkgutil

from irconv.passes.decompose.registry import DECOMPOSITIONS, REMEDIES

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["DECOMPOSITIONS", "REMEDIES"]
