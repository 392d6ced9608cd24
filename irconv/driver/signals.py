"""Finds what an error budget must hold for, from the graph alone.

One ratio for a whole output would hide its small parts: a detector's scores can all become 0 beside
boxes in pixels. An output that picks, such as a label, has no ratio, so what it picks from counts.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from irconv.core import provenance
from irconv.core.fidelity import Signal
from irconv.core.graph import (
    attribute,
    captures,
    constant,
    dims,
    is_constant,
    is_float,
    is_tensor,
    kind,
    present,
    rank,
    required,
    subgraphs,
    transpose_perm,
)
from irconv.core.interfaces.target import Emitted
from irconv.core.ops import families
from irconv.core.ops.operators import LINEAR, is_channels_last, plain_kind

JUMP = 8  # neighbouring channels whose gains differ by this factor belong to different parts
MOST_PARTS = 32  # along one axis; more are no parts, but a spread of values
_DEEPEST = 24  # nodes before an output in which its parts are looked for
_LAYERS = {"Conv", "ConvTranspose", "MatMul", LINEAR}
_PICKING = {"ArgMax", "ArgMin", "Loop", "NonZero", "TopK"}
_SQUASHING = {"Sigmoid", "Softmax", "Tanh", "HardSigmoid"}

Cuts = dict[int, set[int]]  # by axis, the indices at which a new part starts


def find(model: ir.Model, emitted: Emitted) -> list[Signal]:
    """The signals of a compiled model, in the source's names and layout."""
    picked, found = _picked(model.graph), list[Signal]()
    for value, port in zip(model.graph.outputs, emitted.outputs, strict=True):
        if is_float(value) and value not in picked:
            found += _parts(value, port.source_name, port.perm, False)
            continue
        for earlier, name in _before_picking(value, picked, emitted):
            found += _parts(earlier, name, emitted.tensors[name].perm, True)
    return list(dict.fromkeys(found))


def _read(node: ir.Node) -> list[ir.Value]:
    if kind(node) == "Shape":
        return []
    inputs = [*present(node), *(x for body in subgraphs(node) for x in captures(body))]
    return [x for x in inputs if not is_constant(x)]


def _picked(graph: ir.Graph) -> set[ir.Value]:
    """The tensors whose order or size follows from a choice among floats, with no layer since."""
    found: set[ir.Value] = set()
    for node in graph:
        inputs = _read(node)
        gives_indices = any(y.dtype and not is_float(y) and y.uses() for y in node.outputs)
        picks = kind(node) in _PICKING and gives_indices and any(map(is_float, inputs))
        if (
            kind(node) == "NonZero"
            or picks
            or (plain_kind(node) not in _LAYERS and not found.isdisjoint(inputs))
        ):
            found.update(node.outputs)
    return found


def _before_picking(
    output: ir.Value, picked: set[ir.Value], emitted: Emitted
) -> Iterator[tuple[ir.Value, str]]:
    """The last floats on each way to the output that the files can show, with their names."""
    pending, seen = [output], {output}
    while pending:
        value = pending.pop()
        names = [name for name in provenance.sources(value) if name in emitted.tensors]
        if is_float(value) and value not in picked and names:
            yield value, names[0]
        elif (node := value.producer()) is not None:
            pending += [x for x in dict.fromkeys(_read(node)) if x not in seen]
            seen.update(pending)


def _parts(
    value: ir.Value, name: str, perm: tuple[int, ...] | None, is_inner: bool
) -> Iterator[Signal]:
    yield Signal(name, is_inner=is_inner)
    for axis, starts in sorted(_Cutter().cuts(value, _DEEPEST).items()):
        size = dims(value)[axis]
        if isinstance(size, int) and 0 < len(starts) < MOST_PARTS:
            for start, stop in itertools.pairwise([0, *sorted(starts), size]):
                yield Signal(name, perm[axis] if perm else axis, start, stop, is_inner)


