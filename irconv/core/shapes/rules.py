"""Shape rules for the standard operators where onnx-shape-inference assumes too much.

The library takes the first of two free sizes that broadcast, takes a Slice's end on a free axis
literally, and lets a `ceil_mode` window start in the padding.
"""

from __future__ import annotations

import math

import onnx_ir as ir
import sympy

from irconv.core import axes
from irconv.core.graph import (
    Dim,
    attribute,
    constant,
    dims,
    ints,
    operand,
    pad_pairs,
    present,
    rank,
    reduced_axes,
    required,
    slice_axes,
    slice_steps,
    static_shape,
)
from irconv.core.ops import families, operators, resizing, windows
from irconv.core.shapes.elements import as_dims, padded_axes
from irconv.core.shapes.symbols import (
    Shape,
    ShapeError,
    ShapeRule,
    Symbols,
    assuming,
    expression,
    is_nonnegative,
    to_dim,
)

FAR = 10**9  # exporters write a Slice's open end as this or more


def _elementwise(node: ir.Node, symbols: Symbols) -> Shape:
    return symbols.broadcast_shapes(*map(dims, present(node)))


def _unchanged(node: ir.Node, symbols: Symbols) -> Shape:
    return operators.channels_first_dims(node, required(node))


def _expand(node: ir.Node, symbols: Symbols) -> Shape | None:
    wanted, length = as_dims(node.inputs[1]), static_shape(required(node, 1))
    if wanted is None and length is None:
        return None
    wanted = wanted or [symbols.unknown() for _ in range(math.prod(length or ()))]
    return symbols.broadcast_shapes(dims(required(node)), wanted)


def _filled(node: ir.Node, symbols: Symbols) -> Shape | None:
    wanted, length = as_dims(node.inputs[0]), static_shape(required(node))
    if wanted is None:
        return None if length is None else [symbols.unknown() for _ in range(math.prod(length))]
    if any(isinstance(size, int) and size < 0 for size in wanted):
        raise ShapeError(f"a size cannot be negative, as in {wanted}")
    return wanted


def _require_equal(a: Dim, b: Dim, what: str) -> None:
    if isinstance(a, int) and isinstance(b, int) and a != b:
        raise ShapeError(f"got {a} {what}, expected {b}")


def _matmul(node: ir.Node, symbols: Symbols) -> Shape:
    a, b = dims(required(node)), dims(required(node, 1))
    _require_equal(a[-1], b[-2:][0], "columns")
    return [*symbols.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:]]


def _sliding(node: ir.Node, symbols: Symbols) -> Shape:
    if rank(required(node)) < 2:
        raise ShapeError("its input lacks a batch or a channel axis")
    batch, channels, *sizes = operators.channels_first_dims(node, required(node))
    name, group = operators.plain_kind(node), attribute(node, "group", 1)
    if name in ("Conv", "ConvTranspose"):
        kernel = dims(required(node, 1))
        if len(kernel) != len(sizes) + 2:
            raise ShapeError(f"got a kernel of {len(kernel)} axes, expected {len(sizes) + 2}")
        outer, inner = kernel[0], kernel[1] * group
        _require_equal(channels, inner if name == "Conv" else outer, "channels")
        channels = outer if name == "Conv" else inner
    if not windows.has_fixed_kernel(node):
        return [batch, channels, *[None] * len(sizes)]
    geometry = (windows.Spread if name == "ConvTranspose" else windows.Window).of(node)
    if geometry.rank != len(sizes):
        raise ShapeError(f"got a window of {geometry.rank} axes, expected {len(sizes)}")
    return [batch, channels, *map(geometry.output_size, range(len(sizes)))]


def _global_pool(node: ir.Node, symbols: Symbols) -> Shape:
    shape = operators.channels_first_dims(node, required(node))
    return [*shape[:2], *[1] * len(shape[2:])]


