"""Rules that bring operators of older opsets into today's form."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import onnx_ir as ir

from irconv.core import provenance
from irconv.core.builder import Builder, value_names
from irconv.core.graph import (
    attribute,
    constant,
    is_constant,
    is_used,
    kind,
    operand,
    present,
    required,
    static_shape,
)
from irconv.core.ops import families
from irconv.core.rewriting import Rule

T = TypeVar("T")


class VersionedRules(Generic[T]):
    """Rules that apply to an operator only below the opset that changed it."""

    def __init__(self) -> None:
        self._rules: dict[str, list[tuple[float, T]]] = {}

    def on(self, *operators: str, before: float = math.inf) -> Callable[[T], T]:
        def register(rule: T) -> T:
            for operator in operators:
                self._rules.setdefault(operator, []).append((before, rule))
            return rule

        return register

    def for_node(self, node: ir.Node, opset: int) -> list[T]:
        return [rule for before, rule in self._rules.get(kind(node), ()) if opset < before]


# These edit the node itself, and run before shapes are inferred.
RESPELLINGS: VersionedRules[Callable[[Builder, ir.Node], None]] = VersionedRules()
# These replace the node by others, and may read shapes and dtypes.
REWRITES: VersionedRules[Rule] = VersionedRules()

# tf_half_pixel_for_nn reads half a pixel further on than half_pixel, which rounding makes up for.
_SHIFTED_ROUNDING = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}
_COORDINATES = "coordinate_transformation_mode"


def obstacle(node: ir.Node, opset: int) -> str | None:
    """Why the node cannot be lifted from this opset, or None if it can."""
    match kind(node):
        case "Scan" if opset < 9 and operand(node, 0):
            return "sequence_lens"
        case "Dropout" if opset < 12 and any(map(is_used, node.outputs[1:])):
            return "a mask, which is undefined in inference"
        case "BatchNormalization" if opset < 14 and len(node.outputs) > 1:
            return "the outputs of training mode"
        case "Resize" if attribute(node, _COORDINATES) == "tf_half_pixel_for_nn":
            rounding = attribute(node, "nearest_mode", "round_prefer_floor")
            if attribute(node, "mode", "nearest") != "nearest" or rounding not in _SHIFTED_ROUNDING:
                return "tf_half_pixel_for_nn, other than to the nearest pixel below"
    return None


def _take(node: ir.Node, name: str, default: Any = None) -> Any:
    found = attribute(node, name, default)
    node.attributes.pop(name, None)
    return found


def _set(node: ir.Node, **settings: Any) -> None:
    for item in ir.convenience.convert_attributes(settings):
        node.attributes.add(item)


def _put(b: Builder, node: ir.Node, index: int, given: Any) -> None:
    """Set an input to a value or a literal, unless that is None."""
    if given is not None:
        node.resize_inputs(max(len(node.inputs), index + 1))
        value = given if isinstance(given, ir.Value) else b.adopt(b.constant(given))
        node.replace_input_with(index, value)


@RESPELLINGS.on("ReduceSum", "Squeeze", "Unsqueeze", before=13)
@RESPELLINGS.on(*(families.REDUCTIONS - {"ReduceSum"}), before=18)
def _axes(b: Builder, node: ir.Node) -> None:
    axes = _take(node, "axes")
    _put(b, node, 1, axes if axes or kind(node) == "Unsqueeze" else None)


@RESPELLINGS.on("Slice", before=10)
def _slice(b: Builder, node: ir.Node) -> None:
    for index, name in enumerate(("starts", "ends", "axes"), 1):
        _put(b, node, index, _take(node, name))


@RESPELLINGS.on("TopK", before=10)
def _top_k(b: Builder, node: ir.Node) -> None:
    _put(b, node, 1, [_take(node, "k")])


@RESPELLINGS.on("Pad", before=11)
def _pads(b: Builder, node: ir.Node) -> None:
    _put(b, node, 1, _take(node, "pads"))


@RESPELLINGS.on("Dropout", before=12)
def _dropout(b: Builder, node: ir.Node) -> None:
    _put(b, node, 1, _take(node, "ratio"))


@RESPELLINGS.on("Split", before=18)
def _split(b: Builder, node: ir.Node) -> None:
    _put(b, node, 1, _take(node, "split") or None)
    if operand(node, 1) is None:
        _set(node, num_outputs=len(node.outputs))


@RESPELLINGS.on("Scatter")
def _scatter(b: Builder, node: ir.Node) -> None:
    node.op_type = "ScatterElements"


@RESPELLINGS.on("RoiAlign", before=16)
def _roi_align(b: Builder, node: ir.Node) -> None:
    _set(node, coordinate_transformation_mode="output_half_pixel")


@RESPELLINGS.on("GridSample", before=20)
def _grid_sample(b: Builder, node: ir.Node) -> None:
    _set(node, mode=attribute(node, "mode", "bilinear").removeprefix("bi"))


@RESPELLINGS.on("DFT", before=20)
def _dft(b: Builder, node: ir.Node) -> None:
    _put(b, node, 2, _take(node, "axis", 1))


@RESPELLINGS.on("Upsample")
@RESPELLINGS.on("Resize", before=11)
def _first_resize(b: Builder, node: ir.Node) -> None:
    node.op_type = "Resize"
    _put(b, node, 2, operand(node, 1) or _take(node, "scales"))
    node.replace_input_with(1, None)
    mode = attribute(node, "mode", "nearest").lower().removeprefix("bi")
    _set(node, mode=mode, coordinate_transformation_mode="asymmetric")
    if mode == "nearest":
        _set(node, nearest_mode="floor")


@RESPELLINGS.on("Resize")
def _resize(b: Builder, node: ir.Node) -> None:
    """Opset 11 marks an absent input with an empty tensor."""
    for index, value in enumerate(node.inputs[1:], 1):
        if value is not None and is_constant(value) and static_shape(value) == (0,):
            node.replace_input_with(index, None)
    if attribute(node, _COORDINATES) == "tf_half_pixel_for_nn":
        rounding = _SHIFTED_ROUNDING[attribute(node, "nearest_mode", "round_prefer_floor")]
        _set(node, coordinate_transformation_mode="half_pixel", nearest_mode=rounding)


@RESPELLINGS.on("Scan", before=9)
def _batched_scan(b: Builder, node: ir.Node) -> None:
    """Opset 8's Scan has a batch axis. It becomes a Scan over the batch of a Scan over time."""
    inputs, names = present(node), value_names(b.model)
    rows = [ir.Value(name=names.claim(f"{value.name}/row")) for value in inputs]
    settings = {name: _take(node, name) for name in ("body", "num_scan_inputs")}
    settings["scan_input_directions"] = _take(node, "directions")
    inner = ir.node("Scan", rows, settings, num_outputs=len(node.outputs))
    for value in inner.outputs:
        value.name = names.claim(f"{b.origin.name}/Scan")
    provenance.set_node_origin(inner, b.origin)
    body = ir.Graph(rows, inner.outputs, nodes=[inner], name=names.claim("batch"))
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    _set(node, body=body, num_scan_inputs=len(inputs))


