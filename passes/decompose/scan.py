"""Scan as a Loop that indexes its inputs."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import dims, rank
from irconv.core.rewriting import inline
from irconv.passes.decompose import idioms
from irconv.passes.decompose.registry import decomposition


@decomposition("Scan", unless=[idioms.UNRANKED_INPUTS], outputs=None, needs_ranks=False)
def scan(
    b: Builder,
    node: ir.Node,
    *inputs: ir.Value,
    body: ir.Graph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> list[ir.Value] | None:
    count = len(inputs) - num_scan_inputs
    states, scanned = inputs[:count], list(inputs[count:])
    if any(value.shape is None for value in body.outputs[count:]):
        return None
    for i, axis in enumerate(scan_input_axes or ()):
        scanned[i] = idioms.move_axis(b, scanned[i], axis, 0)
    for i, backwards in enumerate(scan_input_directions or ()):
        scanned[i] = idioms.flip(b, scanned[i], 0) if backwards else scanned[i]

    def step(b: Builder, index: ir.Value, *now: ir.Value) -> list[ir.Value]:
        return inline(b, body, [*now, *(b.Gather(x, index) for x in scanned)])

    if dims(scanned[0])[0] == 0:  # one step on zeros tells the shapes of the empty results
        blanks = [idioms.full(b, idioms.sizes(b, x, range(1, rank(x))), 0, x) for x in scanned]
        steps = inline(b, body, [*states, *blanks])[count:]
        results = [*states, *(idioms.full(b, b.vector(0, b.Shape(y)), 0, y) for y in steps)]
    else:
        results = idioms.loop(b, b.size(scanned[0], 0), states, step)
    for i, backwards in enumerate(scan_output_directions or (), count):
        results[i] = idioms.flip(b, results[i], 0) if backwards else results[i]
    for i, axis in enumerate(scan_output_axes or (), count):
        results[i] = idioms.move_axis(b, results[i], 0, axis)
    return results
