"""Stores float weights in a narrower type. LiteRT widens them once, as it loads the file."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from irconv.backends.tflite.program import FLOAT, Operator, Subgraph, Tensor
from irconv.backends.tflite.quantising import grids, kinds
from irconv.backends.tflite.quantising.integers import stored

SMALLEST = 64  # elements; a smaller constant would not repay the operator that widens it

# Gives the weight in its narrow type, or None to leave it. It also gets the weight's reader.
Narrowing = Callable[[Tensor, Operator], Tensor | None]


def of(operator: Operator) -> Iterator[Tensor]:
    """The operator's float constants that are worth narrowing."""
    for x in operator.inputs:
        if x.contents is not None and x.dtype == FLOAT and (x.count or 0) >= SMALLEST:
            yield x


def channel_axis(weight: Tensor, reader: Operator) -> int | None:
    """The axis with a scale for each index, if the weight is a layer's kernel or table."""
    if reader.code in kinds.PRODUCTS:
        return kinds.PRODUCTS[reader.code] if weight is reader.inputs[1] else None
    if weight.rank < 2:
        return None
    last = weight.rank - 1
    axes = {"BATCH_MATMUL": last, "CONV_3D": last, "CONV_3D_TRANSPOSE": last - 1, "GATHER": 0}
    return axes.get(reader.code)


def in_float16(weight: Tensor) -> Tensor | None:
    """None for a weight that would overflow, or that lies where float16 has few digits."""
    sizes, limits = np.abs(weight.array()), np.finfo(np.float16)
    peak = sizes[np.isfinite(sizes)].max(initial=0)
    if peak > limits.max or 0 < peak < limits.smallest_normal:
        return None
    half = np.dtype(np.float16)
    return Tensor(half, weight.shape, weight.name, lambda: weight.array().astype(half))


def in_int8(weight: Tensor, reader: Operator) -> Tensor | None:
    if (axis := channel_axis(weight, reader)) is None or not np.isfinite(weight.array()).all():
        return None
    return stored(weight, grids.of_weight(weight.array(), axis))


def narrowed(graph: Subgraph, narrowing: Narrowing) -> Subgraph:
    """A copy of the graph, and of those that it calls, with a DEQUANTIZE after each such weight."""
    operators: list[Operator] = []
    widened: dict[Tensor, Tensor] = {}
    for item in graph.operators:
        for weight in of(item):
            if weight not in widened and (narrow := narrowing(weight, item)) is not None:
                widened[weight] = Tensor(FLOAT, weight.shape)
                operators.append(
                    Operator("DEQUANTIZE", [narrow], [widened[weight]], node=item.node)
                )
        bodies = {key: narrowed(body, narrowing) for key, body in item.bodies.items()}
        inputs = [widened.get(x, x) for x in item.inputs]
        operators.append(replace(item, inputs=inputs, bodies=bodies))
    return Subgraph(graph.inputs, graph.outputs, operators)
