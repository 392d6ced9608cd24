"""What inference knows of the contents of shape tensors."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
import sympy

from irconv.core.graph import Dim, dims
from irconv.core.shapes import sizes
from irconv.core.shapes.symbols import Symbols, expression, to_dim

_plain = np.frompyfunc(lambda item: int(item) if isinstance(item, sympy.Integer) else item, 1, 1)


def propagate(node: ir.Node, symbols: Symbols) -> None:
    found = sizes.compute(node, elements, lambda value, axis: expression(dims(value)[axis]))
    if found is not None and symbols.assumptions:
        items = (
            expression(symbols.simplified(to_dim(item))) if isinstance(item, sympy.Expr) else item
            for item in found.flat
        )
        found = sizes.pack(list(items)).reshape(found.shape)
    if found is not None:
        node.outputs[0].meta["elements"] = np.asarray(_plain(found), object)


def elements(value: ir.Value) -> np.ndarray | None:
    """Ints and sympy expressions, in the value's shape."""
    known = sizes.of_constant(value)
    return value.meta.get("elements") if known is None else known


def as_dims(value: ir.Value | None) -> list[Dim] | None:
    known = None if value is None else elements(value)
    return None if known is None else [to_dim(item) for item in known.flat]


def forget(value: ir.Value) -> None:
    value.meta.pop("elements", None)
