"""Converts a TensorFlow graph with chosen ports to a valid ONNX model, through tf2onnx."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from irconv.core.errors import IrconvError, SourceError, UnsupportedError
from irconv.core.graph import walk
from irconv.core.names import Namespace
from irconv.frontends.tensorflow.body import (
    Body,
    become,
    become_constant,
    first_cause,
    node_name,
    short,
)
from irconv.frontends.tensorflow.graph import (
    branches,
    complex_numbers,
    dilations,
    folding,
    freezing,
    training_ops,
)
from irconv.frontends.tensorflow.graph.functions import is_known
from irconv.frontends.tensorflow.to_onnx import translator

Port = TypeVar("Port")

# tf2onnx reads the values of these operators' weights, or finds an RNN by them.
_NEED_CONSTANTS = ("Enter", "While", "StatelessWhile", "FakeQuant", "Cudnn", "LSTM")
# These have no meaning in ONNX, or attributes that tf2onnx cannot read.
_UNREADABLE = (
    *("HashTable", "MutableHashTable", "Iterator", "FIFOQueue", "QueueDequeue"),
    *("Case", "StatelessCase"),
)


def convert(
    body: Body,
    variables: Mapping[str, np.ndarray],
    inputs: Sequence[str],
    outputs: Sequence[str],
    in_training: bool = False,
) -> ir.Model:
    """Convert a body whose calls are inlined. `inputs` and `outputs` name its ports.

    A body that is also to run `in_training` may hold dropout, and keeps every float variable.
    """
    with reading_errors():
        _prepare(body, variables, in_training)
        withheld = [f"{name}:0" for name in body.weights]
        graph = body.imported()
    model = through_tf2onnx(
        lambda: translator.read_tensorflow(graph, [*body.inputs, *withheld], body.outputs),
        body.with_callees(body.nodes.values()),
    )
    while len(model.graph.inputs) > len(inputs):
        weight = model.graph.inputs.pop()
        weight.const_value = ir.tensor(body.weights[node_name(str(weight.name))])
        model.graph.register_initializer(weight)
    name_ports(model, inputs, outputs)
    return model


@contextlib.contextmanager
def reading_errors() -> Iterator[None]:
    """Turn TensorFlow's errors about a graph into a `SourceError`."""
    try:
        yield
    except (tf.errors.OpError, TypeError, ValueError) as error:
        raise SourceError(f"TensorFlow rejects the graph: {first_cause(error)}") from error


def refuse_unknown(body: Body, among: Collection[NodeDef] | None = None) -> None:
    """Refuse custom and tf.contrib operators, which this TensorFlow cannot load."""
    nodes = list(body.with_callees(body.nodes.values() if among is None else among))
    if unknown := [(n.op, n.name, "") for n in nodes if not is_known(n.op, body.library)]:
        _refuse(unknown, nodes)


def _prepare(body: Body, variables: Mapping[str, np.ndarray], in_training: bool) -> None:
    body.prune()
    freezing.extract_weights(body)
    branches.take_constant_branches(body)
    training_ops.ignore_moving_statistics(body)
    freezing.drop_side_effects(body, list(variables))
    freezing.freeze(body, variables, keep_scalars=in_training)
    graph = folding.fold_constants(body)
    if training_ops.drop_disabled_noise(body, graph):
        graph = folding.fold_constants(body)
    if not in_training:
        training_ops.refuse_dropout(body)
    if dilations.join_dilated_convolutions(body, graph):
        graph = folding.fold_constants(body)
    if complex_numbers.split(body, graph):
        graph = folding.fold_constants(body)
    nodes = list(body.with_callees(body.nodes.values()))
    if foreign := [node for node in nodes if node.op.startswith(_UNREADABLE)]:
        _refuse([(node.op, node.name, "") for node in foreign], nodes)
    _settle_weights(body, variables if in_training else ())
    for index, tensor in enumerate(body.outputs):  # each output is a value of its own
        dtype = graph.get_tensor_by_name(tensor).dtype.base_dtype.as_datatype_enum
        become(end := body.add(f"{node_name(tensor)}_output"), "Identity", [tensor], T=dtype)
        body.outputs[index] = f"{end.name}:0"


