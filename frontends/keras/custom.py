"""Traces in TensorFlow, one at a time, the layers and functions that nothing else covers."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import version_converter

from irconv.core.builder import value_names
from irconv.core.errors import IrconvError, SetupError, UnsupportedError
from irconv.core.graph import OPSET, array, dims, dtype, walk
from irconv.core.shapes import ShapeError, infer_node
from irconv.frontends.keras import naming
from irconv.frontends.keras.builder import LayerBuilder
from irconv.frontends.keras.versions import derives_from, dtype_of, load_module, stock_name

Shape = list[int | None]

_log = logging.getLogger(__name__)


class NotTraced(UnsupportedError):
    """A part of a layer cannot be traced alone. The whole layer still may be."""


def _shape(x: ir.Value) -> Shape:
    return [size if isinstance(size, int) else None for size in dims(x)]


def values_and_masks(b: LayerBuilder, nested: Any) -> list[ir.Value]:
    """The values in `nested`, each once, and then their masks."""
    values = [item for item in b.keras.tree.flatten(nested) if isinstance(item, ir.Value)]
    return list(dict.fromkeys([*values, *filter(None, map(b.masks.get, values))]))


def filled(b: LayerBuilder, nested: Any, values: list[ir.Value], tensors: Any) -> Any:
    """`nested` with Keras's tensors for the values, each carrying its mask."""
    known = dict(zip(values, tensors, strict=True))
    for value, tensor in known.items():
        if (mask := b.masks.get(value)) in known:
            tensor._keras_mask = known[mask]
    return b.keras.tree.map_structure(lambda x: known[x] if isinstance(x, ir.Value) else x, nested)


