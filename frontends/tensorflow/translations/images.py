"""Resizing, cropping and colours, with the pixels and the weights that TensorFlow picks.

TensorFlow finds a pixel's place in float32, and rounds bicubic weights to steps of 1/1024.
ONNX's Resize stands for it only at sizes where neither shows.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from irconv.core import dtypes
from irconv.frontends.tensorflow.translations.builder import Builder, Tensor, require
from irconv.frontends.tensorflow.translations.registry import translates
from irconv.frontends.tensorflow.translations.special import polynomial

_AXES = (1, 2)
_CUBIC_STEPS = 1024
_LONGEST = 1 << 14  # up to this length, a free axis that grows by a whole factor is checked


def _multiples(x: Tensor, image: Tensor) -> np.ndarray | None:
    """Write integers as rows (a, n, h, w, c) that mean a + n*N + h*H + ... of the image's sizes."""
    if (known := x.static) is not None:
        return np.multiply.outer(known, [1, 0, 0, 0, 0]) if dtypes.is_signed(known.dtype) else None
    if measured := x.made_by("Shape"):
        is_own = measured[0].origin.name == image.origin.name
        return np.eye(5, dtype=np.int64)[1:] if is_own else None
    node, operands = x.producer, x.made_by("Cast", "Pack", "Mul", "StridedSlice")
    parts = [part for operand in operands if (part := _multiples(operand, image)) is not None]
    if not parts or len(parts) < len(operands) or not x.is_integer:
        return None
    if node.type == "Mul":
        factor, other = sorted(parts, key=lambda part: bool(part[..., 1:].any()))
        return None if factor[..., 1:].any() else factor[..., :1] * other
    if node.type != "StridedSlice":
        return np.stack(parts) if node.type == "Pack" else parts[0]
    masks = {name for name in node.attr if node.get_attr_value(name)}
    if any(x.static is None or x.static.size != 1 for x in operands[1:]):
        return None
    if masks & {"ellipsis_mask", "new_axis_mask", "offset"}:
        return None
    begin, end, step = (bound.ints("bounds")[0] for bound in operands[1:])
    first, last = None if "begin_mask" in masks else begin, None if "end_mask" in masks else end
    return parts[0][begin if "shrink_axis_mask" in masks else slice(first, last, step)]


def _lengths(image: Tensor, size: Tensor) -> list[tuple[int, int]] | None:
    """The height and width before and after resizing. A free size counts as `_LONGEST`.

    None if a free size does anything but grow by a whole factor.
    """
    rows = _multiples(size, image)
    if rows is None or rows.shape != (2, 5) or not image.has_rank:
        return None
    found = []
    for axis, row in zip(_AXES, rows.tolist(), strict=True):
        before, constant, factor = image.shape[axis], row[0], row[axis + 1]
        if np.count_nonzero(row[1:]) > bool(factor) or (before is None and constant):
            return None
        before = before or _LONGEST
        found.append((before, constant + factor * before))
    return found


def _grid(b: Builder) -> str:
    if b.attribute("half_pixel_centers"):
        return "half_pixel"
    return "align_corners" if b.attribute("align_corners") else "asymmetric"


def _ratio(grid: str, before: int, after: int) -> tuple[int, int]:
    return (before - 1, after - 1) if grid == "align_corners" and after > 1 else (before, after)


def _picks_alike(grid: str, before: int, after: int) -> bool:
    """Whether TensorFlow, onnxruntime and exact arithmetic all pick the same nearest pixels."""
    top, bottom = _ratio(grid, before, after)
    shift, rounding = int(grid == "half_pixel"), int(grid == "align_corners")
    exact = ((2 * np.arange(after) + shift) * top + rounding * bottom) // (2 * bottom)
    centres = np.arange(after, dtype=np.float32) + np.float32(shift / 2)
    multiplied = centres * (np.float32(top) / np.float32(bottom))
    divided = centres / (np.float32(bottom) / np.float32(max(top, 1e-30)))
    if grid == "align_corners":
        divided = centres * np.float32(top) / np.float32(bottom)
    picks = (np.floor(x.astype(np.float64) + rounding / 2) for x in (multiplied, divided))
    return all(np.array_equal(exact, found) for found in picks)


