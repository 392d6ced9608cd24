"""Recognise a spelled-out LayerNorm or RMSNorm.

    d = x - Mean(x); y = d / Sqrt(Mean(d^2) + e) * g + s    ->  y = LayerNormalization(x, g, s)
    y = x / Sqrt(Mean(x^2) + e) * g                         ->  y = RmsNorm(x, g)

One over another axis than the last, such as the channels, stands between two Transposes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from irconv.core import axes, families, provenance, weights
from irconv.core.builder import Builder
from irconv.core.graph import (
    attribute,
    dims,
    dtype,
    is_constant,
    is_float,
    is_ranked,
    kind,
    made_by,
    made_only_for,
    operand,
    present,
    rank,
    reduced_axes,
    required,
    transpose_perm,
)
from irconv.core.operators import RMS_NORM, is_placeholder
from irconv.core.rewriting import Rules
from irconv.core.target import Target
from irconv.passes.idioms import polynomials
from irconv.passes.idioms.masks import everywhere
from irconv.passes.idioms.polynomials import Polynomial, Term, equals, number, operands, term

_LAYER_NORM = "LayerNormalization"


def run(model: ir.Model, target: Target) -> bool:
    """Only for a target that has the layer: spelled out again, it would gain nothing."""
    rules = Rules()
    rules.on("Add", "Sub", "Mul", "Div")(functools.partial(spelled_out, target=target))
    if _has(target, _LAYER_NORM):
        rules.on("Reshape")(as_batch_norm)
    rules.on("Add", "Mul")(affine)
    rules.on("Cast")(in_single_precision)
    if _has(target, RMS_NORM):
        rules.on("RMSNormalization")(standard_rms_norm)
    return rules.apply(model)


@dataclass(frozen=True)
class _Spread:
    """`Sqrt(variance + epsilon)`, or its inverse."""

    root: ir.Node
    x: ir.Value
    mean: ir.Value | None  # None where `x` is not centred
    over: list[int]
    epsilon: float

    def dividing(self, *factors: ir.Value) -> Term:
        y = self.root.outputs[0]
        return (
            term(*factors, y) if number(operand(self.root, 1)) == -0.5 else term(*factors, over=y)
        )


def _mean(value: ir.Value) -> tuple[ir.Value, list[int]] | None:
    """What the value is the mean of, and over which axes, if it keeps them."""
    node = made_by(value, "ReduceMean", "GlobalAveragePool")
    if node is None or not is_ranked(node) or not attribute(node, "keepdims", 1):
        return None
    over = reduced_axes(node) if kind(node) == "ReduceMean" else list(range(2, rank(value)))
    return (required(node), over) if over else None


def _spreads(root: ir.Node) -> Iterator[_Spread]:
    total = made_by(root.inputs[0], "Add")
    if total is None or (kind(root) == "Pow" and number(root.inputs[1]) not in (0.5, -0.5)):
        return
    variance, small = sorted((required(total), required(total, 1)), key=is_constant)
    if (epsilon := number(small)) is None or epsilon < 0:
        return
    floor = made_by(variance, "Max")
    if floor and [*map(number, floor.inputs)] in ([0, None], [None, 0]):
        variance = min(present(floor), key=is_constant)
    for value in operands(variance, 1):
        if (found := _mean(value)) is None:
            continue
        squares, over = found
        for mean in (*operands(squares, 3), *operands(variance, 2)):
            x, along = _mean(mean) or (mean, [])
            if along == over and _is_variance(variance, value, squares, x, mean):
                yield _Spread(root, x, mean, over, epsilon)
                shift = made_by(x, "Sub")  # data that is centred first has the same variance
                if shift and _mean(required(shift, 1)) == (required(shift), over):
                    yield _Spread(root, required(shift), required(shift, 1), over, epsilon)
        for x in operands(squares, 1) if value is variance else ():
            if equals(squares, [x], {term(x, x): 1}):
                yield _Spread(root, x, None, over, epsilon)


def _is_variance(
    variance: ir.Value, mean_square: ir.Value, squares: ir.Value, x: ir.Value, mean: ir.Value
) -> bool:
    if variance is mean_square:
        return equals(squares, [x], {term(x, x): 1, term(x, mean): -2, term(mean, mean): 1})
    difference = {term(mean_square): 1.0, term(mean, mean): -1.0}
    return equals(squares, [x], {term(x, x): 1}) and equals(variance, [], difference)


def spelled_out(b: Builder, node: ir.Node, target: Target) -> ir.Value | None:
    y = node.outputs[0]
    before = list(operands(y, 5)) if is_float(y) else []
    for root in filter(None, (made_by(value, "Sqrt", "Pow") for value in before)):
        for spread in _spreads(root):
            operator = RMS_NORM if spread.mean is None else _LAYER_NORM
            if rank(spread.x) == rank(y) and _has(target, operator):
                found = polynomials.multiplied_out(y, [spread.x, root.outputs[0]])
                if (held := _gain_and_shift(found, spread)) is not None:
                    return _layer(b, operator, spread, *held, may_move=_may_move(spread, target))
    return None


def _may_move(spread: _Spread, target: Target) -> bool:
    """Whether the Transposes are mere views, or likely to cancel those of a convolution."""
    is_feature_map = rank(spread.x) > 3 or made_by(spread.x, "Conv") is not None
    return target.layout == "first" or (
        target.layout == "last" and spread.over == [1] and is_feature_map
    )


def _gain_and_shift(
    found: Polynomial, spread: _Spread
) -> tuple[ir.Value | None, ir.Value | None] | None:
    """TensorFlow takes them in before it multiplies: `x * f + (shift - mean * f)`."""
    stored = [None, *{value for part in found for value, _ in part if is_constant(value)}]
    for gain in stored:
        factors = [gain] if gain else []
        wanted = {spread.dividing(spread.x, *factors): 1.0}
        if spread.mean is not None:
            wanted[spread.dividing(spread.mean, *factors)] = -1.0
        for shift in stored if spread.mean else [None]:
            if found == wanted | ({term(shift): 1.0} if shift else {}):
                return gain, shift
    return None


def _spans(weight: ir.Value, x: ir.Value, over: list[int]) -> bool:
    """Whether a constant has one value for each place on these axes of `x`, and no more."""
    wanted = [size if axis in over else 1 for axis, size in enumerate(dims(x))]
    return is_constant(weight) and [*[1] * (rank(x) - rank(weight)), *dims(weight)] == wanted


def _layer(
    b: Builder,
    operator: str,
    spread: _Spread,
    gain: ir.Value | None,
    shift: ir.Value | None,
    may_move: bool,
) -> ir.Value | None:
    x, over = spread.x, spread.over
    shape = [size for size in axes.permute(dims(x), over) if isinstance(size, int) and size]
    perm = (*(axis for axis in range(rank(x)) if axis not in over), *over)
    if len(shape) < len(over) or (over[0] == 0 and rank(x) > 1):
        return None
    if len(over) > 1 and (operator == RMS_NORM or not axes.is_identity(perm)):
        return None
    if not (may_move or axes.is_identity(perm)):
        return None
    if not all(_spans(weight, x, over) for weight in (gain, shift) if weight):
        return None
    b.origin = provenance.node_origin(spread.root)
    gain = weights.reshape(gain, shape) if gain else b.constant(np.ones(shape), x)
    axis = -len(over) if operator == _LAYER_NORM else None
    held = gain, shift and weights.reshape(shift, shape)
    y = b.op(operator, b.transpose(x, perm), *held, epsilon=float(spread.epsilon), axis=axis)
    return b.transpose(y, axes.inverse(perm))


def as_batch_norm(b: Builder, node: ir.Node) -> ir.Value | None:
    """Keras 2 makes each row a channel of one image, and takes that batch's statistics."""
    norm, y = made_only_for(node.inputs[0], "BatchNormalization"), node.outputs[0]
    split = made_by(norm.inputs[0], "Reshape") if norm else None
    if norm is None or split is None or not is_ranked(norm) or attribute(norm, "training_mode"):
        return None
    x, (rows, gain, shift, mean, variance) = required(split), present(norm)
    size = dims(y)[-1] if rank(y) else None
    if x.shape != y.shape or not isinstance(size, int) or rank(rows) != 4:
        return None
    if axes.permute(dims(rows), (0, 2, 3)) != (1, size, 1) or everywhere(gain) != 1:
        return None
    while step := made_by(mean, *families.RESHAPES):
        mean = required(step)
    quotient = made_by(variance, "Div")
    total = made_by(quotient.inputs[0], "ReduceSumSquare") if quotient else None
    if quotient is None or total is None or number(quotient.inputs[1]) != size:
        return None
    if _mean(mean) != (rows, [0, 2, 3]) or reduced_axes(total) != [0, 2, 3]:
        return None
    if everywhere(shift) != 0 or not equals(required(total), [], {term(rows): 1, term(mean): -1}):
        return None
    b.origin = provenance.node_origin(norm)
    ones = b.constant(np.ones(size), x)
    return b.op(_LAYER_NORM, x, ones, epsilon=attribute(norm, "epsilon", 1e-5))


