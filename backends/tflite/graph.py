"""Adds an ONNX graph's nodes to a subgraph of TFLite operators."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.backends.tflite.program import (
    FLOAT,
    Grid,
    Operator,
    Shape,
    Subgraph,
    Tensor,
    constant,
    fixed_target,
    same_shape,
    same_size,
)
from irconv.core import provenance, weights
from irconv.core.graph import Dim, array, dims, dtype, is_constant, is_used
from irconv.core.names import Namespace, layer_name, weight_name
from irconv.core.ops.support import Table

Size = int | Tensor  # a free one is an int32 vector of one element

TABLE = Table()
lowering = TABLE.on

_COMPARISONS = {"EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL"}


def computed_in(value: ir.Value) -> np.dtype:
    """LiteRT has few float16 kernels, so such tensors are float32 between the ports."""
    return FLOAT if dtype(value) == np.float16 else dtype(value)


class Graph:
    """A lowering gets this as `g`, and returns the node's tensors. `g[x]` is the tensor of `x`.

    `g.ADD(x, 1)` adds an elementwise operator by its name. A number takes the dtype beside it.
    """

    def __init__(self, given: Mapping[ir.Value, Tensor], outer: Graph | None = None) -> None:
        self.tensors = dict(given)
        self.operators: list[Operator] = []
        # For the result of each QuantizeLinear, the floats that it stands for.
        self.rounded: dict[ir.Value, tuple[Tensor, Grid]] = {}
        self.names: Namespace = outer.names if outer else Namespace()
        self.constants: dict[ir.Value, Tensor] = outer.constants if outer else {}
        self.node: str = outer.node if outer else ""
        self._layer: str = outer._layer if outer else "model"

    def __getitem__(self, value: ir.Value) -> Tensor:
        if value not in self.tensors and is_constant(value):
            if value not in self.constants:
                self.constants[value] = self._constant(value)
            return self.constants[value]
        return self.tensors[value]

    def __getattr__(self, code: str) -> Callable[..., Tensor]:
        if not code.isupper():
            raise AttributeError(code)
        return functools.partial(self.elementwise, code)

    def _constant(self, value: ir.Value) -> Tensor:
        element, origin = computed_in(value), provenance.weight_origin(value)
        return Tensor(
            element,
            weights.shape_of(value),
            self.names.claim(weight_name(value)),
            lambda: array(value).astype(element, copy=False),
            was_quantised=bool(origin and ("compute", ("DequantizeLinear",)) in origin.steps),
        )

    def add(self, graph: ir.Graph) -> list[Tensor]:
        """Lower the graph's nodes, and return its output tensors."""
        for node in graph:
            self.node = provenance.node_origin(node).label
            self._layer = layer_name(node, node.op_type.lower())
            start = len(self.operators)
            results = TABLE.call(self, node)
            made = {tensor for operator in self.operators[start:] for tensor in operator.outputs}
            results = results if isinstance(results, list) else [results]
            for value, tensor in zip(node.outputs, results, strict=False):
                if is_used(value):
                    assert tensor.dtype == computed_in(value), node.op_type
                    tensor.shape = dims(value) if tensor in made else tensor.shape
                    self.tensors[value] = tensor
        return [self[value] for value in graph.outputs]

    def finish(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Subgraph:
        """The subgraph. Each of its outputs is the result of an operator, and no two are one."""
        own: list[Tensor] = []
        for y in outputs:
            is_shared = y in inputs or y in own or y.contents is not None
            own.append(self.op("RESHAPE", [y, self.shape(y)], y.shape) if is_shared else y)
        return Subgraph(list(inputs), own, self.operators)

    def tensor(self, element: Any, shape: Sequence[Dim | None]) -> Tensor:
        """A new tensor, named after the layer that is being lowered."""
        return Tensor(np.dtype(element), tuple(shape), self.names.claim(self._layer))

    def op(
        self,
        code: str,
        inputs: Sequence[Tensor],
        shape: Sequence[Dim | None],
        element: Any = None,
        **options: Any,
    ) -> Tensor:
        """Add an operator with one result, by default in the dtype of its first input."""
        y = self.tensor(inputs[0].dtype if element is None else element, shape)
        self.operators.append(Operator(code, list(inputs), [y], options, self.node))
        return y

    def multi(
        self, code: str, inputs: Sequence[Tensor], results: Sequence[Tensor], **options: Any
    ) -> list[Tensor]:
        """Add an operator whose results are these new tensors."""
        self.operators.append(Operator(code, list(inputs), list(results), options, self.node))
        return list(results)

    def elementwise(self, code: str, *operands: Tensor | float, **options: Any) -> Tensor:
        data = operands[1:] if code == "SELECT_V2" else operands
        element = next((x.dtype for x in data if isinstance(x, Tensor)), FLOAT)
        inputs = [x if isinstance(x, Tensor) else constant(x, element) for x in operands]
        shape = broadcast(*(x.shape for x in inputs))
        return self.op(code, inputs, shape, bool if code in _COMPARISONS else element, **options)

    def cast(self, x: Tensor, element: Any) -> Tensor:
        if x.dtype == element:
            return x
        if x.contents is not None:
            with np.errstate(all="ignore"):
                return constant(x.array().astype(element), element, x.name)
        return self.op("CAST", [x], x.shape, element)

    def shape(self, x: Tensor) -> Tensor:
        """The shape as an int32 vector, which is a constant if at all possible."""
        if x.count is not None:
            return constant(x.shape)
        return self.op("SHAPE", [x], [x.rank], np.int32, outType=np.dtype(np.int32))

    def size(self, x: Tensor, axis: int) -> Size:
        size = x.shape[axis]
        return size if isinstance(size, int) else self.item(self.shape(x), axis % x.rank)

    def sizes(self, x: Tensor) -> list[Size]:
        return [self.size(x, axis) for axis in range(x.rank)]

    def item(self, vector: Tensor, index: int) -> Size:
        """An element of an integer vector, which must fit in int32."""
        if vector.contents is not None:
            return int(vector.array().flat[index])
        whole = self.cast(self.reshape(vector, [-1]), np.int32)
        return self.op("SLICE", [whole, constant([index]), constant([1])], [1])

    def product(self, sizes: Sequence[Size]) -> Size:
        fixed = math.prod(size for size in sizes if isinstance(size, int))
        free = [size for size in sizes if isinstance(size, Tensor)]
        if not free:
            return fixed
        total = functools.reduce(self.MUL, free)
        return total if fixed == 1 else self.MUL(total, fixed)

    def vector(self, sizes: Sequence[Size]) -> Tensor:
        """An int32 vector."""
        if all(isinstance(size, int) for size in sizes):
            return constant(sizes)
        return self.concat([x if isinstance(x, Tensor) else constant([x]) for x in sizes], 0)

    def scalar(self, size: Size) -> Tensor:
        return self.reshape(size, []) if isinstance(size, Tensor) else constant(size)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        parts = [x for x in parts if x.shape[axis] != 0] or parts[:1]
        if not parts[1:]:
            return parts[0]
        shape, lengths = list(parts[0].shape), [x.shape[axis] for x in parts]
        shape[axis] = sum(lengths) if all(isinstance(n, int) for n in lengths) else None  # type: ignore[arg-type]
        return self.op("CONCATENATION", parts, shape, axis=axis % len(shape))

    def reshape(self, x: Tensor, sizes: Sequence[Size], known: Shape | None = None) -> Tensor:
        """One size may be -1. `known` is what inference knows of the result."""
        shape = known or tuple(n if isinstance(n, int) and n >= 0 else None for n in sizes)
        if x.count and fixed_target(shape) is not None:
            shape = np.broadcast_to(0, x.count).reshape(fixed_target(shape) or []).shape
        if same_shape(shape, x.shape) or len(shape) == x.rank == 1:
            return x
        if x.contents is not None and all(isinstance(size, int) for size in shape):
            return x.reshaped(shape)
        target = fixed_target(shape)
        return self.op("RESHAPE", [x, self.vector(sizes if target is None else target)], shape)

    def expand_dims(self, x: Tensor, *axes: int) -> Tensor:
        """`axes` are those of the result, in ascending order."""
        shape = list(x.shape)
        for axis in axes:
            shape.insert(axis, 1)
        if (target := fixed_target(shape)) is not None:
            return self.reshape(x, target, tuple(shape))
        for axis in axes:  # unlike a computed RESHAPE, this keeps XNNPACK in use
            x = self.op("EXPAND_DIMS", [x, constant(axis)], [*x.shape[:axis], 1, *x.shape[axis:]])
        return x

    def squeeze(self, x: Tensor, *axes: int) -> Tensor:
        shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        if (target := fixed_target(shape)) is not None:
            return self.reshape(x, target, shape)
        return self.op("SQUEEZE", [x], shape, squeezeDims=list(axes)) if axes else x

    def transpose(self, x: Tensor, perm: Sequence[int]) -> Tensor:
        if list(perm) == sorted(perm):
            return x
        return self.op("TRANSPOSE", [x, constant(perm)], [x.shape[axis] for axis in perm])

    def full(self, sizes: Sequence[Size], fill: Tensor) -> Tensor:
        shape = [size if isinstance(size, int) else None for size in sizes]
        return self.op("FILL", [self.vector(sizes), fill], shape, fill.dtype)

    def arange(self, count: Size) -> Tensor:
        if isinstance(count, int):
            return constant(np.arange(count))
        return self.op("RANGE", [constant(0), self.scalar(count), constant(1)], [None])

    def gather(self, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        shape = [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
        return self.op("GATHER", [x, indices], shape, axis=axis)

    def require(self, holds: Tensor) -> None:
        """Fail unless a boolean is true. TFLite has no Assert, so an index goes out of range."""
        self.gather(constant([0]), self.cast(self.LOGICAL_NOT(holds), np.int32))
        self.operators[-1].is_check = True

    def reduce(self, code: str, x: Tensor, axes: Sequence[int], keeps: bool = True) -> Tensor:
        shape = [
            1 if i in axes else size for i, size in enumerate(x.shape) if keeps or i not in axes
        ]
        return self.op(code, [x, constant(axes)], shape, keepDims=keeps)


def broadcast(*shapes: Shape) -> Shape:
    """What is known of the shape of an elementwise result."""
    result: list[Dim | None] = []
    for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        wide = [size for size in sizes if size != 1] or [1]
        fixed = next((size for size in wide if isinstance(size, int)), None)
        result.append(wide[0] if all(same_size(size, wide[0]) for size in wide) else fixed)
    return tuple(result[::-1])
