"""Rewrites chosen operators to compute on integers, and converts tensors where they meet floats."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from irconv.backends.tflite.program import FLOAT, ROUND_TO_GRID, Grid, Operator, Subgraph, Tensor
from irconv.backends.tflite.quantising import grids, kinds

# Gives the grid of a layer's weights, from the layer and the grids of its input and its result.
WeightGrid = Callable[[Operator, Grid, Grid], Grid]


def rewrite(
    graph: Subgraph, known: Mapping[Tensor, Grid], chosen: Collection[Operator], weigh: WeightGrid
) -> Subgraph:
    """A copy of the graph. `known` has a grid for each tensor around the `chosen` operators.

    An operator that only moves elements takes integers if it gets them and an integer operator
    follows. So the way from the last layer to an output rounds nothing.
    """
    return _Rewriter(graph, known, set(chosen), weigh).result


class _Rewriter:
    def __init__(
        self,
        graph: Subgraph,
        known: Mapping[Tensor, Grid],
        chosen: set[Operator],
        weigh: WeightGrid,
    ) -> None:
        self._known, self._weigh, self._operators = dict(known), weigh, list[Operator]()
        # Each tensor by the grids that it exists on. The first is what its maker gives.
        self._forms: dict[Tensor, dict[Grid | None, Tensor]] = {}
        self._ports, self._node = set(graph.outputs), ""
        wanted = self._wanted_as_integers(graph, chosen)
        for item in graph.operators:
            self._node = item.node
            if item.code == ROUND_TO_GRID:
                self._round(item)
            elif item in chosen:
                self._compute(item)
            elif item in wanted and any(self._made(x).grid for x in kinds.floats(item)):
                self._move(item)
            else:
                self._add(item, [self._on(x, None) for x in item.inputs], item.outputs)
        outputs = [self._on(y, None) for y in graph.outputs]
        self.result = Subgraph(graph.inputs, outputs, self._operators)

    def _wanted_as_integers(self, graph: Subgraph, chosen: set[Operator]) -> set[Operator]:
        readers, wanted = graph.readers(), set[Operator]()
        for item in reversed(graph.operators):
            y = item.outputs[0]
            is_read = any(
                x and (x in chosen or x in wanted or x.code == ROUND_TO_GRID) for x in readers[y]
            )
            is_join = item.code == "CONCATENATION"
            if item.code in kinds.MOVING and is_read and (not is_join or y in self._known):
                wanted.add(item)
                for x in item.operands if is_join else ():
                    if readers[x] == [item] and x in self._known:  # it is then rounded only once
                        self._known[x] = self._known[y]
        return wanted

    def _add(self, item: Operator, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self._operators.append(replace(item, inputs=inputs, outputs=outputs))

    def _made(self, x: Tensor) -> Tensor:
        return next(iter(self._forms.get(x, {None: x}).values()))

    def _grid(self, x: Tensor) -> Grid:
        """The grid to read a tensor on: its maker's, if that computes on integers."""
        if x.contents is not None:
            found = grids.of_range(float(x.array().min()), float(x.array().max()))
            assert found is not None
            return found
        return grids.signed(self._made(x).grid or self._known[x])

    def _on(self, x: Tensor, grid: Grid | None) -> Tensor:
        """The tensor on that grid, or as floats for None."""
        forms = self._forms.setdefault(x, {None: x})
        if grid in forms or x.dtype != FLOAT:
            return forms.get(grid, x)
        if grid is not None and x.contents is not None:
            forms[grid] = stored(x, grid)
            return forms[grid]
        if grid is None:
            forms[grid] = x if x in self._ports else replace(x, name="")
        else:
            forms[grid] = Tensor(grid.dtype, x.shape, grid=grid)
        code = "QUANTIZE" if grid else "DEQUANTIZE"
        self._operators.append(Operator(code, [self._made(x)], [forms[grid]], node=self._node))
        return forms[grid]

    def _give(self, item: Operator, inputs: list[Tensor], grid: Grid) -> None:
        y = item.outputs[0]
        result = Tensor(grid.dtype, y.shape, "" if y in self._ports else y.name, grid=grid)
        self._forms[y] = {grid: result}
        self._add(item, inputs, [result])

    def _round(self, item: Operator) -> None:
        grid, y = grids.signed(item.options["grid"]), item.outputs[0]
        result = self._made(item.inputs[0])
        if result.grid is None or grids.signed(result.grid) != grid:
            result = self._on(item.inputs[0], grid)
        result.name = "" if y in self._ports else y.name
        self._forms[y] = {result.grid: result}

    def _move(self, item: Operator) -> None:
        is_join = item.code == "CONCATENATION"
        grid = self._known[item.outputs[0]] if is_join else self._grid(item.inputs[0])
        self._give(item, [self._on(x, grid) for x in item.inputs], grid)

    def _compute(self, item: Operator) -> None:
        x, y = kinds.floats(item)[0], item.outputs[0]
        own = self._grid(x)
        grid = own if item.code in kinds.AVERAGING else kinds.FIXED.get(item.code) or self._known[y]
        if item.code not in kinds.PRODUCTS:
            inputs = [self._on(z, self._grid(z)) if z.dtype == FLOAT else z for z in item.inputs]
            return self._give(item, inputs, grid)
        kernel = self._weigh(item, own, grid)
        if kernel.dtype == grids.UINT8:
            own, grid = grids.unsigned(own), grids.unsigned(grid)
        sums = tuple((kernel.steps(0).ravel() * own.steps(0)).tolist())
        on = {x: own, item.inputs[1]: kernel, item.inputs[-1]: Grid(grids.INT32, sums)}
        return self._give(item, [self._on(z, on.get(z)) for z in item.inputs], grid)


def stored(weight: Tensor, grid: Grid) -> Tensor:
    """A constant as integers."""
    return Tensor(grid.dtype, weight.shape, weight.name, lambda: grid.levels(weight.array()), grid)
