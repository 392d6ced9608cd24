"""Adds an ONNX graph's nodes to the default `tf.Graph`."""

from __future__ import annotations

import importlib
import math
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.graph import array, dims, dtype, ints, is_constant, is_used
from irconv.core.names import layer_name, weight_name
from irconv.core.ops.support import Table
from irconv.core.weights import SMALL, shape_of

Tensor = Any

TABLE = Table()
lowering = TABLE.on


class _TensorFlow:
    """Imports TensorFlow on first use, so that the table can be read without it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("tensorflow"), name)


tf: Any = _TensorFlow()


def known_shape(value: ir.Value) -> list[int | None]:
    """The value's shape, with None for free sizes."""
    return [size if isinstance(size, int) else None for size in dims(value)]


class Graph:
    """A lowering gets this as `g`, and returns the node's tensors. `g[x]` is the tensor of `x`."""

    def __init__(
        self,
        tensors: Mapping[ir.Value, Tensor],
        outer: Graph | None = None,
        defers_weights: bool = False,
    ) -> None:
        """With `defers_weights`, large weights are placeholders that `graph_file` fills in."""
        self.tensors: ChainMap[ir.Value, Tensor] = ChainMap(
            dict(tensors), *outer.tensors.maps if outer else ()
        )
        self.constants: dict[str, ir.Value] = outer.constants if outer else {}
        self._defers_weights = defers_weights

    def __getitem__(self, value: ir.Value) -> Tensor:
        if value not in self.tensors and is_constant(value):
            self.tensors[value] = self._constant(value)
            self.constants[self.tensors[value].op.name] = value
        return self.tensors[value]

    def _constant(self, value: ir.Value) -> Tensor:
        # TensorFlow stores booleans as a list, and numbers as raw data.
        is_large = math.prod(shape_of(value)) > SMALL
        if self._defers_weights and is_large and not dtypes.is_bool(dtype(value)):
            return tf.compat.v1.placeholder(dtype(value), shape_of(value), weight_name(value))
        return tf.constant(array(value), dtype(value), name=weight_name(value))

    def add(self, graph: ir.Graph) -> list[Tensor]:
        """Lower the graph's nodes, and return its output tensors."""
        for node in graph:
            with tf.compat.v1.name_scope(layer_name(node, node.op_type.lower())):
                results = TABLE.call(self, node)
            results = results if isinstance(results, list | tuple) else [results]
            for value, tensor in zip(node.outputs, results, strict=False):
                if is_used(value):
                    self.tensors[value] = tensor
                    tensor.set_shape(known_shape(value))
        return [self[value] for value in graph.outputs]

    def sizes(self, value: ir.Value) -> Tensor:
        """An integer input: a list if it is constant, else a tensor."""
        known = ints(value)
        return self[value] if known is None else known

    def shape(self, value: ir.Value) -> Tensor:
        """The value's shape at run time, as an int64 tensor."""
        return tf.shape(self[value], tf.int64)