@REWRITES.on("Clip", before=11)
def _clip(b: Builder, node: ir.Node) -> ir.Value:
    return b.Clip(required(node), attribute(node, "min"), attribute(node, "max"))


@REWRITES.on("Pad", before=11)
def _pad_value(b: Builder, node: ir.Node) -> ir.Value:
    return b.like(node, *node.inputs, attribute(node, "value") or None, value=None)


@REWRITES.on("Softmax", "LogSoftmax", "Hardmax", before=13)
def _over_all_later_axes(b: Builder, node: ir.Node) -> ir.Value:
    x, axis = required(node), attribute(node, "axis", 1)
    if axis == -1:
        return b.like(node, x)
    if x.shape is not None:
        long = [index for index in range(len(x.shape))[axis:] if x.shape[index] != 1]
        if len(long) <= 1:
            return b.like(node, x, axis=long[0] if long else axis)
    return b.Reshape(b.like(node, b.Flatten(x, axis=axis), axis=1), b.Shape(x))


@REWRITES.on("BatchNormalization", before=9)
def _per_element(b: Builder, node: ir.Node) -> ir.Value | None:
    """With `spatial=0` there are statistics for each element of a sample."""
    spatial = node.attributes.pop("spatial", None)
    x, scale, bias, mean, variance = present(node)
    if spatial is None or spatial.value or (x.shape is not None and len(x.shape) == 2):
        return None
    factor = b.Div(scale, b.Sqrt(b.Add(variance, attribute(node, "epsilon", 1e-5))))
    return b.Add(b.Mul(b.Sub(x, mean), factor), bias)


@REWRITES.on("GroupNormalization", before=21)
def _per_group(b: Builder, node: ir.Node) -> ir.Value:
    """Before opset 21, the scale and the bias are per group. Now they are per channel."""
    x, *parameters = present(node)
    channels = b.Shape(x, start=1, end=2)
    shape = b.vector(1, b.Div(channels, attribute(node, "num_groups")))
    spread = [b.Reshape(b.Expand(b.Unsqueeze(each, [1]), shape), [-1]) for each in parameters]
    return b.like(node, x, *spread)


@REWRITES.on("Resize", before=11)
def _rounding_by_scale(b: Builder, node: ir.Node) -> ir.Value | None:
    """Opset 10's Resize rounds up along an axis that shrinks, and down along any other."""
    x, scales = required(node), required(node, 2)
    known = constant(scales)
    if attribute(node, "mode") != "nearest" or (known is not None and known.min() >= 1):
        return None
    shrunk = b.like(node, x, None, b.Min(scales, 1), nearest_mode="ceil")
    if known is not None and known.max() <= 1:
        return shrunk
    return b.like(node, shrunk, None, b.Max(scales, 1))
