"""Traces a Python function of TensorFlow tensors, and converts it to a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from irconv.frontends.tensorflow.body import Body, NodeDef, become_constant, short
from irconv.frontends.tensorflow.graph import functions
from irconv.frontends.tensorflow.to_onnx import conversion


def trace(function: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> ir.Model:
    """Convert a function that takes one tensor for each spec and returns any nest of tensors.

    Inputs are named as the specs are, or `input_0`, ..., and outputs `output_0`, ...
    Variables become initializers of the same names. What the function raises is passed on.
    """
    body, variables = record(function, specs, lambda variable: short(variable.name))
    inputs = [spec.name or f"input_{index}" for index, spec in enumerate(specs)]
    outputs = [f"output_{index}" for index in range(len(body.outputs))]
    contents = {name: np.asarray(variable.numpy()) for name, variable in variables.items()}
    return conversion.convert(body, contents, inputs, outputs)


def record(
    function: Callable[..., Any], specs: Sequence[tf.TensorSpec], name: Callable[[Any], str]
) -> tuple[Body, dict[str, Any]]:
    """Trace a function to a body and its variables by node. `name` names a variable's node."""

    def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
        return [tf.convert_to_tensor(result) for result in tf.nest.flatten(function(*tensors))]

    nameless = [tf.TensorSpec(spec.shape, spec.dtype) for spec in specs]
    traced = tf.function(flat).get_concrete_function(*nameless).graph
    body = Body.of(traced.as_graph_def(add_shapes=True))
    body.inputs = [tensor.name for tensor in traced.inputs[: len(specs)]]
    body.outputs = [tensor.name for tensor in traced.outputs]
    body.effects = [f"^{operation.name}" for operation in traced.control_outputs]

    by_handle = {id(variable.handle): variable for variable in traced.variables}
    variables = {}
    for outer, inner in traced.captures:
        node = body.nodes[inner.op.name]
        if (variable := by_handle.get(id(outer))) is not None:
            variables[_rename(body, node, name(variable))] = variable
        elif outer.dtype != tf.resource:
            become_constant(node, np.asarray(outer.numpy()))
        else:
            node.op = "HashTable"  # or another resource that is no variable, refused alike
    functions.inline_calls(body)
    return body, variables


def _rename(body: Body, node: NodeDef, wanted: str) -> str:
    named = body.add(wanted)
    named.op = node.op
    named.attr.MergeFrom(node.attr)
    body.redirect({f"{node.name}:0": f"{named.name}:0"})
    return named.name
