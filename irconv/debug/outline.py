"""A graph as nested parts, few enough at each level to draw. Later passes do not change it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

import onnx_ir as ir

from irconv.core import provenance
from irconv.core.blocks import Block
from irconv.core.graph import captures, present, subgraphs
from irconv.core.shapes.symbols import is_minted
from irconv.passes import structure
from irconv.verification.analysis import varying_values

MOST_PARTS = 40  # in one picture


@dataclass(frozen=True)
class Part:
    """A node or a port, or with `parts` a block."""

    kind: str
    name: str
    shape: str = ""
    operands: tuple[str, ...] = ()
    results: tuple[str, ...] = ()
    varies: bool = True  # else it computes only sizes or constants
    is_port: bool = False
    parts: tuple[Part, ...] = ()

    def leaves(self) -> Iterator[Part]:
        """The nodes and ports inside it."""
        for part in self.parts:
            yield from part.leaves()
        if not self.parts:
            yield self


def of(model: ir.Model) -> Part:
    """The outline of a lifted model."""
    graph, varying = model.graph, varying_values(model.graph)

    def part(item: ir.Node | Block) -> Part:
        if isinstance(item, Block):
            scopes = [provenance.node_origin(node).scope for node in item.nodes()]
            path = item.path or [a for a, *_ in takewhile(_all_equal, zip(*scopes, strict=False))]
            return Part(item.kind, ".".join(path), parts=tuple(map(part, item.items)))
        read = [*present(item), *(value for body in subgraphs(item) for value in captures(body))]
        origin, varies = provenance.node_origin(item), not varying.isdisjoint(item.outputs)
        operands, results = (
            tuple(x for v in side for x in _names(v)) for side in (read, item.outputs)
        )
        return Part(
            origin.operator, origin.name, _shape(item.outputs[0]), operands, results, varies
        )

    inputs = [
        Part("input", str(v.name), _shape(v), (), _names(v), is_port=True) for v in graph.inputs
    ]
    outputs = [
        Part("output", str(v.name), _shape(v), _names(v), is_port=True) for v in graph.outputs
    ]
    return Part(
        "Model", "", parts=(*inputs, *part(structure.find(model, model.graph)).parts, *outputs)
    )


def shown(whole: Part, marked: str | None) -> Part:
    """The outline to draw: long runs are grouped, and shape arithmetic is hidden unless marked."""

    def thinned(part: Part) -> Part | None:
        if not part.parts:
            return part if part.varies or marked in part.results else None
        kept = [item for item in map(thinned, part.parts) if item]
        if len(kept) <= 1:
            return next(iter(kept), None)
        return replace(part, parts=_grouped(kept))

    result = thinned(whole) or whole
    return result if result.parts else replace(whole, parts=(result,))


def _grouped(parts: list[Part]) -> tuple[Part, ...]:
    inputs, outputs = ([p for p in parts if p.is_port and p.kind == x] for x in ("input", "output"))
    inner = [part for part in parts if not part.is_port]
    if len(inner) <= MOST_PARTS:
        return tuple(parts)
    levels = math.ceil(math.log(len(inner), MOST_PARTS))
    size = math.ceil(len(inner) ** (1 - 1 / levels))
    runs = [inner[start : start + size] for start in range(0, len(inner), size)]
    groups = [Part("Nodes from", run[0].name or run[0].kind, parts=_grouped(run)) for run in runs]
    return (*inputs, *groups, *outputs)


def _all_equal(items: tuple[str, ...]) -> bool:
    return len(set(items)) == 1


def _names(value: ir.Value) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, (value.name, *provenance.sources(value)))))


def _shape(value: ir.Value) -> str:
    if value.shape is None:
        return ""
    return f"[{', '.join('?' if is_minted(dim) else str(dim) for dim in value.shape)}]"
