"""Makes signatures of a SavedModel's `tf.function`s, for a model that was saved without any.

TensorFlow Hub's models are like that. They have `__call__`, traced with and without `training`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.python.saved_model import nested_structure_coder

from irconv.core.errors import SourceError, UnsupportedError
from irconv.core.names import identifier
from irconv.frontends.tensorflow.body import Body, become, become_placeholder, unique_name
from irconv.frontends.tensorflow.formats import checkpoints, weights

CALL = "__call__"
_MODE = "training"


@dataclass(frozen=True)
class Trace:
    """One trace of a function."""

    function: str  # in the graph's library
    arguments: dict[str, Any]  # by parameter, with a TensorSpec for each tensor
    results: Any
    captured: Sequence[int]  # the objects whose tensors follow the arguments

    @property
    def form(self) -> str:
        """The shapes and Python values of the arguments, which tell traces apart."""

        def spelled(item: Any) -> str:
            if not isinstance(item, tf.TensorSpec):
                return str(item)
            sizes = ["N" if size is None else str(size) for size in item.shape or ()]
            shape = "x".join(sizes) or ("any" if item.shape.rank is None else "scalar")
            return shape if item.dtype == tf.float32 else f"{shape}:{item.dtype.name}"

        given = [item for name, item in self.arguments.items() if name != _MODE]
        return ",".join(spelled(item) for item in tf.nest.flatten(given) if item is not None)


def find(meta: MetaGraphDef) -> dict[str, Trace]:
    """The inference traces of the root object's functions. Several get names such as `f:Nx4`."""
    objects, found = meta.object_graph_def, {}
    for child in objects.nodes[0].children if objects.nodes else ():
        is_public = child.local_name == CALL or not child.local_name.startswith("_")
        if is_public and (saved := objects.nodes[child.node_id]).HasField("function"):
            traces = {trace.form: trace for trace in _for_inference(objects, saved.function)}
            for form, trace in traces.items():
                found[child.local_name if len(traces) == 1 else f"{child.local_name}:{form}"] = (
                    trace
                )
    return found


def _decoded(proto: Any) -> Any:
    try:
        return nested_structure_coder.decode_proto(proto)
    except (ValueError, nested_structure_coder.NotEncodableError) as error:
        raise SourceError(f"The arguments of a saved function cannot be read: {error}") from error


def _for_inference(objects: Any, function: Any) -> list[Trace]:
    """The traces that are not for training. Those with the default Python values are preferred."""
    spec, traces = _decoded(function.function_spec.fullargspec), []
    names = list(spec.args)[1 if function.function_spec.is_method else 0 :]
    defaults = dict(zip(names[::-1], (spec.defaults or ())[::-1], strict=False))
    defaults |= spec.kwonlydefaults or {}
    for name in function.concrete_functions:
        saved = objects.concrete_functions[name]
        args, kwargs = _decoded(saved.canonicalized_input_signature)
        numbered = itertools.chain(names, (f"args_{index}" for index in itertools.count()))
        arguments = dict(zip(numbered, args, strict=False)) | dict(sorted(kwargs.items()))
        if isinstance(mode := arguments.get(_MODE), tf.TensorSpec) or not mode:
            traces.append(
                Trace(name, arguments, _decoded(saved.output_signature), saved.bound_inputs)
            )

    def is_default(trace: Trace) -> bool:
        plain = {k: x for k, x in trace.arguments.items() if isinstance(x, int | float | str)}
        return all(k == _MODE or x == defaults.get(k, x) for k, x in plain.items())

    return list(filter(is_default, traces)) or traces


def add_call(
    meta: MetaGraphDef, trace: Trace, saved: checkpoints.Checkpoint
) -> tuple[dict[str, str], dict[str, str]]:
    """Add a call of the trace to the graph. Returns its input and output tensors, by name."""
    body = Body.of(meta.graph_def)
    if trace.function not in body.library:
        raise SourceError(f"The saved function {trace.function!r} is missing. Save it again.")
    before, operands = set(body.nodes), []
    inputs: dict[str, str] = {}
    for parameter, item in trace.arguments.items():
        for name, spec in _tensors(parameter, item):
            if parameter == _MODE:
                operands.append(body.add_constant(name, np.zeros((), spec.dtype.as_numpy_dtype)))
                continue
            become_placeholder(
                node := body.add(identifier(name)), spec.dtype.as_datatype_enum, spec.shape
            )
            inputs[unique_name(name, inputs)] = f"{node.name}:0"
            operands.append(f"{node.name}:0")
    operands += _captured(meta, saved, trace.captured)
    signature = body.library[trace.function].signature
    become(call := body.add("call"), "StatefulPartitionedCall", operands)
    call.attr["f"].func.name = trace.function
    call.attr["Tin"].list.type[:] = [argument.type for argument in signature.input_arg]
    call.attr["Tout"].list.type[:] = [argument.type for argument in signature.output_arg]
    meta.graph_def.node.extend(node for name, node in body.nodes.items() if name not in before)
    outputs: dict[str, str] = {}
    stem = "" if isinstance(trace.results, Mapping) else "output"
    for index, (name, _) in enumerate(_tensors(stem, trace.results)):
        outputs[unique_name(name, outputs)] = f"{call.name}:{index}"
    return inputs, outputs


def _tensors(name: str, item: Any) -> Iterator[tuple[str, tf.TensorSpec]]:
    """The tensors in a structure, in TensorFlow's order, each named after its key or its place."""
    if isinstance(item, tf.TensorSpec):
        yield name, item
    elif isinstance(item, tf.TypeSpec):
        raise UnsupportedError(
            f"The saved function's {name!r} is sparse, ragged or another composite tensor. "
            "Save the model with a signature of dense tensors."
        )
    elif isinstance(item, Mapping):
        for key in sorted(item):
            yield from _tensors(str(key), item[key])
    elif isinstance(item, list | tuple):
        for index, part in enumerate(item):
            yield from _tensors(f"{name}_{index}", part)


def _captured(
    meta: MetaGraphDef, saved: checkpoints.Checkpoint, wanted: Sequence[int]
) -> list[str]:
    """The graph's tensor for each of these objects: a variable, a constant or a table."""
    objects, body = meta.object_graph_def.nodes, Body.of(meta.graph_def)
    nodes = {}
    if any(objects[index].HasField("variable") for index in wanted):
        nodes = {index: name for name, index in weights.objects_of(body, saved).items()}
    for index in wanted:
        if objects[index].HasField("constant"):
            nodes[index] = objects[index].constant.operation
        elif objects[index].HasField("resource"):
            nodes[index] = _table(objects, index, body)
        if nodes.get(index) not in body.nodes:
            raise UnsupportedError(
                f"The saved function reads a {objects[index].WhichOneof('kind')} that irconv "
                "cannot find in the graph. Save the model with a signature."
            )
    return [f"{nodes[index]}:0" for index in wanted]


def _table(objects: Any, index: int, body: Body) -> str:
    """The table node with the shared name that the object's own function gives it."""
    makers = [x.node_id for x in objects[index].children if x.local_name == "_create_resource"]
    traces = [name for maker in makers for name in objects[maker].function.concrete_functions]
    made = [node for name in traces for node in body.library[name].node_def]
    shared = {node.attr["shared_name"].s for node in made if node.op == "HashTableV2"}
    return next((x.name for x in body.find("HashTableV2") if x.attr["shared_name"].s in shared), "")
