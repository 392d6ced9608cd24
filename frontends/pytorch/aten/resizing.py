"""`F.interpolate`: a Resize node where that reads the same pixels, and gathers elsewhere."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript
import torch
from torch import Tensor

from irconv.frontends.pytorch.aten.helpers import Size, along, always, is_fixed
from irconv.frontends.pytorch.aten.registry import Value, aten, decomposition, op, translation

_LONGEST_CHECKED = 1 << 16  # the length up to which a free axis is shown to read the same pixels
_LARGEST_DENOMINATOR = 64  # of a scale that float32 multiplies such a length by exactly
_SMALL_IMAGE = 128  # height plus width, up to which PyTorch uses another kernel for `nearest`


@dataclass(frozen=True)
class _Axis:
    index: int
    before: Size
    after: Size
    scale: float | None  # given by the caller, and then used instead of the ratio of the sizes

    def step(self) -> Any:
        """The distance between output pixels in the input, rounded to float32 as in PyTorch."""
        if self.scale:
            return float(np.float32(1 / self.scale))
        if is_fixed(self.before, self.after):
            return float(np.float32(self.before / self.after))
        sizes = self.before, self.after
        # In float32, a target that divides by multiplying with a reciprocal would be one bit off.
        return torch.div(*(torch.scalar_tensor(n, dtype=torch.float64) for n in sizes)).float()

    def places(self) -> Tensor:
        return torch.arange(self.after).float()

    def has_factor(self, factor: int) -> Tensor:
        return torch.scalar_tensor(self.after - factor * self.before, dtype=torch.int64) == 0

    def whole_factor(self) -> int | None:
        if self.scale:
            return int(self.scale) if float(self.scale).is_integer() else None
        return next((n for n in range(1, 33) if always(self.after == n * self.before)), None)

    def scale_gives_size(self) -> bool:
        """Whether ONNX, which multiplies in float32, gets the size that PyTorch gets."""
        assert self.scale
        if is_fixed(self.before, self.after):
            return int(np.float32(self.before) * np.float32(self.scale)) == self.after
        return float(self.scale * _LARGEST_DENOMINATOR).is_integer()

    def may_keep_size(self) -> bool:
        """Whether a scale other than 1 can leave the size as it is, which kernels treat apart."""
        if not self.scale or self.scale == 1:
            return False
        return self.after == self.before if is_fixed(self.before) else 1 < self.scale < 1.5


def _nearest_matches(axis: _Axis, shift: float) -> bool:
    """Whether onnxruntime, which divides by the scale, finds the pixels that PyTorch finds."""
    if is_fixed(axis.before, axis.after):
        scale, length = axis.scale or axis.after / axis.before, axis.after
    elif scale := axis.scale or axis.whole_factor():
        length = _LONGEST_CHECKED
    else:
        return False
    if axis.scale and not float(scale).is_integer() and (scale > 1 or not axis.scale_gives_size()):
        return False
    places = np.arange(length, dtype=np.float32) + np.float32(shift)
    ours, theirs = places * np.float32(1 / scale), places / np.float32(scale)
    return bool((np.floor(ours) == np.floor(theirs)).all())


def _nearest(x: Tensor, axes: Sequence[_Axis], shift: float) -> Tensor:
    """`shift` is 0 for the mode `nearest`, and 0.5 for `nearest-exact`."""
    if all(_nearest_matches(axis, shift) for axis in axes) and (
        not shift or all(axis.whole_factor() for axis in axes)
    ):
        coordinates = "half_pixel" if shift else "asymmetric"
        return _resize(x, axes, "nearest", coordinates)
    for axis in axes:
        if axis.whole_factor() == 1:
            continue
        places = axis.places() + shift if shift else axis.places()
        last = torch.scalar_tensor(axis.before - 1, dtype=torch.int64)
        sources = torch.minimum((places * axis.step()).long(), last)
        if axis.scale and not shift and len(axes) == 2 and 1 < axis.scale < 3:
            # On small images PyTorch copies or doubles pixels where the sizes alone suggest it.
            factor, extent = int(axis.scale), torch.scalar_tensor(axes[0].after + axes[1].after)
            is_plain = axis.has_factor(factor) & (extent <= _SMALL_IMAGE)
            sources = torch.where(is_plain, torch.arange(axis.after) // factor, sources)
        x = x.index_select(axis.index, sources)
    return x.clone()


def _interpolated(
    x: Tensor, axes: Sequence[_Axis], corners: bool, mode: str, antialias: bool
) -> Tensor:
    if corners and not all(axis.whole_factor() for axis in axes):  # the scales only gave the sizes
        axes = [_Axis(axis.index, axis.before, axis.after, None) for axis in axes]
    fits = all(not a.scale or (a.scale_gives_size() and not a.may_keep_size()) for a in axes)
    if fits and not (antialias and corners):
        return _resize(x, axes, mode, "align_corners" if corners else "half_pixel", antialias)
    for axis in axes:
        x = _smoothed(x, axis, mode, corners) if antialias else _blended(x, axis, mode)
    return x.contiguous()


def _filter(distance: Tensor, mode: str, a: float) -> Tensor:
    """The triangle, or Keys' cubic with the parameter `a`."""
    d = distance.abs()
    if mode == "linear":
        return (1 - d).clamp(min=0)
    far = torch.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0)
    return torch.where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, far)


