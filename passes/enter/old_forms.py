"""Operators that are spelled differently now. Each rule edits its node, and needs no shapes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from irconv.core import provenance
from irconv.core.builder import Builder, value_names
from irconv.core.graph import attribute, is_constant, is_used, kind, operand, present, static_shape
from irconv.core.ops import families
from irconv.passes.enter.changes import Changes

RESPELLINGS: Changes[Callable[[Builder, ir.Node], None]] = Changes()

# tf_half_pixel_for_nn reads half a pixel further on than half_pixel, which rounding makes up for.
_SHIFTED_ROUNDING = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}
_COORDINATES = "coordinate_transformation_mode"


def obstacle(node: ir.Node, opset: int) -> str | None:
    """What keeps the node from being lifted."""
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
    """Opset 11 had no way to leave an input out but to make it empty."""
    for index, value in enumerate(node.inputs[1:], 1):
        if value is not None and is_constant(value) and static_shape(value) == (0,):
            node.replace_input_with(index, None)
    if attribute(node, _COORDINATES) == "tf_half_pixel_for_nn":
        rounding = _SHIFTED_ROUNDING[attribute(node, "nearest_mode", "round_prefer_floor")]
        _set(node, coordinate_transformation_mode="half_pixel", nearest_mode=rounding)


@RESPELLINGS.on("Scan", before=9)
def _batched_scan(b: Builder, node: ir.Node) -> None:
    """The first Scan had a batch axis: it becomes a Scan over the batch of a Scan over time."""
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
