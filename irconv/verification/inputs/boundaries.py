"""Reads from a graph the numbers at which its behaviour changes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.graph import attribute, constant, kind, operand, present, scalar, walk
from irconv.core.ops import families
from irconv.verification.analysis import MOVERS, reached_from, varying_values
from irconv.verification.inputs import roles

MOST_NUMBERS = 8  # a larger constant does not count as a list of special values
MOST_THRESHOLDS = 64  # how many tensors are watched; a run keeps each in memory
LONGEST = 8192  # a window or a table; larger numbers mostly stand for "no end"

_BOUNDS = families.COMPARISONS | {"Clip", "Max", "Min"}
_OFFSETS = {"Add", "Div", "Sub"}  # as in `key > query - window` and `key // chunk`
_SAME_AXES = {"Cast", "Concat", "Identity", "Pad", "Slice"}
_TESTS = {"IsInf": (math.inf, -math.inf), "IsNaN": (math.nan,)}
_STEPS = {"Ceil": (1.0, -1.0), "Floor": (1.0, -1.0), "OneHot": (-1,), "Round": (0.5, 2.5, -1.5)}
_INDEXING = {"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"}
_FIXED_BOUNDS = {"HardSigmoid": (-3.0, 3.0), "HardSwish": (-3.0, 3.0)}
# Where these overflow, onnxruntime saturates and the frameworks wrap around.
_POWERS = {"Pow", "ReduceL2", "ReduceProd", "ReduceSumSquare"}
_SUMS, _NARROW = {"ReduceL1", "ReduceMean", "ReduceSum"}, (ir.DataType.INT32, ir.DataType.UINT32)
# The operands whose values decide how large a result is, or how long it takes.
_AMOUNTS = {
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Tile", "Upsample"), (1,)),
    "ConstantOfShape": (0,),
    "Loop": (0, 1),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
}


@dataclass(frozen=True)
class Boundaries:
    """Boundary values of a graph. Inputs are keyed by position, so two models' can be joined."""

    compared: dict[int, list[float]] = field(default_factory=dict)  # constants, by input
    thresholds: dict[str, list[float]] = field(default_factory=dict)  # of inner tensors
    lengths: list[int] = field(default_factory=list)  # of windows and tables that a size meets
    amounts: frozenset[int] = frozenset()  # inputs that set the size of a result
    divisors: frozenset[int] = frozenset()  # inputs in which a zero may crash the runtime
    overflowing: frozenset[int] = frozenset()  # inputs in which large integers overflow
    rounded: frozenset[int] = frozenset()  # inputs that onnxruntime rounds past 2**53
    indices: frozenset[int] = frozenset()  # inputs that are used as indices
    conditions: list[str] = field(default_factory=list)  # the data-dependent conditions of Ifs


def find(graph: ir.Graph, inputs: Sequence[ir.Value] | None = None) -> Boundaries:
    """Read the boundaries. `inputs` puts the graph's inputs in the source's order."""
    varying = varying_values(graph)
    compared: dict[int, list[float]] = {}
    amounts, divisors, overflowing, rounded, indices = (set[int]() for _ in range(5))
    conditions = (node.inputs[0] for node in graph if kind(node) == "If")
    for position, value in enumerate(graph.inputs if inputs is None else inputs):
        readers = [node for node, _ in roles.uses(value, through=frozenset({"Abs"}))]
        numbers = (x for node in readers for x in _STEPS.get(kind(node)) or _bounds(node))
        compared[position] = list(dict.fromkeys(numbers))[:MOST_NUMBERS]
        reached = reached_from(graph, [value])
        for node, index in (use for item in reached for use in item.uses()):
            if index in _AMOUNTS.get(kind(node), ()) or _controls_loop(node, index):
                amounts.add(position)
            if (kind(node), index) in (("Div", 1), ("Mod", 1)) and not _is_float(value):
                divisors.add(position)
            if kind(node) in _POWERS or (kind(node) in _SUMS and value.dtype in _NARROW):
                overflowing.add(position)
            if kind(node) in _SUMS | {"Mod", "Mul"}:
                rounded.add(position)
            if kind(node) in _INDEXING and index == 1:
                indices.add(position)
    return Boundaries(
        compared,
        _thresholds(graph, varying),
        sorted(set(_lengths(graph, varying))),
        frozenset(amounts),
        frozenset(divisors),
        frozenset(overflowing),
        frozenset(rounded),
        frozenset(indices),
        [str(x.name) for x in conditions if x in varying and x is not None and x.producer()],
    )


def joined(own: Boundaries, other: Boundaries) -> Boundaries:
    """The source's boundaries, plus those that a second model has for inputs and sizes."""
    compared = {
        position: list(dict.fromkeys([*numbers, *other.compared.get(position, ())]))
        for position, numbers in own.compared.items()
    }
    lengths = sorted({*own.lengths, *other.lengths})
    amounts, divisors = own.amounts | other.amounts, own.divisors | other.divisors
    return replace(own, compared=compared, lengths=lengths, amounts=amounts, divisors=divisors)