def _blended(x: Tensor, axis: _Axis, mode: str) -> Tensor:
    """A weighted sum of the two or four pixels around each position."""
    centres = (axis.places() + 0.5) * axis.step() - 0.5
    if mode == "linear":
        centres = torch.where(axis.has_factor(1), axis.places(), centres)
    terms = []
    for offset in (0, 1) if mode == "linear" else (-1, 0, 1, 2):
        sources = centres.floor() + offset
        share = along(_filter(sources - centres, mode, -0.75).to(x.dtype), axis.index, x.ndim)
        terms.append(x.index_select(axis.index, sources.long().clamp(0, axis.before - 1)) * share)
    return functools.reduce(torch.add, terms)


def _smoothed(x: Tensor, axis: _Axis, mode: str, corners: bool) -> Tensor:
    """Antialiasing as a matrix product: the filter widens where the axis shrinks."""
    step = torch.ones(()) * axis.step()
    if corners:
        before, after = (torch.scalar_tensor(size - 1) for size in (axis.before, axis.after))
        step = torch.where(after > 0, before / after, 0)
    offsets = torch.arange(axis.before).unsqueeze(1) + 0.5 - (axis.places() + 0.5) * step
    shares = _filter(offsets / step.clamp(min=1), mode, -0.5)
    shares = torch.where(axis.has_factor(1), torch.eye(axis.before, axis.after), shares)
    shares = (shares / shares.sum(0)).to(x.dtype)
    return (x.movedim(axis.index, -1) @ shares).movedim(-1, axis.index)


def _resize(
    x: Tensor, axes: Sequence[_Axis], mode: str, coordinates: str, antialias: bool = False
) -> Tensor:
    scales = [float(axis.scale) for axis in axes if axis.scale]
    sizes = [axis.after for axis in axes]
    given = scales if len(scales) == len(axes) else None
    return torch.ops.irconv.resize(x, sizes, given, mode, coordinates, antialias)


torch.library.define(
    "irconv::resize",
    "(Tensor x, SymInt[] sizes, float[]? scales, str mode, str coordinates, bool antialias)"
    " -> Tensor",
)
torch.library.register_fake(
    "irconv::resize", lambda x, sizes, *_: x.new_empty(*x.shape[:2], *sizes)
)


@translation(torch.ops.irconv.resize)
def resize_node(
    x: Value, sizes: Sequence[Value], scales: Any, mode: str, coordinates: str, antialias: bool
) -> Value:
    """With antialiasing, PyTorch follows Pillow in its cubic and at the borders."""
    settings = {
        "mode": mode,
        "coordinate_transformation_mode": coordinates,
        "nearest_mode": "floor" if coordinates == "asymmetric" else "round_prefer_ceil",
        "cubic_coeff_a": -0.5 if antialias else -0.75,
        "antialias": int(antialias),
        "exclude_outside": int(antialias),
    }
    if scales:
        return op.Resize(x, None, op.Constant(value_floats=[1.0, 1.0, *scales]), **settings)
    spatial = op.Cast(list(sizes), to=ir.DataType.INT64)
    return op.Resize(x, None, None, op.Concat(op.Shape(x, end=2), spatial, axis=0), **settings)


def _register(packet: Any, resample: Any, flags: int) -> None:
    """Register both overloads of an operator. `flags` counts the flags that follow its sizes."""

    def by_sizes(x: Tensor, sizes: Sequence[Size], *others: Any) -> Tensor:
        scales = [*others[flags:], None, None, None][: len(sizes)]
        triples = zip(x.shape[2:], sizes, scales, strict=True)
        axes = [_Axis(index, *triple) for index, triple in enumerate(triples, 2)]
        return resample(x, axes, *others[:flags])

    def by_either(x: Tensor, sizes: Sequence[Size] | None, *others: Any) -> Tensor:
        scales = others[flags] or ()
        if scales:
            sizes = [_scaled(n, scale) for n, scale in zip(x.shape[2:], scales, strict=True)]
        assert sizes is not None
        return by_sizes(x, sizes, *others[:flags], *scales)

    decomposition(packet.default)(by_sizes)
    decomposition(packet.vec)(by_either)


def _scaled(size: Size, scale: float) -> Size:
    return size * int(scale) if float(scale).is_integer() else torch.sym_int(size * scale)


for _rank in (1, 2, 3):
    _register(getattr(aten, f"upsample_nearest{_rank}d"), functools.partial(_nearest, shift=0), 0)
    _exact = functools.partial(_nearest, shift=0.5)
    _register(getattr(aten, f"_upsample_nearest_exact{_rank}d"), _exact, 0)
for _packet, _mode, _antialias in [
    (aten.upsample_linear1d, "linear", False),
    (aten.upsample_bilinear2d, "linear", False),
    (aten.upsample_trilinear3d, "linear", False),
    (aten.upsample_bicubic2d, "cubic", False),
    (aten._upsample_bilinear2d_aa, "linear", True),
    (aten._upsample_bicubic2d_aa, "cubic", True),
]:
    _register(_packet, functools.partial(_interpolated, mode=_mode, antialias=_antialias), 1)


@translation(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    """Images and volumes share one operator since opset 20."""
    if (mode, padding) == (1, 2):  # PyTorch reflects and then rounds, and ONNX rounds first
        one, two, four = (op.CastLike(number, grid) for number in (1.0, 2.0, 4.0))
        turn = op.Mod(op.Abs(op.Add(grid, one)), four, fmod=1)
        reflected = op.Sub(one, op.Abs(op.Sub(turn, two)))
        grid, padding = op.Where(op.Greater(op.Abs(grid), one), reflected, grid), 1
    return onnxscript.opset20.GridSample(
        x,
        grid,
        align_corners=int(corners),
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
    )
