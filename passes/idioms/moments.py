"""Finds data that is divided by its own standard deviation, as in every normalisation layer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from irconv.core.graph import (
    attribute,
    dims,
    is_constant,
    is_float,
    is_ranked,
    kind,
    made_by,
    operand,
    present,
    rank,
    reduced_axes,
    required,
)
from irconv.passes.idioms import polynomials
from irconv.passes.idioms.polynomials import Polynomial, Term, equals, number, operands, term


@dataclass(frozen=True)
class Deviation:
    """A node that computes `Sqrt(variance + epsilon)` of `x`, or its inverse."""

    root: ir.Node
    x: ir.Value
    mean: ir.Value | None  # None where `x` is not centred
    over: list[int]
    epsilon: float

    def dividing(self, *factors: ir.Value) -> Term:
        """The term for the product of `factors`, divided by the deviation."""
        y, is_inverse = self.root.outputs[0], number(operand(self.root, 1)) == -0.5
        return term(*factors, y) if is_inverse else term(*factors, over=y)


def mean_of(value: ir.Value) -> tuple[ir.Value, list[int]] | None:
    """The input and the axes of the mean that makes this value, if it keeps its axes."""
    node = made_by(value, "ReduceMean", "GlobalAveragePool")
    if node is None or not is_ranked(node) or not attribute(node, "keepdims", 1):
        return None
    over = reduced_axes(node) if kind(node) == "ReduceMean" else list(range(2, rank(value)))
    return (required(node), over) if over else None


def _deviations(root: ir.Node) -> Iterator[Deviation]:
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
        if (found := mean_of(value)) is None:
            continue
        squares, over = found
        for mean in (*operands(squares, 3), *operands(variance, 2)):
            x, along = mean_of(mean) or (mean, [])
            if along == over and _is_variance(variance, value, squares, x, mean):
                yield Deviation(root, x, mean, over, epsilon)
                shift = made_by(x, "Sub")  # data that is centred first has the same variance
                if shift and mean_of(required(shift, 1)) == (required(shift), over):
                    yield Deviation(root, required(shift), required(shift, 1), over, epsilon)
        for x in operands(squares, 1) if value is variance else ():
            if equals(squares, [x], {term(x, x): 1}):
                yield Deviation(root, x, None, over, epsilon)


def _is_variance(
    variance: ir.Value, mean_square: ir.Value, squares: ir.Value, x: ir.Value, mean: ir.Value
) -> bool:
    if variance is mean_square:
        return equals(squares, [x], {term(x, x): 1, term(x, mean): -2, term(mean, mean): 1})
    difference = {term(mean_square): 1.0, term(mean, mean): -1.0}
    return equals(squares, [x], {term(x, x): 1}) and equals(variance, [], difference)


def standardised(y: ir.Value) -> tuple[Deviation, ir.Value | None, ir.Value | None] | None:
    """The deviation, the gain and the shift of `y = (x - mean) / deviation * gain + shift`."""
    before = list(operands(y, 5)) if is_float(y) else []
    for root in filter(None, (made_by(value, "Sqrt", "Pow") for value in before)):
        for std in _deviations(root):
            found = polynomials.multiplied_out(y, [std.x, root.outputs[0]])
            held = _gain_and_shift(found, std)
            if held is not None and rank(std.x) == rank(y):
                return std, *held
    return None


def _gain_and_shift(
    found: Polynomial, std: Deviation
) -> tuple[ir.Value | None, ir.Value | None] | None:
    """Also matches TensorFlow's form, `x * f + (shift - mean * f)` with `f = gain / deviation`."""
    stored = [None, *{value for part in found for value, _ in part if is_constant(value)}]
    for gain in stored:
        factors = [gain] if gain else []
        wanted = {std.dividing(std.x, *factors): 1.0}
        if std.mean is not None:
            wanted[std.dividing(std.mean, *factors)] = -1.0
        for shift in stored if std.mean else [None]:
            if found == wanted | ({term(shift): 1.0} if shift else {}):
                return gain, shift
    return None


def spans(weight: ir.Value, x: ir.Value, over: list[int]) -> bool:
    """Whether a constant has the sizes of `x` on these axes, and size 1 on all others."""
    wanted = [size if axis in over else 1 for axis, size in enumerate(dims(x))]
    return is_constant(weight) and [*[1] * (rank(x) - rank(weight)), *dims(weight)] == wanted