def _blocks(node: ir.Node, symbols: Symbols) -> Shape:
    batch, channels, *sizes = operators.channels_first_dims(node, required(node))
    block = attribute(node, "blocksize")
    if operators.plain_kind(node) == "DepthToSpace":
        return [batch, channels // block**2, *(size * block for size in sizes)]
    return [batch, channels * block**2, *(size // block for size in sizes)]


def _resize(node: ir.Node, symbols: Symbols) -> Shape:
    if not (given := [x for index in (2, 3) if (x := resizing.given(node, index))]):
        raise ShapeError("it has neither scales nor sizes")
    for listed in given:
        if static_shape(listed) not in (None, (count := len(resizing.listed_axes(node)),)):
            raise ShapeError(f"expected {count} scales or sizes, one for each axis")
    scales = constant(resizing.given(node, 2))
    if scales is not None and not all(0 < scale < 2**31 for scale in scales.tolist()):
        raise ShapeError(f"its scales are {scales.tolist()}, expected between 0 and 2**31")
    return resizing.output_shape(node)


def _pad(node: ir.Node, symbols: Symbols) -> Shape:
    shape, pairs, pads = dims(required(node)), pad_pairs(node), as_dims(node.inputs[1])
    if pairs is not None:
        return [size + sum(p) if sum(p) else size for size, p in zip(shape, pairs, strict=True)]
    if pads is not None and operand(node, 3) is None:
        return [size + pads[axis] + pads[axis + len(shape)] for axis, size in enumerate(shape)]
    padded = padded_axes(node)
    return [None if axis in padded else size for axis, size in enumerate(shape)]


def _reduce(node: ir.Node, symbols: Symbols) -> Shape | None:
    shape, reduced, keep = dims(required(node)), reduced_axes(node), attribute(node, "keepdims", 1)
    if reduced is not None:
        return [
            1 if i in reduced else size for i, size in enumerate(shape) if keep or i not in reduced
        ]
    count = (0,) if keep else static_shape(required(node, 1))
    return None if count is None else [None] * (len(shape) - math.prod(count))


def _squeeze(node: ir.Node, symbols: Symbols) -> Shape | None:
    shape = dims(required(node))
    if (given := operand(node, 1)) is None or static_shape(given) == (0,):
        return None if static_shape(required(node)) is None else [s for s in shape if s != 1]
    if (dropped := ints(given)) is not None:
        dropped = [axis % len(shape) for axis in dropped]
        return [size for axis, size in enumerate(shape) if axis not in dropped]
    count = static_shape(given)
    return None if count is None else [None] * (len(shape) - math.prod(count))


def _unsqueeze(node: ir.Node, symbols: Symbols) -> Shape | None:
    shape, count = list(dims(required(node))), static_shape(required(node, 1))
    if count is None:
        return None
    total, added = len(shape) + math.prod(count), ints(node.inputs[1])
    if added is None:
        return [None] * total
    for axis in sorted(axis % total for axis in added):
        shape.insert(axis, 1)
    return shape


def _slice(node: ir.Node, symbols: Symbols) -> Shape:
    shape: list[Dim | None] = list(dims(required(node)))
    cut, steps = slice_axes(node), slice_steps(node)
    starts, ends = as_dims(node.inputs[1]), as_dims(node.inputs[2])
    if cut is None:
        return [None] * len(shape)
    for i, axis in enumerate(cut):
        size = dims(required(node))[axis]
        shape[axis] = (
            _length(size, starts[i], ends[i], steps[i]) if starts and ends and steps else None
        )
    return shape


def _length(size: Dim, start: Dim, end: Dim, step: int) -> Dim | None:
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        return len(range(size)[max(start, -size) : end : step])  # ONNX clamps a reversed start too
    whole = assuming(expression(size), nonnegative=True)
    if step < 0:
        from_last = isinstance(start, int) and (start == -1 or start >= FAR)
        reverses = from_last and isinstance(end, int) and end <= -FAR
        return _even_if_empty((whole - step - 1) // -step) if reverses else None

    def position(bound: Dim) -> sympy.Expr | None:
        if isinstance(bound, int) and abs(bound) >= FAR:
            return whole if bound > 0 else sympy.Integer(0)
        if (given := assuming(expression(bound), nonnegative=True)).is_nonnegative:
            return given if given in (0, whole) else sympy.Min(given, whole)
        return sympy.Max(whole + given, 0) if given.is_negative else None

    first, stop = position(start), position(end)
    if first is None or stop is None:
        return None
    length = stop if first == 0 else sympy.Max(stop - first, 0)
    return _even_if_empty((length + step - 1) // step if step > 1 else length)


def _even_if_empty(length: sympy.Expr) -> Dim | None:
    """The length, or None if it is wrong at size 0: sympy takes `Min(1, size)` as 1."""
    usual = assuming(length, positive=True)
    return to_dim(usual) if assuming(usual, nonnegative=True) == length else None


def counted_size(node: ir.Node) -> Dim | None:
    """The length of a Range from 0 up to a size, for which the library would mint a symbol."""
    start, stop, step = (as_dims(value) for value in node.inputs)
    is_count = start == [0] and step == [1] and stop and is_nonnegative(expression(stop[0]))
    return stop[0] if stop and is_count else None


def shape_of(node: ir.Node, symbols: Symbols) -> Shape | None:
    """The shape that all outputs of a node in `RULES` have. Its inputs must have ranks."""
    shape = RULES[operators.plain_kind(node)](node, symbols)
    if shape is not None and operators.is_channels_last(node):
        return axes.permute(shape, axes.to_last(rank(required(node))))
    return shape


def dtype_of(node: ir.Node, index: int) -> ir.DataType | None:
    """The dtype of one output of a node in `RULES`."""
    name = operators.plain_kind(node)
    if name in families.COMPARISONS or name in ("IsInf", "IsNaN"):
        return ir.DataType.BOOL
    if name in operators.DEFINITIONS and operators.DEFINITIONS[name].dtype:
        return operators.DEFINITIONS[name].dtype
    if name == "Cast":
        return ir.DataType(attribute(node, "to"))
    if name == "ConstantOfShape":
        fill = node.attributes.get("value")
        return ir.DataType.FLOAT if fill is None else fill.value.dtype
    if name == "MaxPool" and index == 1:
        return ir.DataType.INT64
    return required(node, 1 if name == "Where" else 0).dtype


RULES: dict[str, ShapeRule] = {
    **dict.fromkeys(operators.DEFINITIONS, _unchanged),
    **dict.fromkeys(families.BROADCASTING, _elementwise),
    **dict.fromkeys(families.UNARY - {"Identity"}, _unchanged),
    **dict.fromkeys(families.REDUCTIONS, _reduce),
    **dict.fromkeys(["AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool"], _sliding),
    **dict.fromkeys(["GlobalAveragePool", "GlobalMaxPool"], _global_pool),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], _blocks),
    **dict.fromkeys(["BatchNormalization", "GroupNormalization"], _unchanged),
    **dict.fromkeys(["Clip", "InstanceNormalization", "LRN"], _unchanged),
    "ConstantOfShape": _filled,
    "Expand": _expand,
    "MatMul": _matmul,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    **{name: item.shape for name, item in operators.DEFINITIONS.items() if item.shape},
}