class _Cutter:
    """Follows the joins before a tensor, and the jumps in the gains of its channels."""

    def __init__(self) -> None:
        self.cuts = functools.cache(self._cuts)

    def _cuts(self, value: ir.Value, depth: int) -> Cuts:
        node = value.producer()
        if not is_tensor(value) or not depth:
            return {}
        if (known := constant(value)) is not None:
            return _jumps(known)
        if node is None or not present(node) or kind(node) in _SQUASHING:
            return {}
        if plain_kind(node) in _LAYERS:
            return _of_layer(node)
        x = required(node)
        if kind(node) == "Concat":
            return self._of_join(node, depth)
        if kind(node) in families.ELEMENTWISE:
            read = (y for y in present(node) if kind(node) in ("Div", "Mul") or not is_constant(y))
            return _united(_aligned(self.cuts(y, depth - 1), y, value) for y in read)
        if kind(node) == "Transpose":
            return {transpose_perm(node).index(i): at for i, at in self.cuts(x, depth - 1).items()}
        if kind(node) in families.RESHAPES:
            return _reshaped(self.cuts(x, depth - 1), x, value)
        if kind(node) in ("Gather", "Resize", "Slice") and rank(x) == rank(value):
            return _aligned(self.cuts(x, depth - 1), x, value)
        return {}

    def _of_join(self, node: ir.Node, depth: int) -> Cuts:
        axis, offset, found = attribute(node, "axis") % rank(node.outputs[0]), 0, []
        for part in present(node):
            own = {} if is_constant(part) else dict(self.cuts(part, depth - 1))
            own[axis] = {offset + start for start in (0, *own.get(axis, ()))} - {0}
            found.append(own)
            offset += size if isinstance(size := dims(part)[axis], int) else 0
        return _united(iter(found))


def _united(all_cuts: Iterator[Cuts]) -> Cuts:
    found: Cuts = {}
    for cuts in all_cuts:
        for axis, starts in cuts.items():
            found.setdefault(axis, set()).update(starts)
    return found


def _aligned(cuts: Cuts, x: ir.Value, y: ir.Value) -> Cuts:
    """The cuts on the axes of `x` that keep their size in `y`."""
    shift = rank(y) - rank(x)
    return {i + shift: at for i, at in cuts.items() if dims(x)[i] == dims(y)[i + shift]}


def _reshaped(cuts: Cuts, x: ir.Value, y: ir.Value) -> Cuts:
    """A cut survives where its axis ends up as the outermost part of one."""

    def tails(value: ir.Value) -> list[int]:
        """For each axis, the number of elements from it on, or 0 if that is free."""
        sizes = [size if isinstance(size, int) else 0 for size in dims(value)]
        return [int(np.prod(sizes[axis:])) for axis in range(len(sizes) + 1)]

    before, after, found = tails(x), tails(y), {}
    for axis, starts in cuts.items():
        for new in range(rank(y)):
            places = [start * before[axis + 1] for start in starts]
            if before[axis] and after[new] == before[axis] and dims(y)[new] != 1:
                found[new] = {at // after[new + 1] for at in places if not at % after[new + 1]}
    return found


def _jumps(gains: np.ndarray) -> Cuts:
    """For numbers along one axis."""
    if gains.size < 2 or max(gains.shape) != gains.size:
        return {}
    sizes = np.abs(gains.ravel().astype(np.float64))
    low, high = np.minimum(sizes[:-1], sizes[1:]), np.maximum(sizes[:-1], sizes[1:])
    starts = np.flatnonzero(high > JUMP * low) + 1
    return {gains.shape.index(gains.size): set(starts.tolist())}


def _of_layer(node: ir.Node) -> Cuts:
    """A head may give quantities of different units. The norms of its filters then differ."""
    kernel, y = constant(node.inputs[1]), node.outputs[0]
    if kernel is None or kernel.ndim < 2 or kind(node) == "MatMul":
        return {}
    filters = np.moveaxis(kernel, int(plain_kind(node) == "ConvTranspose"), 0)
    norms = np.linalg.norm(filters.reshape(len(filters), -1), axis=1)
    axis = rank(y) - 1 if kind(node) == LINEAR or is_channels_last(node) else 1
    return {axis: _jumps(norms).get(0, set())} if dims(y)[axis] == len(norms) else {}