def trace(b: LayerBuilder, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What a layer or a function gives, with its masks."""
    tf, tree = load_module("tensorflow"), b.keras.tree
    what = f"{getattr(function, '__name__', type(function).__name__)} {b.origin.name!r}"
    if b.keras.back_end() != "tensorflow":
        raise SetupError(f"{what} has to be traced in TensorFlow. Set KERAS_BACKEND=tensorflow.")
    from irconv.frontends.tensorflow import tracing

    _log.info("Tracing %s", what)
    values, seen = values_and_masks(b, [args, kwargs]), {}
    # Keras passes it on to inner layers even if this one's `call` does not name it.
    is_layer = derives_from(function, "Layer") and not derives_from(function, "TFOpLambda")
    training = {"training": False} if is_layer else {}
    called = _as_called_eagerly(b, function)
    fill = tf.autograph.experimental.do_not_convert(filled)

    def on_tensors(*tensors: Any) -> list[Any]:
        own_args, own_kwargs = fill(b, [args, kwargs], values, tensors)
        results = called(*own_args, **(own_kwargs | training))
        flat = tree.flatten(results)
        masks = [getattr(y, "_keras_mask", None) for y in flat]
        seen["results"], seen["masked"] = results, [mask is not None for mask in masks]
        seen["all"] = [tf.convert_to_tensor(y) for y in (*flat, *masks) if y is not None]
        return seen["all"]

    try:
        traced = tracing.trace(on_tensors, [tf.TensorSpec(_shape(x), dtype(x)) for x in values])
    except (SetupError, MemoryError):
        raise
    except IrconvError as error:
        raise NotTraced(f"In the layer {what}: {error}") from error
    except Exception as error:  # the layer's own code may raise anything
        raise NotTraced(f"The layer {what} cannot be traced: {_cause(error)}") from error
    outputs = _splice(b, _lifted(traced), values, _variables(b, function, [args, kwargs]))
    for value, tensor in zip(outputs, seen["all"], strict=True):
        _complete_type(value, tensor, what)
    masks = iter(outputs[len(seen["masked"]) :])
    b.masks.update({y: next(masks) for y, has in zip(outputs, seen["masked"], strict=False) if has})
    return tree.pack_sequence_as(seen["results"], outputs[: len(seen["masked"])])


def _cause(error: Exception) -> str:
    """The message, less the traceback that AutoGraph puts before it."""
    text = re.sub(r'(?m)^in user code:$|^ +File ".*\n.*$|\x1b\[\d+m', "", str(error))
    return " ".join(text.split())[:400]


def _as_called_eagerly(b: LayerBuilder, function: Any) -> Any:
    """In a trace, Keras's preprocessing layers would assume a data pipeline and cast to float."""
    if derives_from(function, "DataLayer") and stock_name(function):
        return functools.partial(b.keras.module.layers.Layer.__call__, function)
    return function


def _variables(b: LayerBuilder, function: Any, arguments: Any) -> list[Any]:
    """Those that a call may read, each once."""
    found = list(filter(b.is_weight, b.keras.tree.flatten(arguments)))
    if derives_from(function, "Layer"):
        found += [*function.weights, *naming.named_weights(function).values()]
    return list({id(variable): variable for variable in found}.values())


def _lifted(traced: ir.Model) -> ir.Model:
    """tf2onnx writes an older opset than that of the nodes around."""
    if traced.opset_imports[""] == OPSET:
        return traced
    proto = version_converter.convert_version(ir.to_proto(traced), OPSET)
    return ir.serde.deserialize_model(proto)


def _splice(
    b: LayerBuilder, traced: ir.Model, inputs: list[ir.Value], variables: list[Any]
) -> list[ir.Value]:
    """Move the traced nodes into the model."""
    graph, names, unclaimed = traced.graph, value_names(b.model), list(variables)
    known = dict(zip(graph.inputs, inputs, strict=True))
    for value in graph.initializers.values():
        if (variable := _variable_of(b, value, unclaimed)) is not None:
            known[value] = b.weight(variable)
        else:
            known[value] = b.constant(array(value))
            known[value].name = f"{b.origin.name}/constant"
    outputs = [known.get(value, value) for value in graph.outputs]
    graph.outputs.clear()
    for node in walk(graph):
        for index, operand in enumerate(node.inputs):
            if operand in known:
                node.replace_input_with(index, b.adopt(known[operand]))
        node.doc_string = None
        node.version, node.name = None, names.claim(f"{b.origin.name}/{node.op_type}")
        for index, value in enumerate(node.outputs):
            value.name = value.name and (names.claim(node.name) if index else node.name)
            value.shape = None  # its symbols mean nothing here
    for body in graph.subgraphs():
        for value in (*body.inputs, *body.initializers.values()):
            value.name = names.claim(f"{b.origin.name}/state")
    for node in list(graph):
        graph.remove(node)
        b.graph.append(node)
        with contextlib.suppress(ShapeError):
            infer_node(b.model, node)
    b.model.opset_imports.update(traced.opset_imports | b.model.opset_imports)
    return [b.alias(value) if value.producer() is None else value for value in outputs]


def _variable_of(b: LayerBuilder, value: ir.Value, unclaimed: list[Any]) -> Any:
    """Names can repeat in a trace, so the contents must agree too."""
    for index, variable in enumerate(unclaimed):
        name = (variable if b.keras.is_2 else variable.value).name.removesuffix(":0")
        if (
            str(value.name).startswith(name)
            and b.is_weight(variable)
            and np.array_equal(b.keras.to_numpy(variable), array(value))
        ):
            return unclaimed.pop(index)
    return None


def _complete_type(value: ir.Value, tensor: Any, what: str) -> None:
    """Later layers need the rank, and the sizes that TensorFlow knows."""
    value.type = ir.TensorType(ir.DataType.from_numpy(dtype_of(tensor.dtype)))
    if tensor.shape.rank is not None:
        own = [None] * tensor.shape.rank if value.shape is None else dims(value)
        pairs = zip(tensor.shape.as_list(), own, strict=True)
        value.shape = ir.Shape(ours if size is None else size for size, ours in pairs)
    if value.shape is None:
        raise NotTraced(f"The layer {what} gives a tensor of unknown rank. Use tf.ensure_shape.")
