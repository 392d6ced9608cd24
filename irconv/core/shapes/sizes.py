"""Shape arithmetic, element by element.

Short integer tensors that come from `Shape` are followed as arrays of objects. Inference uses
sympy expressions for the elements, and the source printers use Python expressions.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from irconv.core.graph import (
    attribute,
    constant,
    dims,
    ints,
    kind,
    operand,
    slice_axes,
    slice_steps,
    static_shape,
)
from irconv.core.ops import families
from irconv.core.shapes.elements import elements, is_size_like
from irconv.core.shapes.symbols import Symbols, assuming, expression, is_nonnegative, to_dim


class _Unknown(Exception):
    """The result cannot be told from the elements."""


def pack(items: Sequence[Any]) -> np.ndarray:
    """Make a vector of objects, without NumPy converting them."""
    packed = np.empty(len(items), object)
    packed[:] = items
    return packed


def compute(
    node: ir.Node,
    elements: Callable[[ir.Value], np.ndarray | None],
    size: Callable[[ir.Value, int], Any],
) -> np.ndarray | None:
    """The elements of the node's result, given those of its inputs and the size of any axis.

    An element is an int, a bool or an object with arithmetic and `is_nonnegative`.
    """
    output, first, name = node.outputs[0], operand(node, 0), kind(node)
    if first is None or not is_size_like(output):
        return None
    if name == "Shape" and first.shape is not None:
        chosen = range(len(first.shape))[attribute(node, "start") : attribute(node, "end")]
        return pack([size(first, axis) for axis in chosen])
    if name not in _RULES or first.shape is None:
        return None
    operands = [elements(value) for value in node.inputs[: _RULES[name][0]] if value is not None]
    if any(item is None for item in operands):
        return None
    try:
        result = _RULES[name][1](node, *operands)
    except (_Unknown, IndexError):
        return None
    result = result if isinstance(result, np.ndarray) else pack([result])
    return result.reshape(static_shape(output) or ())


def propagate(node: ir.Node, symbols: Symbols) -> None:
    """Record the elements of the node's result as sympy expressions, if they are known."""
    found = compute(node, elements, lambda value, axis: expression(dims(value)[axis]))
    if found is None:
        return
    items = list(found.flat)
    if symbols.assumptions:
        items = [
            expression(symbols.simplified(to_dim(item))) if isinstance(item, sympy.Expr) else item
            for item in items
        ]
    plain = [int(item) if isinstance(item, sympy.Integer) else item for item in items]
    node.outputs[0].meta["elements"] = pack(plain).reshape(found.shape)


def _is_nonnegative(item: Any) -> bool:
    if isinstance(item, sympy.Expr):
        return is_nonnegative(item)
    return item >= 0 if isinstance(item, int) else bool(item.is_nonnegative)


def _divide(a: Any, b: Any) -> Any:
    """ONNX truncates where Python floors."""
    if not _is_nonnegative(b) or b == 0:
        raise _Unknown
    if _is_nonnegative(a):
        return a // b
    if isinstance(a, int):
        return -(-a // b)
    if isinstance(a, sympy.Expr) and assuming(a, nonnegative=True) == a:
        return sympy.Max(a, 0) // b - sympy.Max(-a, 0) // b
    raise _Unknown


def _modulo(node: ir.Node, left: np.ndarray, right: np.ndarray) -> Any:
    checked = [*right.flat, *(left.flat if attribute(node, "fmod") else ())]
    if not all(map(_is_nonnegative, checked)) or any(item == 0 for item in right.flat):
        raise _Unknown
    return np.frompyfunc(operator.mod, 2, 1)(left, right)


def _equal(a: Any, b: Any) -> bool:
    if a == b or (isinstance(a, int) and isinstance(b, int)):
        return bool(a == b)
    if any(isinstance(x, int) and x < 0 and _is_nonnegative(y) for x, y in ((a, b), (b, a))):
        return False
    raise _Unknown


def _larger(a: Any, b: Any) -> Any:
    if _is_nonnegative(a - b):
        return a
    if _is_nonnegative(b - a):
        return b
    raise _Unknown


def _extreme(pick: Callable[[Any, Any], Any]) -> tuple[None, Callable[..., Any]]:
    return None, lambda node, *operands: functools.reduce(np.frompyfunc(pick, 2, 1), operands)


def _each(function: Callable[..., Any], count: int = 2) -> tuple[int, Callable[..., Any]]:
    return count, lambda node, *operands: np.frompyfunc(function, count, 1)(*operands)


def _gather(node: ir.Node, data: np.ndarray) -> Any:
    if (index := constant(node.inputs[1])) is None:
        raise _Unknown
    return data.take(index, attribute(node, "axis", 0))


def _slice(node: ir.Node, data: np.ndarray) -> np.ndarray:
    starts, stops = ints(node.inputs[1]), ints(node.inputs[2])
    cut, steps = slice_axes(node), slice_steps(node)
    if not (starts and stops and cut and steps):
        raise _Unknown
    for axis, start, stop, step in zip(cut, starts, stops, steps, strict=True):
        size = data.shape[axis]
        data = data.take(range(size)[max(start, -size) : stop : step], axis)
    return data


def _cast(node: ir.Node, data: np.ndarray) -> np.ndarray:
    if ir.DataType.BOOL in (value.dtype for value in (*node.inputs, *node.outputs) if value):
        raise _Unknown
    return data


# Per operator: how many of its inputs are elements (None for all), and how they combine.
_RULES: dict[str, tuple[int | None, Callable[..., Any]]] = {
    **dict.fromkeys([*families.RESHAPES, "Identity"], (1, lambda node, data: data)),
    "Add": _each(operator.add),
    "Sub": _each(operator.sub),
    "Mul": _each(operator.mul),
    "Neg": _each(operator.neg, 1),
    "Abs": _each(lambda a: _larger(a, -a), 1),
    "Max": _extreme(_larger),
    "Min": _extreme(lambda a, b: b if _larger(a, b) is a else a),
    "Div": _each(_divide),
    "Mod": (2, _modulo),
    "Equal": _each(_equal),
    "Where": _each(lambda condition, a, b: a if condition else b, 3),
    "Cast": (1, _cast),
    "Gather": (1, _gather),
    "Slice": (1, _slice),
    "Transpose": (1, lambda node, data: data.transpose(attribute(node, "perm"))),
    "Concat": (None, lambda node, *parts: np.concatenate(parts, attribute(node, "axis"))),
}
