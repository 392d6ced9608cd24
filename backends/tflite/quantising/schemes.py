"""What each value of `--precision` does to a program, given which layers stay wide."""

from __future__ import annotations

import abc
import functools
from collections.abc import Collection, Iterable, Mapping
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


class Scheme(abc.ABC):
    """`layers` are the parts that can be quantised. `wide` names the type of those that are not."""

    layers: list[Layer]
    wide: str

    def __init__(self, main: Subgraph) -> None:
        self.main = main

    @abc.abstractmethod
    def apply(self, chosen: Collection[Layer]) -> Subgraph:
        """A copy of the program in which these layers are quantised."""


class WeightsOnly(Scheme):
    """The weights are stored narrow, and the arithmetic stays float32."""

    def __init__(self, main: Subgraph, precision: str) -> None:
        super().__init__(main)
        is_half = precision == "float16"
        self.wide = "float32" if is_half else "float16"
        self._narrow = functools.cache(weights.in_float16 if is_half else weights.in_int8)
        self._spare = None if is_half else functools.cache(weights.in_float16)
        operators = (item for part in main.nested() for item in part.operators)
        self.layers = [
            Layer([item])
            for item in operators
            if any(self._narrow(weight, item) for weight in weights.of(item))
        ]
        self._readers = {x: layer for layer in self.layers[::-1] for x in layer.operators[0].inputs}

    def apply(self, chosen: Collection[Layer]) -> Subgraph:
        return self.applied_to(self.main, chosen)

    def applied_to(self, program: Subgraph, chosen: Collection[Layer]) -> Subgraph:
        """The same for a rewritten program, which has some of the float weights left."""

        def narrowing(weight: Tensor, reader: Operator) -> Tensor | None:
            layer = self._readers.get(weight)
            if layer and layer in chosen and (narrow := self._narrow(weight, layer.operators[0])):
                return narrow
            return self._spare and self._spare(weight, None)

        return weights.narrowed(program, narrowing)


class Integers(Scheme):
    """Weights and arithmetic in int8. Where LiteRT has no such kernel, only the weights are."""

    wide = "float32"

    def __init__(self, main: Subgraph, ranges: Ranges) -> None:
        super().__init__(main)
        readers, self._known = main.readers(), dict[Tensor, Grid]()
        for tensor, (low, high) in ranges.items():
            floors = (_FLAT_BELOW.get(x.code if x else "", -np.inf) for x in readers[tensor])
            if grid := grids.of_range(max(low, min(floors, default=low)), high):
                self._known[tensor] = grid
        self._weigh = functools.cache(_weight_grid)
        self._computing = list(_in_layers(filter(self._fits, main.operators)))
        taken = {item for layer in self._computing for item in layer.operators}
        self._rest = WeightsOnly(main, "int8-weights")
        stored = [layer for layer in self._rest.layers if layer.operators[0] not in taken]
        self.layers = [*self._computing, *stored]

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

    def apply(self, chosen: Collection[Layer]) -> Subgraph:
        operators = [item for x in self._computing if x in chosen for item in x.operators]
        program = integers.rewrite(self.main, self._known, operators, self._weigh)
        return self._rest.applied_to(program, chosen)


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