def _only_norm(value: ir.Value | None) -> ir.Node | None:
    norm = made_only_for(value, _LAYER_NORM, RMS_NORM)
    return norm if norm and value is norm.outputs[0] and is_ranked(norm) else None


def affine(b: Builder, node: ir.Node) -> ir.Value | None:
    """The gain or the shift that follows a norm which has none."""
    y, weight = sorted((required(node), required(node, 1)), key=is_constant)
    back = made_only_for(y, "Transpose")
    norm = _only_norm(required(back) if back else y)
    if norm is None or operand(norm, 2) is not None:
        return None
    x, gain = required(norm), required(norm, 1)
    perm = transpose_perm(back) if back else axes.identity(rank(x))
    over = [perm.index(axis) for axis in range(attribute(norm, "axis", -1) % rank(x), rank(x))]
    if over != sorted(over) or not _spans(weight, y, over):
        return None
    weight = weights.reshape(weight, [dims(y)[axis] for axis in over])  # type: ignore[misc]
    if kind(node) == "Mul" and is_placeholder(gain, 1):
        return b.transpose(b.like(norm, x, weight), perm)
    if kind(node) == "Add" and kind(norm) == _LAYER_NORM:
        return b.transpose(b.like(norm, x, gain, weight), perm)
    return None


def in_single_precision(b: Builder, node: ir.Node) -> ir.Value | None:
    """The layers take the statistics of float16 data in float32 of their own accord."""
    norm = _only_norm(node.inputs[0])
    widening = made_by(norm.inputs[0], "Cast") if norm else None
    if norm is None or widening is None or operand(norm, 2) is not None:
        return None
    x, gain = required(widening), required(norm, 1)
    halves = x.dtype == node.outputs[0].dtype == ir.DataType.FLOAT16 and dtype(gain) == np.float32
    if not halves or not is_placeholder(gain, 1):
        return None
    return b.like(norm, x, b.constant(np.ones(weights.shape_of(gain)), x))


def standard_rms_norm(b: Builder, node: ir.Node) -> ir.Value | None:
    x, gain, last = required(node), required(node, 1), rank(required(node)) - 1
    plain = attribute(node, "axis", -1) in (-1, last) and x.dtype == gain.dtype
    if not plain or not _spans(gain, x, [last]):
        return None
    return b.op(RMS_NORM, x, weights.reshape(gain, [-1]), epsilon=attribute(node, "epsilon", 1e-5))


def _has(target: Target, operator: str) -> bool:
    if target.layout is None:  # it writes ONNX
        return operator == _LAYER_NORM
    return operator in target.table.entries