def _weighs_alike(grid: str, before: int, after: int) -> bool:
    """Whether every pixel's place is a whole number of bicubic steps."""
    top, bottom = _ratio(grid, before, after)
    return top * (_CUBIC_STEPS // 2) % bottom == 0


def _is_stock(b: Builder, image: Tensor, size: Tensor, alike: Callable[..., bool]) -> bool:
    lengths, grid = _lengths(image, size), _grid(b)
    if lengths is None or (grid == "align_corners" and None in image.shape[1:3]):
        return False
    return all(alike(grid, before, after) for before, after in lengths)


def _resize(b: Builder, image: Tensor, size: Tensor, **settings: object) -> Tensor:
    """Resize by sizes. With tf2onnx's scales, resizing 7 to 25 would give 24."""
    image = b.Transpose(image, perm=[0, 3, 1, 2])
    sizes = b.Concat(b.Slice(b.Shape(image), [0], [2]), b.vector(size), axis=0)
    y = b.Resize(image, None, None, sizes, coordinate_transformation_mode=_grid(b), **settings)
    return b.Transpose(y, perm=[0, 2, 3, 1])


def _counting(b: Builder, count: Tensor) -> Tensor:
    return b.cast(b.arange(count), np.float32)


def _steps(b: Builder, size: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """The input's length, the output's pixels counted in float32, and the step between them."""
    before, after = b.size(b.inputs[0], axis), b.Gather(b.vector(size), axis - 1)
    top, bottom = before, after
    if _grid(b) == "align_corners":
        corner = b.cast(after > 1, np.int64)
        top, bottom = before - corner, after - corner
    return before, _counting(b, after), b.cast(top, np.float32) / b.cast(bottom, np.float32)


def _as_float(b: Builder, image: Tensor) -> Tensor:
    require(b.outputs[0].dtype == np.float32, "It interpolates in integers.")
    return b.cast(image, np.float32)


@translates("ResizeBilinear")
def resize_bilinear(b: Builder, image: Tensor, size: Tensor) -> Tensor:
    return _resize(b, _as_float(b, image), size, mode="linear")


@translates("ResizeNearestNeighbor")
def resize_nearest(b: Builder, image: Tensor, size: Tensor) -> Tensor:
    grid = _grid(b)
    if image.dtype in (np.float32, np.float16) and _is_stock(b, image, size, _picks_alike):
        rounding = "floor" if grid == "asymmetric" else "round_prefer_ceil"
        return _resize(b, image, size, mode="nearest", nearest_mode=rounding)
    for axis in _AXES:
        before, pixels, step = _steps(b, size, axis)
        places = (pixels + 0.5 if grid == "half_pixel" else pixels) * step
        picks = _round_up(b, places) if grid == "align_corners" else b.cast(places, np.int64)
        image = b.Gather(image, b.Min(picks, before - 1), axis=axis)
    return image


def _round_up(b: Builder, places: Tensor) -> Tensor:
    """The nearest integers, the larger one at a tie. Adding 0.5 first would round twice."""
    whole = b.Floor(places)
    return b.cast(whole, np.int64) + b.cast(places - whole >= 0.5, np.int64)


def _cubic(b: Builder, distance: Tensor, a: float) -> Tensor:
    near, far = (a + 2, -a - 3, 0, 1), (a, -5 * a, 8 * a, -4 * a)
    return b.Where(distance < 1, polynomial(distance, near), polynomial(distance, far))


@translates("ResizeBicubic")
def resize_bicubic(b: Builder, image: Tensor, size: Tensor) -> Tensor:
    is_centred = _grid(b) == "half_pixel"
    a, y = -0.5 if is_centred else -0.75, _as_float(b, image)
    if _is_stock(b, image, size, _weighs_alike):
        return _resize(b, y, size, mode="cubic", cubic_coeff_a=a, exclude_outside=int(is_centred))
    for axis in _AXES:
        before, pixels, step = _steps(b, size, axis)
        places = b.Unsqueeze((pixels + 0.5) * step - 0.5 if is_centred else pixels * step, [1])
        whole = b.Floor(places)
        fraction = b.Round((places - whole) * _CUBIC_STEPS) / _CUBIC_STEPS
        weights = _cubic(b, b.Abs(fraction - [-1, 0, 1, 2]), a)
        taps = b.cast(whole, np.int64) + [-1, 0, 1, 2]  # noqa: RUF005
        inside = b.Min(b.Max(taps, 0), before - 1)
        if is_centred:
            weights = b.Where(b.Equal(taps, inside), weights, 0)
            weights = weights / b.ReduceSum(weights, [1])
        weighted = b.Gather(y, inside, axis=axis) * b.Unsqueeze(weights, range(2, 5 - axis))
        y = b.ReduceSum(weighted, [axis + 1], keepdims=0)
    return y


def _mix(b: Builder, image: Tensor, weights: Tensor, axis: int) -> Tensor:
    """Apply a matrix of (output pixel, input pixel) along the height or the width."""
    return b.Einsum(weights, image, equation="oh,nhwc->nowc" if axis == 1 else "ow,nhwc->nhoc")


@translates("ResizeArea")
def resize_area(b: Builder, image: Tensor, size: Tensor) -> Tensor:
    """Each pixel is the mean of the area that it covers. tf2onnx interpolates instead."""
    y = _as_float(b, image)
    for axis in _AXES:
        before, pixels, step = _steps(b, size, axis)
        pixels, edges = b.Unsqueeze(pixels, [1]), _counting(b, before)
        ends = b.Where(b.arange(before) < before - 1, edges + 1, np.inf)  # the last one repeats
        covered = b.Min((pixels + 1) * step, ends) - b.Max(pixels * step, edges)
        y = _mix(b, y, b.Where(step > 0, b.Relu(covered) / step, 1), axis)
    return y


def _kernel(b: Builder, name: str, distance: Tensor) -> Tensor:
    if name == "triangle":
        return b.Relu(1 - distance)
    if name == "gaussian":
        return b.Where(distance < 1.5, b.Exp(distance * distance * -2), 0)
    if name == "keyscubic":
        return b.Where(distance < 2, _cubic(b, distance, -0.5), 0)
    if name == "mitchellcubic":
        near = polynomial(distance, (7 / 6, -2, 0, 8 / 9))
        far = polynomial(distance, (-7 / 18, 2, -10 / 3, 16 / 9))
        return b.Where(distance < 1, near, b.Where(distance < 2, far, 0))
    require(name in ("lanczos1", "lanczos3", "lanczos5"), f"Its kernel is {name!r}.")
    radius, angle = int(name[-1]), distance * math.pi
    wave = b.Sin(angle) * b.Sin(angle / radius) * radius / (angle * angle)
    return b.Where(distance <= 1e-3, 1, b.Where(distance > radius, 0, wave))


@translates("ScaleAndTranslate")
def resample(b: Builder, image: Tensor, size: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """What `tf.image.resize` uses to antialias, and for its Lanczos and Gaussian methods."""
    y, name = _as_float(b, image), b.attribute("kernel_type", "lanczos3").lower()
    for axis in _AXES:
        before, step = b.size(image, axis), 1 / b.Gather(scale, axis - 1)
        pixels = b.Unsqueeze(_counting(b, b.Gather(size, axis - 1)), [1])
        places = (pixels + 0.5) * step - step * b.Gather(shift, axis - 1)
        distance = b.Abs(_counting(b, before) + 0.5 - places)
        if b.attribute("antialias", 1):
            distance = distance / b.Max(step, 1)
        weights = _kernel(b, name, distance)
        total = b.ReduceSum(weights, [1])
        is_empty = (places < 0) | (places > b.cast(before, np.float32)) | b.Equal(total, 0)
        y = _mix(b, y, b.Where(is_empty, 0, weights / total), axis)
    return y


@translates("CropAndResize")
def crop_and_resize(b: Builder, image: Tensor, boxes: Tensor, ids: Tensor, size: Tensor) -> Tensor:
    """All boxes at once, as rows of the flattened images."""
    places, is_inside = [], []
    for axis, count in zip(_AXES, size.ints("size"), strict=True):
        last = b.cast(b.size(image, axis) - 1, np.float32)
        start, end = (b.Gather(boxes, [axis + side], axis=1) for side in (-1, 1))
        if count > 1:
            place = start * last + np.arange(count) * ((end - start) * last / (count - 1))
        else:
            place = (start + end) * 0.5 * last
        place = b.Unsqueeze(place, [3 - axis])
        is_inside.append((place >= 0) & (place <= last))
        places.append(b.Where(is_inside[-1], place, 0))
    pixels = b.Flatten(_as_float(b, image), axis=3)
    top = b.Unsqueeze(b.cast(ids, np.int64), [1, 2]) * b.size(image, 1)

    def pick(row: Tensor, column: Tensor) -> Tensor:
        return b.Gather(pixels, (top + row) * b.size(image, 2) + column)

    def blend(place: Tensor, sample: Callable[[Tensor], Tensor]) -> Tensor:
        low, high = (sample(b.cast(x, np.int64)) for x in (b.Floor(place), b.Ceil(place)))
        return low + (high - low) * b.Unsqueeze(place - b.Floor(place), [3])

    if b.attribute("method", "bilinear") == "nearest":
        y = pick(*(_round_up(b, place) for place in places))
    else:
        y = blend(places[0], lambda row: blend(places[1], lambda column: pick(row, column)))
    is_seen = b.Unsqueeze(is_inside[0] & is_inside[1], [3])
    return b.Where(is_seen, y, b.attribute("extrapolation_value", 0.0))


@translates("AdjustSaturation")
def saturate(b: Builder, image: Tensor, scale: Tensor) -> Tensor:
    """Each channel moves towards the brightest, or away. tf2onnx mixes up those that are equal."""
    value = b.ReduceMax(image, [-1])
    spread = value - b.ReduceMin(image, [-1])
    wanted = b.Min(b.Relu(spread * b.cast(scale, image.dtype)), b.Relu(value))
    return value - (value - image) * b.Where(spread > 0, wanted / spread, 0)


@translates("NonMaxSuppressionV5")
def suppress(b: Builder, *operands: Tensor) -> None:
    """tf2onnx ignores the sigma of the soft form."""
    require(operands[5].constant("sigma") == 0, "It lowers scores (soft_nms_sigma is not 0).")