def _controls_loop(node: ir.Node, index: int) -> bool:
    """Whether a Loop's carried operand affects when the loop ends."""
    if kind(node) != "Loop":
        return False
    body = attribute(node, "body")
    seeds = {body.inputs[index]}
    while True:
        reached = reached_from(body, seeds)
        carried = {x for x, y in zip(body.inputs[1:], body.outputs, strict=False) if y in reached}
        if carried <= seeds:
            return body.outputs[0] in reached
        seeds |= carried


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def stored(value: ir.Value | None) -> ir.Value | None:
    """The constant that a value is moved or cast from: the graph has not been folded yet."""
    while value is not None and value.const_value is None:
        node = value.producer()
        value = node.inputs[0] if node is not None and kind(node) in MOVERS else None
    return value


def _numbers(value: ir.Value | None) -> list[float]:
    found = stored(value)
    if found is None or found.const_value is None or found.const_value.size > MOST_NUMBERS:
        return []
    array = np.asarray(constant(found))
    is_numbers = dtypes.is_real(array.dtype) and array.dtype != bool
    return [x for x in array.ravel().tolist() if abs(x) < 2**62] if is_numbers else []


def _bounds(node: ir.Node) -> Sequence[float]:
    """The numbers with which the node compares its operand."""
    if kind(node) not in _BOUNDS:
        alpha = [attribute(node, "alpha", 1.0)] if kind(node) == "ThresholdedRelu" else []
        return _TESTS.get(kind(node)) or _FIXED_BOUNDS.get(kind(node)) or alpha
    stated = (attribute(node, name) for name in ("min", "max"))  # of a Clip before opset 11
    numbers = [number for value in present(node) for number in _numbers(value)]
    if kind(node) in families.COMPARISONS:  # as a test for finite values is spelled
        numbers += [x for x in map(scalar, map(stored, node.inputs)) if x in _TESTS["IsInf"]]
    return numbers + [x for x in stated if x is not None and abs(x) < 2**62]


def _thresholds(graph: ir.Graph, varying: set[ir.Value]) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {}
    for node in graph:
        numbers = [x for x in _bounds(node) if isinstance(x, float) and 0 < abs(x) < math.inf]
        for value in present(node) if numbers else ():
            if value in varying and value.producer() is not None:
                found.setdefault(str(value.name), []).extend(numbers)
    step = max(1, math.ceil(len(found) / MOST_THRESHOLDS))
    return dict(list(found.items())[::step])


def _lengths(graph: ir.Graph, varying: set[ir.Value]) -> Iterator[int]:
    measured = (y for node in graph if kind(node) in ("Shape", "Size") for y in node.outputs)
    of_sizes = reached_from(graph, measured) - varying
    positions = reached_from(graph, (x.outputs[0] for x in graph if kind(x) == "Range")) & of_sizes
    for node in walk(graph):
        numbers: Sequence[float] = ()
        if kind(node) in _BOUNDS | {"Mod"} and not of_sizes.isdisjoint(node.inputs):
            numbers = [number for value in present(node) for number in _numbers(value)]
        elif kind(node) in ("Gather", "Slice") and not of_sizes.isdisjoint(node.inputs[1:]):
            numbers = _table_lengths(node)
        elif kind(node) in _OFFSETS and not positions.isdisjoint(node.inputs):
            whole = [value for value in present(node) if not _is_float(value)]
            numbers = [number for value in whole for number in _numbers(value)]
        elif kind(node) == "Slice":
            numbers = _cuts_of_free_axes(node)
        elif kind(node) == "Trilu":
            numbers = _numbers(operand(node, 1))
        yield from (abs(int(x)) for x in numbers if x == int(x) and 4 < abs(x) <= LONGEST)


def _cuts_of_free_axes(node: ir.Node) -> list[float]:
    """The bounds of a Slice on free axes, as in `ids[:, :512]` and `past[:, -512:]`."""
    shape = _nearest_shape(node.inputs[0])
    starts, ends = _numbers(operand(node, 1)), _numbers(operand(node, 2))
    found = []
    for bounds in (starts, ends):
        axes = _numbers(operand(node, 3)) or range(len(bounds))
        if shape is not None and len(axes) == len(bounds):
            pairs = zip(map(int, axes), bounds, strict=True)
            found += [x for i, x in pairs if -len(shape) <= i < len(shape) and shape.is_dynamic(i)]
    return found


def _nearest_shape(value: ir.Value | None) -> ir.Shape | None:
    """The value's shape, or that of an ancestor with the same axes. Few are known yet."""
    while value is not None and value.shape is None:
        node = value.producer()
        value = node.inputs[0] if node is not None and kind(node) in _SAME_AXES else None
    return None if value is None else value.shape


def _table_lengths(node: ir.Node) -> list[int]:
    table = node.inputs[0]
    if table is None or table.const_value is None:
        return []
    shape = table.const_value.shape.numpy()
    is_gather = kind(node) == "Gather"
    axes = [attribute(node, "axis", 0)] if is_gather else _numbers(operand(node, 3)) or [0]
    return [shape[int(axis)] for axis in axes if -len(shape) <= axis < len(shape)]
