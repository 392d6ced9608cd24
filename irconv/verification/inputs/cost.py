"""Estimates a run's cost at other sizes. It counts and does not time, so results repeat."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from irconv.core.graph import is_constant, kind, present
from irconv.core.ops import families
from irconv.verification.analysis import varying_values
from irconv.verification.graph_runtime import Stats
from irconv.verification.inputs import sizes as free_sizes
from irconv.verification.inputs.roles import Input
from irconv.verification.inputs.sizes import Sizes
from irconv.verification.inputs.values import shape_at

MOST_PRODUCTS = 10**10  # multiplications in one run
MOST_ELEMENTS = 2**26  # in the results of all layers together
UNKNOWN_DEPTH = 256
LARGEST_STEP = 4096  # with more elements per sample, the first axis counts as a batch

_LAYERS = families.CONVOLUTIONS | {"Attention", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}
_LAYERS |= {"MatMulInteger", "QLinearMatMul", "Resize"}


@dataclass(frozen=True)
class Layer:
    depth: int  # multiplications for each element of the result
    power: int  # 2 where positions meet each other, as in attention


def layers(graph: ir.Graph, inputs: Sequence[Input]) -> dict[str, Layer] | None:
    """The costly layers by result name, or None if no size will grow (a batch of images)."""
    places = free_sizes.symbols(inputs)
    sample = sum(math.prod(d for d in x.shape or () if isinstance(d, int)) for x in inputs)
    if not places or (max(places.values()) < 0 and sample > LARGEST_STEP):
        return None
    found, varying = {}, varying_values(graph)
    for node in graph:
        if kind(node) in _LAYERS and node.outputs[0].name:
            meets_itself = sum(value in varying for value in node.inputs[:2]) > 1
            is_square = meets_itself and kind(node) in ("Attention", "Einsum", "MatMul")
            found[node.outputs[0].name] = Layer(_depth(node), 1 + is_square)
    return found


def _depth(node: ir.Node) -> int:
    if kind(node) == "Resize":
        return 1
    weights = [value.const_value for value in present(node) if is_constant(value)]
    shape = max((x.shape.numpy() for x in weights if x is not None), key=math.prod, default=())
    if len(shape) < 2:
        return UNKNOWN_DEPTH
    return math.prod(shape[1:]) if kind(node) in families.CONVOLUTIONS else shape[-2]


class Cost:
    """Extrapolates from `stats`, which were measured in a run at `sizes`."""

    def __init__(
        self, inputs: Sequence[Input], layers: dict[str, Layer] | None, sizes: Sizes, stats: Stats
    ) -> None:
        self._inputs, self._known, self.is_measured = inputs, sizes, layers is not None
        layers = layers or {}
        self._layers = [(stats[name].size, x) for name, x in layers.items() if name in stats]
        self._batches = [name for name, place in free_sizes.symbols(inputs).items() if place < 0]

    def is_affordable(self, sizes: Sizes, times: float = 1) -> bool:
        """Whether a run stays within `times` the limits, or costs no more than the known one."""
        shaped = [x for x in self._inputs if x.shape is not None]
        counts = [[math.prod(shape_at(x, at)) for at in (self._known, sizes)] for x in shaped]
        growth = max((new / max(old, 1) for old, new in counts), default=1)
        if growth <= 1:
            return True
        batches = min((sizes[name] / self._known[name] for name in self._batches), default=1)
        each = growth / batches
        grown = [(size * batches * each**layer.power, layer.depth) for size, layer in self._layers]
        return (
            sum(new for _, new in counts) <= times * free_sizes.MOST_ELEMENTS
            and sum(size for size, _ in grown) <= times * MOST_ELEMENTS
            and sum(size * depth for size, depth in grown) <= times * MOST_PRODUCTS
        )
