"""If and Loop. A subgraph sees nothing outside itself, so what it captures is passed in."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from irconv.backends.tflite.graph import Graph, Size, computed_in, lowering
from irconv.backends.tflite.program import Subgraph, Tensor, constant, same_size
from irconv.core.graph import captures, dims, loop_can_stop
from irconv.core.ops import limits


def _subgraph(
    outer: Graph, like: Sequence[Tensor], build: Callable[[Graph, list[Tensor]], list[Tensor]]
) -> Subgraph:
    g = Graph({}, outer)
    inputs = [g.tensor(x.dtype, x.shape) for x in like]
    return g.finish(inputs, build(g, inputs))


@lowering("If", outputs=None)
def branch(
    g: Graph, node: ir.Node, condition: ir.Value, *, then_branch: ir.Graph, else_branch: ir.Graph
) -> list[Tensor]:
    captured = list(dict.fromkeys([*captures(then_branch), *captures(else_branch)]))
    passed = [g[value] for value in captured]

    def body(graph: ir.Graph) -> Subgraph:
        def build(inner: Graph, inputs: list[Tensor]) -> list[Tensor]:
            inner.tensors.update(zip(captured, inputs, strict=True))
            return inner.add(graph)

        return _subgraph(g, passed, build)

    bodies = {"thenSubgraphIndex": body(then_branch), "elseSubgraphIndex": body(else_branch)}
    results = [g.tensor(y.dtype, [None] * y.rank) for y in bodies["thenSubgraphIndex"].outputs]
    g.multi("IF", [g.reshape(g[condition], []), *passed], results)
    g.operators[-1].bodies = bodies
    return results


class _Filled:
    """A scan output of known size, whose rows the loop writes in place."""

    def __init__(self, g: Graph, item: ir.Value, sizes: Sequence[Size]) -> None:
        self._rows = rows = sizes[0]
        # LiteRT prepares the body even if it never runs, and then needs a row to write to.
        room = max(rows, 1) if isinstance(rows, int) else g.MAXIMUM(rows, 1)
        self.start = [g.full([room, *sizes[1:]], constant(0, computed_in(item)))]

    def step(self, g: Graph, state: list[Tensor], count: Tensor, item: Tensor) -> list[Tensor]:
        place = g.vector([g.reshape(g.cast(count, np.int32), [1]), *[0] * item.rank])
        inputs = [state[0], g.expand_dims(item, 0), place]
        return [g.op("DYNAMIC_UPDATE_SLICE", inputs, state[0].shape)]

    def result(self, g: Graph, state: list[Tensor]) -> Tensor:
        (y,), rows = state, self._rows
        if isinstance(rows, int) and rows:
            return y
        sizes = g.vector([rows, *[-1] * (y.rank - 1)])
        return g.op("SLICE", [y, constant([0] * y.rank), sizes], [None, *y.shape[1:]])


class _Grown:
    """Any other scan output: its elements so far, after a spare one, and the shape of a row."""

    def __init__(self, g: Graph, item: ir.Value) -> None:
        empty = [size if isinstance(size, int) else 0 for size in dims(item)]
        self.start = [constant([0], computed_in(item)), constant([0, *empty])]

    def step(self, g: Graph, state: list[Tensor], count: Tensor, item: Tensor) -> list[Tensor]:
        sizes = g.sizes(item)
        flat = g.concat([state[0], g.reshape(item, [g.product(sizes)])], 0)
        return [flat, g.vector([g.ADD(g.item(state[1], 0), 1), *sizes])]

    def result(self, g: Graph, state: list[Tensor]) -> Tensor:
        flat = g.op("SLICE", [state[0], constant([1]), constant([-1])], [None])
        return g.op("RESHAPE", [flat, state[1]], [None] * (state[1].count or 0))


def _collector(
    g: Graph, item: ir.Value, rows: Size | None, around: Sequence[Tensor]
) -> _Filled | _Grown:
    """`around` are the tensors outside the loop that may have the item's free sizes."""
    axes = [(x, axis) for x in around for axis in range(x.rank)]
    sizes = [rows]
    for size in dims(item):
        found = (g.size(x, axis) for x, axis in axes if same_size(x.shape[axis], size))
        sizes.append(size if isinstance(size, int) else next(found, None))
    known = [size for size in sizes if size is not None]
    return _Filled(g, item, known) if len(known) == len(sizes) else _Grown(g, item)


@lowering("Loop", unless=[limits.SINGLE_TRIP], outputs=None)
def loop(
    g: Graph,
    node: ir.Node,
    trips: ir.Value | None,
    condition: ir.Value | None = None,
    *initial: ir.Value,
    body: ir.Graph,
) -> list[Tensor]:
    captured = captures(body)
    most = g.reshape(g[trips], []) if trips else constant(np.iinfo(np.int64).max, np.int64)
    on = g.reshape(g[condition], []) if condition else constant(True, bool)
    given = [constant(0, np.int64), on, *(g[value] for value in (*initial, *captured)), most]
    rows: Size | None = None
    if trips and not loop_can_stop(node):
        rows = g.item(most, 0)
        rows = max(rows, 0) if isinstance(rows, int) else g.MAXIMUM(rows, 0)
    collectors = [_collector(g, item, rows, given) for item in body.outputs[1 + len(initial) :]]
    start = [*given, *(x for collector in collectors for x in collector.start)]
    shapes = [x.shape for x in start]
    shapes[2 : 2 + len(initial)] = map(dims, body.inputs[2:])

    def states(tensors: list[Tensor]) -> list[list[Tensor]]:
        rest = iter(tensors[len(given) :])
        return [[next(rest) for _ in collector.start] for collector in collectors]

    like = [Tensor(x.dtype, shape) for x, shape in zip(start, shapes, strict=True)]
    for collector, state in zip(collectors, states(like), strict=True):
        state[0].shape = state[0].shape if isinstance(collector, _Filled) else (None,)

    def going(inner: Graph, state: list[Tensor]) -> list[Tensor]:
        return [inner.LOGICAL_AND(state[1], inner.LESS(state[0], state[len(given) - 1]))]

    def step(inner: Graph, state: list[Tensor]) -> list[Tensor]:
        inner.tensors.update(zip([*body.inputs, *captured], state, strict=False))
        for value in body.inputs[:2]:
            inner.tensors[value] = inner.reshape(inner[value], [1] * len(dims(value)))
        goes_on, *results = inner.add(body)
        kept = state[2 + len(initial) : len(given)]
        new = [inner.ADD(state[0], 1), inner.reshape(goes_on, []), *results[: len(initial)], *kept]
        items = zip(collectors, states(state), results[len(initial) :], strict=True)
        return new + [x for one, own, item in items for x in one.step(inner, own, state[0], item)]

    bodies = {"condSubgraphIndex": _subgraph(g, like, going)}
    bodies["bodySubgraphIndex"] = _subgraph(g, like, step)
    ends = g.multi("WHILE", start, [g.tensor(x.dtype, x.shape) for x in like])
    g.operators[-1].bodies = bodies
    pairs = zip(collectors, states(ends), strict=True)
    return [*ends[2 : 2 + len(initial)], *(one.result(g, own) for one, own in pairs)]
