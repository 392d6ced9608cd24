"""The layers that turn numbers into categories: lookups, buckets and their encodings."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.errors import SourceError, UnsupportedError
from irconv.core.graph import dims, dtype, is_float, rank
from irconv.frontends.keras.graph.builder import LayerBuilder, Unhandled
from irconv.frontends.keras.graph.registry import lowering
from irconv.frontends.keras.versions import dtype_of
from irconv.frontends.searching import count_at_most

_MOST_SPELLED = 256  # categories; more are counted without a one-hot tensor for each element


def _encoded(
    b: LayerBuilder,
    ids: ir.Value,
    mode: str,
    depth: int,
    element: np.dtype,
    weights: ir.Value | None = None,
) -> ir.Value:
    """Apply an `output_mode` to int64 ids. An id outside the depth counts for nothing."""
    if mode == "int":
        return b.cast(ids, element)
    if not rank(ids):
        raise Unhandled
    exact = element if element == np.float64 else np.dtype(np.float32)
    if mode == "one_hot":
        if rank(ids) > 1 and not isinstance(dims(ids)[-1], int):
            raise UnsupportedError(
                f"The layer {b.origin.name!r} drops its input's last axis if that is 1, and the "
                "axis is free.\nGive it a number in --input."
            )
        is_column = dims(ids)[-1] == 1 and rank(ids) > 1
        return b.cast(
            _one_hot(b, b.Squeeze(ids, [-1]) if is_column else ids, depth, exact), element
        )
    axis = min(1, rank(ids) - 1)
    if depth > _MOST_SPELLED and rank(ids) <= 2:
        is_inside = b.And(b.GreaterOrEqual(ids, 0), b.Less(ids, depth))
        amounts = b.cast(is_inside, exact)
        amounts = amounts if weights is None else b.Mul(amounts, b.cast(weights, exact))
        zeros = b.Expand(b.constant(0, exact), b.vector(*b.sizes(ids, range(axis)), depth))
        places = b.Where(is_inside, ids, 0)
        counts = b.ScatterElements(zeros, places, amounts, axis=axis, reduction="add")
    else:
        hot = _one_hot(b, ids, depth, exact)
        hot = hot if weights is None else b.Mul(hot, b.Unsqueeze(b.cast(weights, exact), [-1]))
        counts = b.ReduceSum(hot, [axis], keepdims=0)
    return b.cast(b.Greater(counts, 0) if mode == "multi_hot" else counts, element)


def _one_hot(b: LayerBuilder, ids: ir.Value, depth: int, element: np.dtype) -> ir.Value:
    """ONNX counts a negative id from the end, and Keras gives it zeros."""
    hot = b.cast(b.OneHot(ids, b.constant(depth), np.array([0, 1], np.float32)), element)
    return b.Mul(hot, b.Unsqueeze(b.cast(b.GreaterOrEqual(ids, 0), element), [-1]))


@lowering("CategoryEncoding", reads="num_tokens output_mode", integers=True)
def category_encoding(
    b: LayerBuilder, layer: Any, x: ir.Value, *, count_weights: Any = None
) -> ir.Value:
    element = dtype_of(layer.compute_dtype if b.keras.is_2 else layer.dtype)
    weights = None if count_weights is None else b.tensor(count_weights)
    return _encoded(b, b.cast(x, np.int64), layer.output_mode, layer.num_tokens, element, weights)


@lowering("Discretization", reads="bin_boundaries num_bins epsilon output_mode", integers=True)
def discretization(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    if layer.bin_boundaries is None:
        raise _not_adapted(b)
    # TensorFlow holds the boundaries in float32, and compares integers with them as such.
    x = x if is_float(x) and dtype(x) == np.float64 else b.cast(x, np.float32)
    boundaries = np.array(list(layer.bin_boundaries), np.float32).astype(dtype(x))
    element = dtype_of(layer.compute_dtype if b.keras.is_2 else layer.output_dtype)
    ids = count_at_most(b, boundaries, x)
    return _encoded(b, ids, layer.output_mode, len(boundaries) + 1, element)


@lowering(
    "IntegerLookup",
    reads="max_tokens num_oov_indices mask_token oov_token vocabulary vocabulary_dtype salt invert "
    "vocabulary_size has_input_vocabulary idf_weights output_mode pad_to_max_tokens oov_method",
    integers=True,
)
def integer_lookup(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value:
    if not hasattr(layer.lookup_table, "export") or not int(layer.lookup_table.size()):
        raise _not_adapted(b)
    keys, values = (np.asarray(side, np.int64) for side in layer.lookup_table.export())
    mode, is_masked = layer.output_mode, layer.mask_token is not None
    if is_masked:
        pair = (
            (0, layer.mask_token)
            if layer.invert
            else (layer.mask_token, 0 if mode == "int" else -1)
        )
        keys, values = np.append(pair[0], keys), np.append(pair[1], values)
    keys, firsts = np.unique(keys, return_index=True)
    x, values = b.cast(x, np.int64), values[firsts]
    places = b.Max(b.Sub(count_at_most(b, keys, x), 1), 0)
    is_known = b.Equal(x, b.Gather(keys, places))
    if layer.invert:
        return b.Where(is_known, b.Gather(values, places), int(layer.oov_token))
    if layer.num_oov_indices:
        ids = b.Where(is_known, b.Gather(values, places), _oov_index(b, layer, x))
    else:  # an unknown number is an error, so it gets an index out of range
        ids = b.Gather(values, b.Where(is_known, places, len(values)))
    depth = layer.max_tokens if layer.pad_to_max_tokens else int(layer.vocabulary_size())
    if mode == "tf_idf":
        weights = b.constant(np.asarray(layer.idf_weights_const))
        return b.Mul(_encoded(b, ids, "count", depth, dtype(weights)), weights)
    is_cast = b.keras.is_2 and mode != "int"
    return _encoded(b, ids, mode, depth, dtype_of(layer.compute_dtype if is_cast else "int64"))


def _oov_index(b: LayerBuilder, layer: Any, x: ir.Value) -> ir.Value | int:
    first = int(layer.mask_token is not None and layer.output_mode == "int")
    if layer.num_oov_indices == 1:
        return first
    if getattr(layer, "oov_method", "floormod") != "floormod":
        raise UnsupportedError(
            f"The layer {b.origin.name!r} hashes unknown numbers as text, which irconv cannot "
            "convert. Make a model of the layers after it, and convert that."
        )
    return b.Add(b.Mod(x, layer.num_oov_indices), first)


def _not_adapted(b: LayerBuilder) -> SourceError:
    return SourceError(
        f"The layer {b.origin.name!r} has no vocabulary or boundaries yet. Call its adapt() first."
    )
