"""Dense layers, embeddings, masking, scaling and TimeDistributed."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.graph import dims, dtype, rank
from irconv.core.host.patching import replaced
from irconv.core.training import Behaviour, Kind
from irconv.core.weights import shape_of
from irconv.frontends.keras import internals
from irconv.frontends.keras.graph.builder import LayerBuilder, Unhandled, axis_list
from irconv.frontends.keras.graph.registry import ALL_SETTINGS, lowering
from irconv.frontends.keras.layers.activations import activate
from irconv.frontends.keras.versions import dtype_of, stock_name

_ADAPTED = "lora_rank lora_alpha quantization_config"


def _int8_weight(layer: Any) -> Any:
    """The quantised weight of an int8 layer, or None if the layer is not quantised."""
    if not (mode := getattr(layer, "quantization_mode", None)):
        return None
    if (
        mode != "int8"
        or layer.lora_enabled
        or (weight := internals.quantised_weight(layer)) is None
    ):
        raise Unhandled
    return weight


def _operands(b: LayerBuilder, layer: Any, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The input and kernel of a dense layer. For an int8 layer, both are rounded."""
    if (quantised := _int8_weight(layer)) is None:
        return x, b.kernel(layer, x)
    kernel = b.weight(quantised.dequantize(layer.compute_dtype), x)
    if (quantiser := layer.inputs_quantizer) is None:
        return x, kernel
    axis = internals.input_quantisation_axis(layer)
    if stock_name(quantiser) != "AbsMaxQuantizer" or axis is None:
        raise Unhandled
    low, high = quantiser.value_range
    largest = b.Add(b.ReduceMax(b.Abs(x), axis_list(axis, x)), float(quantiser.epsilon))
    scale = b.Div(high, largest)
    return b.Div(b.Clip(b.Round(b.Mul(x, scale)), low, high), scale), kernel