def _settle_weights(body: Body, kept_in_loops: Collection[str]) -> None:
    freezing.extract_weights(body)
    for node in body.nodes.values():
        for name in map(node_name, node.input) if node.op.startswith(_NEED_CONSTANTS) else ():
            if name in body.weights and not (name in kept_in_loops and node.op in freezing.LOOPS):
                become_constant(body.nodes[name], body.weights.pop(name))


def through_tf2onnx(
    read: Callable[[], list[Any]], source_nodes: Iterable[Any], is_tflite: bool = False
) -> ir.Model:
    """Convert the tf2onnx graphs that `read` returns. `source_nodes` serve for errors."""
    run = translator.Translator()
    with translator.isolated():
        try:
            proto = run.convert(read(), is_tflite)
        except (IrconvError, MemoryError):
            raise
        except Exception as error:  # tf2onnx has no error class of its own
            _refuse(run.failures or [("the graph", "", first_cause(error))], source_nodes)
    model = ir.serde.deserialize_model(proto)
    lacking = [
        (node.op_type.removeprefix("TFL_"), str(node.name), "")
        for node in walk(model.graph)
        if node.op_type in run.lacking or not onnx.defs.has(node.op_type, node.domain)
        if node.name not in {failure.node for failure in run.failures}
    ]
    if lacking or run.failures:
        _refuse([*lacking, *run.failures], ())
    model.graph.sort()
    for value in model.graph.outputs:
        value.shape = value.shape or ir.Shape([])  # the checker demands one
    try:
        onnx.checker.check_model(ir.to_proto(model))
    except onnx.checker.ValidationError as error:
        _refuse([("the graph", "", f"tf2onnx wrote invalid ONNX: {first_cause(error)}")], ())
    for value, declared in zip(model.graph.outputs, proto.graph.output, strict=True):
        if not declared.type.tensor_type.HasField("shape"):
            value.shape = None
    return model


def _refuse(problems: Sequence[tuple[str, str, str]], others: Iterable[NodeDef]) -> NoReturn:
    """Raise for the problems, and for any of the `others` that tf2onnx has no handler for."""
    handled = translator.operators()
    lacking = [(n.op, n.name, "") for n in others if n.op not in handled and folding.is_pure(n)]
    nodes = collections.defaultdict(list)
    for operator, name, cause in dict.fromkeys([*problems, *lacking]):
        nodes[operator, first_cause(cause) if cause else ""].append(name)
    lines, fields = [], {}
    for (operator, cause), names in nodes.items():
        fields[f"{operator}: {cause}" if cause else operator] = list(filter(None, names))
        place = f" at {names[0]!r}" if names[0] else ""
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        lines.append(f"  {operator}{place}{more}: {cause}".removesuffix(": "))
    raise UnsupportedError(
        "These parts of the TensorFlow graph cannot be converted:\n"
        + "\n".join(lines)
        + "\nIf they only come before or after the model, cut them off with --input or "
        "--output-tensor.",
        problems=fields,
    )


def rename_clashes(outputs: Mapping[str, Port], inputs: Collection[str]) -> dict[str, Port]:
    """Rename each output that has the same name as an input."""
    taken = Namespace([*inputs, *outputs])
    return {taken.claim(name) if name in inputs else name: port for name, port in outputs.items()}


def name_ports(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Name the ports. Also strips `:0` from other names, and unnames free sizes."""
    graph = model.graph
    ports = dict(zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True))
    taken = Namespace(ports.values())
    weights = list(graph.initializers.values())
    graph.initializers.clear()
    for value in (*weights, *(value for node in graph for value in node.outputs)):
        if value.name and value not in ports:
            value.name = taken.claim(short(value.name))
    for value in weights:
        graph.register_initializer(value)
    seen: set[str] = set()
    for value, name in ports.items():
        value.name = taken.claim(name) if name in seen else name
        seen.add(name)
        if value.shape is not None:
            value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in value.shape])
