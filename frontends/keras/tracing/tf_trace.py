"""Traces a layer or function in TensorFlow. This is the fallback when nothing else covers it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.errors import IrconvError, SetupError
from irconv.core.graph import array, dims, dtype
from irconv.frontends.keras import internals
from irconv.frontends.keras.graph import naming
from irconv.frontends.keras.graph.builder import LayerBuilder, NotTraced, keras_shape
from irconv.frontends.keras.tracing.splicing import Splice, lift_opset
from irconv.frontends.keras.versions import derives_from, dtype_of, load_module, stock_name

_log = logging.getLogger(__name__)


def values_and_masks(b: LayerBuilder, nested: Any) -> list[ir.Value]:
    """The distinct values in `nested`, followed by their masks."""
    values = b.values_in(nested)
    return list(dict.fromkeys([*values, *filter(None, map(b.masks.get, values))]))


def filled(b: LayerBuilder, nested: Any, values: list[ir.Value], tensors: Any) -> Any:
    """A copy of `nested` with each value replaced by its tensor, and the masks attached."""
    known = dict(zip(values, tensors, strict=True))
    for value, tensor in known.items():
        if (mask := b.masks.get(value)) in known:
            internals.set_mask(tensor, known[mask])
    return b.keras.tree.map_structure(lambda x: known[x] if isinstance(x, ir.Value) else x, nested)


@dataclass
class CallResults:
    """The results of a traced call, with their structure and masks."""

    nested: Any = None
    is_masked: list[bool] = field(default_factory=list)  # for each result
    tensors: list[Any] = field(default_factory=list)  # the results, and then their masks


class TracedCall:
    """A call of a layer or function, prepared for tracing."""

    def __init__(
        self, b: LayerBuilder, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.b, self.function, self.arguments = b, function, (args, kwargs)
        self.title = f"{getattr(function, '__name__', type(function).__name__)} {b.origin.name!r}"
        if b.keras.back_end() != "tensorflow":
            raise SetupError(
                f"{self.title} has to be traced in TensorFlow. Set KERAS_BACKEND=tensorflow."
            )
        self.is_layer = derives_from(function, "Layer") and not derives_from(function, "TFOpLambda")
        self.values = values_and_masks(b, self.arguments)
        spec = load_module("tensorflow").TensorSpec
        self.specs = [spec(keras_shape(x), dtype(x)) for x in self.values]

    def on_tensors(self, seen: CallResults, training: bool | None = False) -> Callable[..., Any]:
        """The call as a function of flat tensors. It stores its results in `seen`."""
        b, tf, arguments, values = self.b, load_module("tensorflow"), self.arguments, self.values
        # Keras passes it on to inner layers even if this one's `call` does not name it.
        mode = {"training": training} if self.is_layer else {}
        if self.is_layer and arguments[0][1:]:
            arguments = by_keyword(self.function, *arguments)
        called = _as_called_eagerly(b, self.function)
        fill = tf.autograph.experimental.do_not_convert(filled)

        def on_tensors(*tensors: Any) -> list[Any]:
            own_args, own_kwargs = fill(b, arguments, values, tensors)
            seen.nested = called(*own_args, **(own_kwargs | mode))
            flat = b.keras.tree.flatten(seen.nested)
            masks = [internals.mask_of(y) for y in flat]
            seen.is_masked = [mask is not None for mask in masks]
            seen.tensors = [tf.convert_to_tensor(y) for y in (*flat, *masks) if y is not None]
            return seen.tensors

        return on_tensors

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Turn any failure of the layer's code into `NotTraced`."""
        try:
            yield
        except (SetupError, MemoryError):
            raise
        except IrconvError as error:
            raise NotTraced(f"In the layer {self.title}: {error}") from error
        except Exception as error:  # the layer's own code may raise anything
            raise NotTraced(f"The layer {self.title} cannot be traced: {_cause(error)}") from error

    def nested(self, outputs: list[ir.Value], seen: CallResults) -> Any:
        """Give the values for `seen.tensors` the structure and masks of the call's results."""
        for value, tensor in zip(outputs, seen.tensors, strict=True):
            complete_type(value, tensor, self.title)
        count = len(seen.is_masked)
        masks, pairs = iter(outputs[count:]), zip(outputs, seen.is_masked, strict=False)
        self.b.masks.update({y: next(masks) for y, has in pairs if has})
        return self.b.keras.tree.pack_sequence_as(seen.nested, outputs[:count])


def trace(b: LayerBuilder, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Lower a call by tracing it in inference mode."""
    subject, seen = TracedCall(b, function, args, kwargs), CallResults()
    from irconv.frontends.tensorflow.tracing import tracer

    _log.info("Tracing %s", subject.title)
    with subject.errors():
        traced = tracer.trace(subject.on_tensors(seen), subject.specs)
    unclaimed = _variables(b, function, [args, kwargs])
    splice = Splice(b, lift_opset(traced), lambda value: _variable_of(b, value, unclaimed))
    splice.feed(subject.values)
    return subject.nested(splice.outputs_at(range(len(seen.tensors))), seen)


def by_keyword(
    layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Move a positional `training` argument, which Keras 2 allows, to the keywords."""
    names = list(inspect.signature(layer.call).parameters) if args[1:] else []
    if "training" not in names[: len(args)]:
        return args, kwargs
    first = names.index("training")
    return args[:first], dict(zip(names[first:], args[first:], strict=False)) | kwargs


def _cause(error: Exception) -> str:
    """The error's message without the traceback that AutoGraph puts before it."""
    text = re.sub(r'(?m)^in user code:$|^ +File ".*\n.*$|\x1b\[\d+m', "", str(error))
    return " ".join(text.split())[:400]


def _as_called_eagerly(b: LayerBuilder, function: Any) -> Any:
    """In a trace, Keras's preprocessing layers would assume a data pipeline and cast to float."""
    if derives_from(function, "DataLayer") and stock_name(function):
        return functools.partial(b.keras.module.layers.Layer.__call__, function)
    return function


def _variables(b: LayerBuilder, function: Any, arguments: Any) -> list[Any]:
    """The distinct variables that a call may read."""
    found = list(filter(b.is_weight, b.keras.tree.flatten(arguments)))
    if derives_from(function, "Layer"):
        found += [*filter(b.is_weight, function.weights), *naming.named_weights(function).values()]
    return list({id(variable): variable for variable in found}.values())


def _variable_of(b: LayerBuilder, value: ir.Value, unclaimed: list[Any]) -> Any:
    """The variable behind an initializer. Names can repeat, so contents are compared too."""
    for index, variable in enumerate(unclaimed):
        name = (variable if b.keras.is_2 else variable.value).name.removesuffix(":0")
        if (
            str(value.name).startswith(name)
            and b.is_weight(variable)
            and np.array_equal(b.keras.to_numpy(variable), array(value))
        ):
            return unclaimed.pop(index)
    return None


def complete_type(value: ir.Value, tensor: Any, what: str) -> None:
    """Copy the dtype, rank and known sizes of a TensorFlow tensor to a value."""
    value.type = ir.TensorType(ir.DataType.from_numpy(dtype_of(tensor.dtype)))
    if tensor.shape.rank is not None:
        own = [None] * tensor.shape.rank if value.shape is None else dims(value)
        pairs = zip(tensor.shape.as_list(), own, strict=True)
        value.shape = ir.Shape(ours if size is None else size for size, ours in pairs)
    if value.shape is None:
        raise NotTraced(f"The layer {what} gives a tensor of unknown rank. Use tf.ensure_shape.")