@lowering("Dense", reads=f"units activation use_bias {_ADAPTED}", integers=True)
def dense(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    y = b.MatMul(*_operands(b, layer, b.cast(x, dtype_of(layer.compute_dtype))))
    bias = b.optional(layer.bias, y)
    return activate(b, layer.activation, y if bias is None else b.Add(y, bias))


@lowering("EinsumDense", reads=f"equation output_shape activation bias_axes {_ADAPTED}")
def einsum_dense(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    """Lowered to a MatMul between reshapes where the equation allows, else to Einsum."""
    (x, kernel), bias = _operands(b, layer, x), b.optional(layer.bias, x)
    equation = layer.equation.replace(" ", "")
    plain = re.fullmatch(r"([\w.]+?)(\w+),\2(\w+)->\1\3", equation)
    letters = "".join(plain.groups()).replace(".", "") if plain else ""
    if plain is None or len(set(letters)) < len(letters):
        y = b.Einsum(x, kernel, equation=equation)
        return activate(b, layer.activation, y if bias is None else b.Add(y, bias))
    shape, summed = shape_of(kernel), len(plain[2])
    kept, rows, new = [0] * (rank(x) - summed), math.prod(shape[:summed]), shape[summed:]
    y = x if summed == 1 else b.Reshape(x, [*kept, rows])
    y = b.MatMul(y, b.reshape(kernel, [rows, math.prod(new)]))
    if bias is not None and dims(bias) == new:
        y, bias = b.Add(y, b.reshape(bias, [math.prod(new)])), None
    y = y if len(new) == 1 else b.Reshape(y, [*kept, *new])
    return activate(b, layer.activation, y if bias is None else b.Add(y, bias))


def _nonzero_tokens(b: LayerBuilder, layer: Any, x: ir.Value, mask: Any) -> ir.Value | None:
    return b.Not(b.Equal(x, 0)) if layer.mask_zero else None


@lowering(
    "Embedding",
    reads=f"input_dim output_dim mask_zero input_length {_ADAPTED}",
    mask=_nonzero_tokens,
    integers=True,
)
def embedding(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    indices = x if dtype(x) in (np.int32, np.int64) else b.cast(x, np.int32)
    if (quantised := _int8_weight(layer)) is None:
        table = b.kernel(layer, name="embeddings")
    else:
        table = b.weight(quantised.dequantize(layer.compute_dtype))
    return b.cast(b.Gather(table, indices), dtype_of(layer.compute_dtype))


@lowering("Masking", reads="mask_value", integers=True)
def masking(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    if dtype(x) == np.bool_:
        raise Unhandled
    mask = b.any(b.Not(b.Equal(*b.comparable(x, layer.mask_value))))
    y = b.Where(b.Unsqueeze(mask, [-1]), x, 0)
    b.masks[y] = mask
    return y


@lowering("ActivityRegularization", "Identity", reads=ALL_SETTINGS, integers=True)
def identity(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    return x


@lowering("Rescaling", reads="scale offset", integers=True)
def rescaling(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    x = b.cast(x, dtype_of(layer.compute_dtype))
    scale, offset = b.tensor(layer.scale, dtype(x)), b.tensor(layer.offset, dtype(x))
    if rank(scale) and b.keras.module.backend.image_data_format() == "channels_first":
        raise Unhandled
    y = b.Mul(x, scale)
    return y if isinstance(layer.offset, int | float) and not layer.offset else b.Add(y, offset)


def _mask_of_steps(b: LayerBuilder, layer: Any, x: ir.Value, mask: Any) -> ir.Value | None:
    while b.keras.is_2 and mask is not None and rank(mask) > 2:
        mask = b.any(mask)
    return mask


@lowering("TimeDistributed", reads="layer", mask=_mask_of_steps, integers=True)
def time_distributed(b: LayerBuilder, layer: Any, x: Any, *, mask: Any = None) -> ir.Value:
    """Merges the time axis into the batch, calls the layer, and splits the axes again."""
    steps_in_a_loop = b.keras.is_2 and internals.loops_over_steps(layer)
    if not isinstance(x, ir.Value) or (mask and steps_in_a_loop and isinstance(dims(x)[0], int)):
        raise Unhandled
    if any(getattr(inner, "stateful", False) for inner in internals.all_layers(layer.layer)):
        raise Unhandled  # its state would pass from one step to the next
    if stock_name(layer.layer) in ("Dense", "Dropout") and not _counts_steps(b, layer.layer):
        y = _call_wrapped(b, layer, x)
        b.masks[y] = None  # the wrapper's own rule decides the mask
        return y

    def joined(item: ir.Value) -> ir.Value:
        return b.Reshape(item, b.vector(-1, *b.sizes(item, range(2, rank(item)))))

    def parted(item: ir.Value) -> ir.Value:
        return b.Reshape(item, b.vector(*b.sizes(x, (0, 1)), *b.sizes(item, range(1, rank(item)))))

    frames = joined(x)
    b.masks[frames] = mask and joined(mask)
    if not isinstance(inner := _call_wrapped(b, layer, frames), ir.Value):
        raise Unhandled
    y = parted(inner)
    if b.keras.is_2 and (inner_mask := b.masks.get(inner)) is not None:
        b.masks[y] = parted(inner_mask)
    return y


def _counts_steps(b: LayerBuilder, inner: Any) -> bool:
    """Whether the inner layer trains differently once time is merged into the batch."""
    is_penalised = b.keras.is_2 and inner.activity_regularizer is not None
    return b.modes is not None and (is_penalised or getattr(inner, "noise_shape", None) is not None)


def _call_wrapped(b: LayerBuilder, layer: Any, x: ir.Value) -> Any:
    """Keras 3 runs the layer's `call` once for each step, which skips its activity regulariser."""
    if b.modes is None or b.keras.is_2:
        return b.call(layer.layer, x)
    count = len(b.behaviours)
    with replaced(layer.layer, internals.activity_attribute(b.keras.is_2), None):
        y = b.call(layer.layer, x)
    if any(_spans_batch(item) for made in [*b.behaviours.values()][count:] for item in made):
        b.note("a layer that works across the batch, once for each step")
    return y


def _spans_batch(item: Behaviour) -> bool:
    if item.kind is Kind.KERAS_LAYER:
        return not item.settings["layer"].startswith("Random")
    return item.kind is Kind.BATCH_STATISTICS or 0 in item.settings.get("shared", ())
