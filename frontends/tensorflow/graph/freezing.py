"""Turns variables into weights, including resource variables inside loops and branches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from irconv.core import dtypes, work_limits
from irconv.core.errors import UnsupportedError
from irconv.frontends.tensorflow.body import (
    SHAPE_LIKE,
    Body,
    NodeDef,
    become,
    become_constant,
    become_placeholder,
    called,
    controls,
    node_name,
    operands,
)
from irconv.frontends.tensorflow.graph import functions

VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
_PASSING = ("Identity", "Switch", "RefSwitch", "Enter", "RefEnter", "RefIdentity")

Handles = dict[str, tf.TensorSpec]  # the tensors that stand for variables


def freeze(body: Body, variables: Mapping[str, np.ndarray], keep_scalars: bool = False) -> None:
    """Replace each variable node by its value. Assignments must have been removed first."""
    handles = {}
    for name, contents in variables.items():
        if name in body.nodes:
            if (contents.ndim or keep_scalars) and dtypes.is_float(contents.dtype):
                _extract(body, body.nodes[name], contents)
            else:
                become_constant(body.nodes[name], contents)
            dtype = body.nodes[name].attr["dtype"].type
            handles[f"{name}:0"] = tf.TensorSpec(contents.shape, dtype)
    _read_directly(body, handles)


def check_constants(nodes: Iterable[NodeDef]) -> None:
    """Refuse constants that expand far beyond their stored size by repeating a value."""
    tensors = [node.attr["value"].tensor for node in nodes if node.op == "Const"]
    size = sum(
        (tf.TensorShape(x.tensor_shape).num_elements() or 0) * (tf.as_dtype(x.dtype).size or 8)
        for x in tensors
        if x.dtype
    )
    if size > work_limits.SPARE_UNPACKED:  # measuring the others copies them
        work_limits.check_unpacked("The constants", size, sum(x.ByteSize() for x in tensors))


def extract_weights(body: Body) -> None:
    """Move large float constants out of the graph and into `body.weights`."""
    check_constants(body.with_callees(body.nodes.values()))
    for node in body.find("Const"):
        tensor = node.attr["value"].tensor
        size = tf.TensorShape(tensor.tensor_shape).num_elements()
        if tf.as_dtype(tensor.dtype).is_floating and size > SHAPE_LIKE:
            _extract(body, node, tf.make_ndarray(tensor))


def _extract(body: Body, node: NodeDef, contents: np.ndarray) -> None:
    become_placeholder(node, tf.as_dtype(contents.dtype).as_datatype_enum, contents.shape)
    body.weights[node.name] = contents


def _read_directly(body: Body, handles: Handles) -> None:
    for node in list(body.nodes.values()):
        held = {i: handles[tensor] for i, tensor in enumerate(node.input) if tensor in handles}
        if not held:
            if node.op in (*LOOPS, *BRANCHES):
                _specialise(body, node, {})
            continue
        dtype = next(iter(held.values())).dtype.as_datatype_enum
        if node.op in _PASSING and 0 in held:
            node.op, node.attr["T"].type = node.op.removeprefix("Ref"), dtype
            handles |= {f"{node.name}:{index}": held[0] for index in (0, 1)}
        elif node.op in ("IdentityN", *LOOPS):
            for index, spec in held.items():
                node.attr["T"].list.type[index] = spec.dtype.as_datatype_enum
                handles[f"{node.name}:{index}"] = spec
        elif node.op == "ReadVariableOp":
            become(node, "Identity", list(node.input), T=dtype)
        elif node.op == "VariableShape":
            become(node, "Shape", list(node.input), T=dtype, out_type=node.attr["out_type"].type)
        elif node.op in ("ResourceGather", "ResourceGatherNd"):
            _gather_directly(body, node, dtype)
        if node.op in (*LOOPS, *BRANCHES):
            _specialise(body, node, held)
        if node.op in (*_PASSING, "IdentityN", *LOOPS):
            node.ClearField("experimental_type")
            for stale in ("_output_shapes", "_handle_dtypes", "_handle_shapes"):
                node.attr.pop(stale, None)


def _gather_directly(body: Body, node: NodeDef, dtype: int) -> None:
    types = {"Tparams": dtype, "Tindices": node.attr["Tindices"].type}
    if node.op == "ResourceGatherNd":
        become(node, "GatherNd", list(node.input), **types)
        return
    batch_dims = node.attr["batch_dims"].i
    axis = body.add_constant(f"{node.name}/axis", np.array(batch_dims, np.int32))
    inputs = [*operands(node), axis, *controls(node)]
    become(node, "GatherV2", inputs, Taxis=tf.int32.as_datatype_enum, **types)
    node.attr["batch_dims"].i = batch_dims


def _specialise(body: Body, node: NodeDef, held: Mapping[int, tf.TensorSpec]) -> None:
    """Give a loop or branch new functions that take weights instead of resource handles."""
    is_loop = node.op in LOOPS
    first = 0 if is_loop else 1  # a branch's first input is its condition
    arguments = {index - first: spec for index, spec in held.items() if index >= first}
    for index, spec in arguments.items():
        if not is_loop:
            node.attr["Tin"].list.type[index] = spec.dtype.as_datatype_enum
        elif node.attr["output_shapes"].list.shape:
            node.attr["output_shapes"].list.shape[index].CopyFrom(spec.shape.as_proto())
    for reference in called(node):
        inner = functions.to_body(reference.name, body.library)
        functions.inline_calls(inner)
        inner.prune()
        for index, spec in arguments.items():
            placeholder = inner.nodes[node_name(inner.inputs[index])]
            become_placeholder(placeholder, spec.dtype.as_datatype_enum, spec.shape)
        handles = {inner.inputs[index]: spec for index, spec in arguments.items()}
        drop_side_effects(inner, [node_name(tensor) for tensor in handles])
        _read_directly(inner, handles)
        types = functions.result_dtypes(reference.name, body.library)
        for index, tensor in enumerate(inner.outputs):
            if tensor in handles:
                types[index] = handles[tensor].dtype.as_datatype_enum
        reference.name = functions.to_function(inner, reference.name, types)


def is_assignment(node: NodeDef) -> bool:
    words = ("Assign", "Scatter", "Apply", "CountUp", "StridedSliceAssign")
    return node.op.removeprefix("Resource").startswith(words)


def assignments(body: Body) -> Iterator[tuple[NodeDef, str]]:
    """Each node that may change a variable, with the name of that variable's node."""
    for node in filter(is_assignment, body.nodes.values()):
        target = body.producer(node.input[0])
        while target.op in _PASSING:
            target = body.producer(target.input[0])
        yield node, target.name


def drop_side_effects(body: Body, variables: list[str]) -> None:
    """Drop control inputs, asserts and updates. Refuses updates that affect outputs."""
    read = body.upstream(body.outputs)
    for node, target in assignments(body):
        if target in variables and target in read:
            raise UnsupportedError(
                f"The node {node.name!r} changes the variable {target!r}, which the "
                "outputs depend on, at every run.\nA converted model keeps no state: export "
                "it for inference, with any state as an input and an output."
            )
    for node in body.nodes.values():
        node.input[:] = operands(node)
    body.effects = []
    body.prune()
