"""Finds the tensors that an error budget must hold for.

An output that picks, such as a label, has no signal-to-noise ratio, so what it picks from counts.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from irconv.core import provenance
from irconv.core.axes import Perm
from irconv.core.fidelity import Signal, Whole
from irconv.core.graph import (
    captures,
    dims,
    is_constant,
    is_float,
    kind,
    made_by,
    present,
    required,
    subgraphs,
)
from irconv.core.interfaces.target import Emitted
from irconv.core.ops import families
from irconv.core.ops.operators import LINEAR, plain_kind

_LAYERS = {"Conv", "ConvTranspose", "MatMul", LINEAR}
_PICKING = {"ArgMax", "ArgMin", "NonZero", "TopK"}
# A small result of these is a weak one, and not one in another unit.
_OF_ONE_KIND = {"Clip", "HardSigmoid", "Relu", "Sigmoid", "Softmax", "Tanh"}
_KEEPING_KINDS = {
    "Identity",
    "ReduceMean",
    "Resize",
    "Transpose",
    *families.RESHAPES,
    *families.POOLS,
}


def find(model: ir.Model, emitted: Emitted) -> list[Whole]:
    """The tensors of a compiled model, in the source's names and layout."""
    picked, found = _picked(model.graph), dict[str, Whole]()
    for value, port in zip(model.graph.outputs, emitted.outputs, strict=True):
        if is_float(value) and value not in picked:
            found[port.source_name] = Whole(Signal(port.source_name), _axes(value, port.perm))
            continue
        for earlier, name in _before_picking(value, picked, emitted):
            axes = _axes(earlier, emitted.tensors[name].perm)
            found.setdefault(name, Whole(Signal(name, is_inner=True), axes))
    return list(found.values())


def _axes(value: ir.Value, perm: Perm | None) -> list[int] | None:
    """The source's axes that may join different scales. Those of a map's pixels do not."""
    node = value.producer()
    while node is not None and plain_kind(node) in _KEEPING_KINDS:
        node = required(node).producer()
    if node is not None and kind(node) in _OF_ONE_KIND:
        return None
    fixed = [axis for axis, size in enumerate(dims(value)) if isinstance(size, int) and size > 1]
    if perm and perm[-1] == 1 and not made_by(value, "Concat"):
        fixed = [axis for axis in fixed if perm[axis] == 1]
    return sorted(perm[axis] if perm else axis for axis in fixed)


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
