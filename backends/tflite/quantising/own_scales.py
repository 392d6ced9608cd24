"""Turns the layers of a quantised source into integer operators on its own grids."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from irconv.backends.tflite.graph import Graph
from irconv.backends.tflite.program import ROUND_TO_GRID, Grid, Operator, Subgraph, Tensor
from irconv.backends.tflite.quantising import grids, integers, kinds, weights

# In steps of the result, where the source has a float bias. This share of results would flip.
_MOST_BIAS_ERROR = 0.003


def apply(main: Subgraph) -> Subgraph:
    """The program without ROUND_TO_GRID, and with the source's integer weights as integers."""
    known, kernels = dict[Tensor, Grid](), dict[Operator, Grid]()
    readers, chosen = main.readers(), set[Operator]()
    for item in main.operators:
        y, ours = item.outputs[0], [known.get(x) for x in kinds.floats(item)]
        after = [x.options["grid"] if x and x.code == ROUND_TO_GRID else None for x in readers[y]]
        wanted = grids.signed(after[0]) if len(after) == 1 and after[0] else None
        if item.code == ROUND_TO_GRID:
            known[y] = grids.signed(item.options["grid"])
        elif not ours or ours[0] is None or None in ours:
            continue
        elif item.code in kinds.MOVING - {"CONCATENATION", "PADV2"}:
            known[y] = ours[0]
        elif wanted and item.code == "CONCATENATION" and {*map(known.get, item.inputs)} == {wanted}:
            known[y] = wanted
        elif (
            wanted and kinds.has_integer_kernel(item) and _is_exact(item, ours[0], wanted, kernels)
        ):
            known[y] = wanted
            chosen.add(item)
    if chosen:
        main.operators = list(_rounding_exactly(main, chosen, known))
        main = integers.rewrite(main, known, chosen, lambda item, *grids: kernels[item])
    for part in main.nested():
        part.operators = [new for item in part.operators for new in _spelled_out(item)]
    return weights.narrowed(main, _as_in_source)


def _is_exact(item: Operator, given: Grid, wanted: Grid, kernels: dict[Operator, Grid]) -> bool:
    """Whether the integer kernel gives the source's result. A layer's grid goes into `kernels`."""
    if item.code in kinds.FIXED:
        return wanted == kinds.FIXED[item.code]
    if item.code not in kinds.PRODUCTS:
        has_constant = any(x.contents is not None and x.dtype.kind == "f" for x in item.inputs)
        is_near = given.scales[0] < kinds.MOST_GAIN * wanted.scales[0]
        # The other kernels round twice, or round halves up.
        return item.code in ("ADD", "MUL", "SUB") and is_near and not has_constant
    if item.operands[1:]:  # XNNPACK needs a constant size, and LiteRT's own kernel rounds twice
        return False
    bias = item.inputs[-1].array().astype(np.float64) / given.scales[0]
    grid = grids.recovered(item.inputs[1].array(), kinds.PRODUCTS[item.code], bias)
    if grid is None or (np.abs(bias) >= 2**31 * np.array(grid.scales)).any():
        return False
    steps = np.array(grid.scales)
    lost = np.abs(bias - np.rint(bias / steps) * steps) * given.scales[0] / wanted.scales[0]
    if lost.mean() > _MOST_BIAS_ERROR:
        return False
    kernels[item] = grid
    return max(grid.scales) * given.scales[0] < kinds.MOST_GAIN * wanted.scales[0]


def _rounding_exactly(
    main: Subgraph, chosen: set[Operator], known: dict[Tensor, Grid]
) -> Iterator[Operator]:
    """Averages and other grids give many ties, so they are rounded before LiteRT's QUANTIZE."""
    makers = {item.outputs[0]: item for item in main.operators}
    for item in main.operators:
        x, maker = item.inputs[0], makers.get(item.inputs[0])
        is_kept = x in known and known[x] == known.get(item.outputs[0])
        if item.code == ROUND_TO_GRID and maker and maker not in chosen and not is_kept:
            item.inputs = [Tensor(x.dtype, x.shape)]
            yield from _spelled_out(replace(item, inputs=[x], outputs=item.inputs))
        yield item


def _spelled_out(item: Operator) -> list[Operator]:
    """Among floats, divide and round to even as ONNX does. LiteRT's QUANTIZE does neither."""
    if item.code != ROUND_TO_GRID:
        return [item]
    g, grid = Graph({}), item.options["grid"]
    g.node, scale, bounds = item.node, grid.scales[0], np.iinfo(grid.dtype)
    steps = g.MAXIMUM(g.ROUND(g.DIV(item.inputs[0], scale)), bounds.min - grid.zero)
    g.MUL(g.MINIMUM(steps, bounds.max - grid.zero), scale)
    for new in g.operators:
        new.outputs[0].name = ""
    g.operators[-1].outputs = item.outputs
    return g.operators


def _as_in_source(weight: Tensor, reader: Operator) -> Tensor | None:
    axis = weights.channel_axis(weight, reader) if weight.was_quantised else None
    grid = None if axis is None else grids.recovered(weight.array(), axis)
    return integers.stored(weight, grid) if grid else None
