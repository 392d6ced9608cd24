"""Rewrites operators on more than four axes, which the GPU delegate would leave to the CPU.

Neighbouring axes that an operator treats alike are merged, with a RESHAPE on each side. Those
between two such operators then join. An operator stays if that would need shape arithmetic.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from irconv.backends.tflite.program import (
    FLOAT,
    Operator,
    Shape,
    Subgraph,
    Tensor,
    codes,
    constant,
    fixed_target,
    same_size,
    volume,
)

MOST_AXES = 4
ELEMENTWISE = codes("""
    ABS ADD ATAN2 CAST CEIL COS DEQUANTIZE DIV ELU EQUAL EXP FLOOR FLOOR_MOD GELU GREATER
    GREATER_EQUAL HARD_SWISH LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR
    LOGISTIC MAXIMUM MINIMUM MUL NEG NOT_EQUAL POW QUANTIZE RELU RELU6 RELU_N1_TO_1 ROUND
    SELECT_V2 SIGN SIN SQRT SUB TANH
""")
REDUCTIONS = frozenset(["MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM"])
OF_MAPS = codes("PAD PADV2 SLICE STRIDED_SLICE")  # the delegate needs at least three axes

Groups = list[list[int]]


class _Stays(Exception):
    """The operator cannot do with four axes."""


def merge(graph: Subgraph) -> None:
    """Rewrite the subgraph in place."""
    operators = []
    for operator in graph.operators:
        is_deep = any(x.rank > MOST_AXES for x in (*operator.inputs, *operator.outputs))
        x = operator.inputs[0]
        is_flat = operator.code in OF_MAPS and x.rank < 3 and (x.grid or x.dtype == FLOAT)
        try:
            operators += _Rewrite(operator).operators if is_deep or is_flat else [operator]
        except _Stays:
            operators.append(operator)
    graph.operators = operators


def _runs(keys: Sequence[Hashable]) -> Groups:
    """The axes, grouped where neighbours have equal keys."""
    runs = itertools.groupby(range(len(keys)), keys.__getitem__)
    return [list(axes) for _, axes in runs]


def _merged(shape: Shape, groups: Groups) -> Shape:
    def size(axes: list[int]) -> object:
        wide = [shape[axis] for axis in axes if shape[axis] != 1]
        return wide[0] if len(wide) == 1 else volume(wide)

    return tuple(map(size, groups))  # type: ignore[arg-type]


def _known(x: Tensor) -> np.ndarray:
    if x.contents is None:
        raise _Stays
    return x.array()


class _Rewrite:
    """The operators that take the place of one."""

    def __init__(self, old: Operator) -> None:
        self.old, self.operators = old, list[Operator]()
        x, y = old.inputs[0], old.outputs[0]
        if old.code in ELEMENTWISE:
            result = self._broadcast(old.inputs, y, 0)
        elif old.code in REDUCTIONS:
            result = self._reduction(x)
        elif old.code == "TRANSPOSE":
            result = self._transpose(x, _known(old.inputs[1]).tolist())
        elif old.code in OF_MAPS or old.code == "TILE":
            result = self._axis_by_axis(x, y)
        elif old.code == "BATCH_MATMUL":
            result = self._broadcast(old.inputs, y, 2)
        elif old.code in ("CONCATENATION", "FULLY_CONNECTED", "GATHER", "SOFTMAX"):
            result = self._along_one_axis(x, y)
        else:
            raise _Stays
        self._reshape_into(result, y)

    def _reshape_into(self, x: Tensor, y: Tensor) -> Tensor:
        if (target := fixed_target(y.shape)) is None:
            raise _Stays
        self.operators.append(Operator("RESHAPE", [x, constant(target)], [y], node=self.old.node))
        return y

    def _as(self, x: Tensor, shape: Shape) -> Tensor:
        if len(shape) > MOST_AXES or (x.grid and x.grid.scales[1:]):
            raise _Stays
        if x.contents is not None:
            return x.reshaped(shape)
        return self._reshape_into(x, replace(x, shape=shape, name=""))

    def _apply(self, inputs: Sequence[Tensor], shape: Shape, **options: object) -> Tensor:
        y = replace(self.old.outputs[0], shape=shape, name="")
        options = self.old.options | options
        self.operators.append(replace(self.old, inputs=list(inputs), outputs=[y], options=options))
        return y

    def _broadcast(self, inputs: Sequence[Tensor], y: Tensor, kept: int) -> Tensor:
        """The last `kept` axes are not merged."""
        shapes = [(1,) * (y.rank - x.rank) + x.shape for x in inputs]
        keys: list[Hashable] = []
        for axis, size in enumerate(y.shape):
            sizes = [shape[axis] for shape in shapes]
            is_sure = inputs[1:] == [] or all(n == 1 or same_size(n, size) for n in sizes)
            key = tuple(n == 1 for n in sizes) if is_sure and axis < y.rank - kept else axis
            keys.append(keys[-1] if keys and size == 1 and axis < y.rank - kept else key)
        wide = next((key for key, size in zip(keys, y.shape, strict=True) if size != 1), None)
        for axis in itertools.takewhile(lambda i: y.shape[i] == 1, range(y.rank - kept)):
            keys[axis] = wide if isinstance(wide, tuple) else keys[0]
        groups = _runs(keys)
        merged = [
            self._as(x, _merged(shape, groups)) if x.rank else x
            for x, shape in zip(inputs, shapes, strict=True)
        ]
        return self._apply(merged, _merged(y.shape, groups))

    def _reduction(self, x: Tensor) -> Tensor:
        axes, shape = _known(self.old.inputs[1]).tolist(), list(x.shape)
        for run in _runs([axis in axes for axis in range(x.rank)]):
            if run[0] in axes:
                groups = _around(len(shape), run)
                x = self._as(x, _merged(tuple(shape), groups))
                shape[run[0] : run[-1] + 1] = [1] * len(run)
                x = self._apply([x, constant([1])], _merged(tuple(shape), groups), keepDims=True)
        return x

    def _transpose(self, x: Tensor, perm: list[int]) -> Tensor:
        """Each step swaps two neighbouring blocks of axes."""
        shape = x.shape
        wanted = [axis for axis in perm if shape[axis] != 1]
        order = sorted(wanted)
        for place in range(len(order)):
            if (start := order.index(wanted[place])) == place:
                continue
            pairs = zip(order[start:], wanted[place:], strict=False)
            stop = start + len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
            head, passed, moved, tail = (
                order[:place],
                order[place:start],
                order[start:stop],
                order[stop:],
            )
            x = self._as(x, _merged(shape, [head, passed, moved, tail]))
            x = self._apply(
                [x, constant([0, 2, 1, 3])], _merged(shape, [head, moved, passed, tail])
            )
            order = [*head, *moved, *passed, *tail]
        return x

    def _axis_by_axis(self, x: Tensor, y: Tensor) -> Tensor:
        code, shape = self.old.code, list(x.shape)
        tables = [_known(item) for item in self.old.inputs[1:] if item.rank]
        fill = [item for item in self.old.inputs[1:] if not item.rank]
        for axis, size in enumerate(y.shape):
            is_reversed = code == "STRIDED_SLICE" and tables[2][axis] < 0
            if same_size(size, shape[axis]) and not is_reversed:
                continue
            groups = _around(y.rank, [axis])
            x = self._as(x, _merged(tuple(shape), groups))
            shape[axis] = size
            ends = [n if isinstance(n, int) else None for n in (x.shape[0], x.shape[2])]
            whole = {"SLICE": -1, "STRIDED_SLICE": 2**31 - 1}.get(code)
            idle: list[Sequence[Any]] = [[1, 1] if code == "TILE" else [[0, 0], [0, 0]]]
            if whole is not None:
                idle = [[0, 0], [whole if n is None else n for n in ends], [1, 1]]
            rows = [constant([a, t[axis], b]) for t, (a, b) in zip(tables, idle, strict=False)]
            x = self._apply([x, *rows, *fill], _merged(tuple(shape), groups))
        return x

    def _along_one_axis(self, x: Tensor, y: Tensor) -> Tensor:
        old = self.old
        if (axis := old.options.get("axis")) is None:
            groups = [list(range(x.rank - 1)), [x.rank - 1]]
            rows = self._as(x, _merged(x.shape, groups))
            return self._apply([rows, *old.inputs[1:]], _merged(y.shape, groups))
        groups = _around(x.rank, [axis])
        if old.code == "CONCATENATION":
            parts = [self._as(part, _merged(part.shape, groups)) for part in old.inputs]
            return self._apply(parts, _merged(y.shape, groups), axis=1)
        table, indices = self._as(x, _merged(x.shape, groups)), old.inputs[1]
        indices = self._as(indices, (indices.count,))
        return self._apply(
            [table, indices], (table.shape[0], indices.count, table.shape[2]), axis=1
        )


def _around(count: int, axes: list[int]) -> Groups:
    return [list(range(axes[0])), axes, list(range(axes[-1] + 1, count))]
