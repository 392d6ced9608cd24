"""What each value of `--precision` does to a program, given which layers stay wide."""

from __future__ import annotations

import abc
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from irconv.backends.tflite.program import FLOAT, Grid, Operator, Subgraph, Tensor
from irconv.backends.tflite.quantising import grids, integers, kinds, weights

Ranges = Mapping[Tensor, tuple[float, float]]

# Below these inputs, the results no longer change.
_FLAT_BELOW = {"HARD_SWISH": -3.0, "RELU": 0.0, "RELU6": 0.0}


@dataclass(eq=False)
class Layer:
    """What is quantised or left as one: an operator with weights, or a run of those without."""

    operators: list[Operator]
    weights: int = field(init=False)  # their number

    def __post_init__(self) -> None:
        self.weights = sum(x.count or 0 for item in self.operators for x in weights.of(item))


Types = Mapping[Layer, str]  # the values of `--precision`; all but int8 compute in float32


class Scheme(abc.ABC):
    """`layers` are the parts that can be quantised."""

    layers: list[Layer]

    def __init__(self, main: Subgraph, precision: str) -> None:
        self.main, self.precision = main, precision

    @abc.abstractmethod
    def apply(self, types: Types) -> Subgraph:
        """A copy of the program in which each layer has its type."""

    @abc.abstractmethod
    def choices(self, layer: Layer) -> Sequence[str]:
        """The types that the layer can have, from the narrowest to the widest."""


class WeightsOnly(Scheme):
    """The weights are stored narrow, and the arithmetic stays float32."""

    def __init__(self, main: Subgraph, precision: str) -> None:
        super().__init__(main, precision)
        self._halved = functools.cache(weights.in_float16)
        self._rounded = functools.cache(weights.in_int8)
        self._readers: dict[Tensor, Layer] = {}
        self.layers = []
        for item in (item for part in main.nested() for item in part.operators):
            own = [weight for weight in weights.of(item) if weight not in self._readers]
            if any(self._narrowed(weight, item, precision) for weight in own):
                self.layers.append(layer := Layer([item]))
                self._readers |= dict.fromkeys(own, layer)

    def choices(self, layer: Layer) -> Sequence[str]:
        return self.precision, "float32" if self.precision == "float16" else "float16"

    def apply(self, types: Types) -> Subgraph:
        return self.applied_to(self.main, types)

    def applied_to(self, program: Subgraph, types: Types) -> Subgraph:
        """The same for a rewritten program, which has some of the float weights left."""

        def narrowing(weight: Tensor, reader: Operator) -> Tensor | None:
            layer = self._readers.get(weight)
            wanted = types[layer] if layer else "float16"
            found = self._narrowed(weight, layer.operators[0] if layer else reader, wanted)
            return found or (None if wanted == "float32" else self._halved(weight))

        return weights.narrowed(program, narrowing)

    def _narrowed(self, weight: Tensor, reader: Operator, wanted: str) -> Tensor | None:
        if wanted == "int8-weights":
            return self._rounded(weight, reader)
        return self._halved(weight) if wanted == "float16" else None


class Integers(Scheme):
    """Weights and arithmetic in int8. Where LiteRT has no such kernel, only the weights are."""

    def __init__(self, main: Subgraph, ranges: Ranges, barred: Collection[Operator]) -> None:
        """The `barred` operators keep computing in floats."""
        super().__init__(main, "int8")
        readers, self._known = main.readers(), dict[Tensor, Grid]()
        for tensor, (low, high) in ranges.items():
            floors = (_FLAT_BELOW.get(x.code if x else "", -np.inf) for x in readers[tensor])
            if grid := grids.of_range(max(low, min(floors, default=low)), high):
                self._known[tensor] = grid
        self._weigh = functools.cache(_weight_grid)
        computing = list(_in_layers(x for x in main.operators if self._fits(x) and x not in barred))
        self._computing = {item: layer for layer in computing for item in layer.operators}
        self._rest = WeightsOnly(main, "int8-weights")
        stored = [x for x in self._rest.layers if x.operators[0] not in self._computing]
        self.layers = [*computing, *stored]

    def _fits(self, item: Operator) -> bool:
        if not kinds.has_integer_kernel(item):
            return False
        if not all(x in self._known for x in (*kinds.floats(item), item.outputs[0])):
            return False
        held = [x.array() for x in item.inputs if x.contents is not None and x.dtype == FLOAT]
        if not all(x.size and np.isfinite(x).all() for x in held):
            return False
        most = kinds.MOST_GAIN * self._known[item.outputs[0]].scales[0]
        is_scaled = item.code in kinds.RESCALING - {"BATCH_MATMUL", "MUL"}
        return not is_scaled or all(self._known[x].scales[0] < most for x in kinds.floats(item))

    def choices(self, layer: Layer) -> Sequence[str]:
        wider = ("int8-weights", "float16") if layer.weights else ("float32",)
        return ("int8", *wider) if layer.operators[0] in self._computing else wider

    def apply(self, types: Types) -> Subgraph:
        operators = [item for item, layer in self._computing.items() if types[layer] == "int8"]
        program = integers.rewrite(self.main, self._known, operators, self._weigh)
        stored = {x: types[self._computing.get(x.operators[0], x)] for x in self._rest.layers}
        return self._rest.applied_to(program, stored)


def _in_layers(operators: Iterable[Operator]) -> Iterable[Layer]:
    run: list[Operator] = []
    for item in operators:
        is_alone = item.code in kinds.PRODUCTS or item.code in ("BATCH_MATMUL", "SOFTMAX")
        if is_alone and run:
            yield Layer(run)
            run = []
        if is_alone:
            yield Layer([item])
        else:
            run.append(item)
    yield from [Layer(run)] if run else []


def _weight_grid(item: Operator, given: Grid, result: Grid) -> Grid:
    """The scales are large enough for the bias to fit in 31 bits, and for a kernel to rescale."""
    reach = np.maximum(np.abs(item.inputs[-1].array()), result.scales[0])
    least = reach / (given.scales[0] * 2**30)
    return grids.of_weight(item.inputs[1].array(), kinds.PRODUCTS[item.code], least)
