"""The attributes that take one of a few values. The schemas list those only in prose."""

from __future__ import annotations

import onnx

_REDUCTIONS = "none add mul max min mean"
# By attribute, or by operator and attribute: the words that some opset allows.
_WORDS = {
    "auto_pad": "NOTSET SAME_UPPER SAME_LOWER VALID",
    "nearest_mode": "round_prefer_floor round_prefer_ceil floor ceil",
    "keep_aspect_ratio_policy": "stretch not_larger not_smaller",
    "BitShift.direction": "LEFT RIGHT",
    "direction": "forward reverse bidirectional",
    "DepthToSpace.mode": "DCR CRD",
    "Gelu.approximate": "none tanh",
    "GridSample.mode": "nearest linear cubic bilinear bicubic",
    "GridSample.padding_mode": "zeros border reflection",
    "Pad.mode": "constant reflect edge wrap",
    "Resize.mode": "nearest linear cubic",
    "Resize.coordinate_transformation_mode": (
        "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric "
        "tf_half_pixel_for_nn tf_crop_and_resize"
    ),
    "RoiAlign.mode": "avg max",
    "RoiAlign.coordinate_transformation_mode": "half_pixel output_half_pixel",
    "ScatterElements.reduction": _REDUCTIONS,
    "ScatterND.reduction": _REDUCTIONS,
}
_DTYPES = onnx.helper.get_all_tensor_dtypes()


def problem(operator: str, item: onnx.AttributeProto) -> str | None:
    if item.name in ("to", "dtype", "output_datatype") and item.i not in _DTYPES:
        return f"its {item.name} is {item.i}, which is no dtype"
    words = (_WORDS.get(f"{operator}.{item.name}") or _WORDS.get(item.name, "")).split()
    is_default = item.name == "auto_pad" and not item.s  # some exporters write it so
    if words and (word := item.s.decode()) not in words and not is_default:
        return f"its {item.name} is {word!r}, and not one of {', '.join(words)}"
    return None
