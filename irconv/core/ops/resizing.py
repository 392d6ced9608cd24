"""What a Resize node does to each axis, whichever of its inputs and attributes say so."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import sympy

from irconv.core.graph import Dim, attribute, constant, operand, required, static_shape
from irconv.core.ops.operators import channels_first_dims
from irconv.core.ops.support import limit
from irconv.core.shapes.elements import as_dims
from irconv.core.shapes.symbols import expression, to_dim

ATTRIBUTES = (
    "antialias",
    "axes",
    "coordinate_transformation_mode",
    "cubic_coeff_a",
    "exclude_outside",
    "extrapolation_value",
    "keep_aspect_ratio_policy",
    "mode",
    "nearest_mode",
)


def given(node: ir.Node, index: int) -> ir.Value | None:
    """The input `roi`, `scales` or `sizes`. An empty tensor counts as absent."""
    value = operand(node, index)
    return None if value is None or static_shape(value) == (0,) else value


def listed_axes(node: ir.Node) -> list[int]:
    """The axes that `scales` and `sizes` refer to."""
    count = len(channels_first_dims(node, required(node)))
    return [axis % count for axis in attribute(node, "axes") or range(count)]


def output_shape(node: ir.Node) -> list[Dim | None]:
    """The result's shape, with channels first."""
    before, listed = channels_first_dims(node, required(node)), listed_axes(node)
    scales, sizes = constant(given(node, 2)), as_dims(given(node, 3))
    policy = attribute(node, "keep_aspect_ratio_policy", "stretch")
    after: list[Dim | None] = [None] * len(listed)
    if scales is not None:
        after = [_scaled(before[axis], scale) for axis, scale in zip(listed, scales, strict=True)]
    elif sizes is not None and policy == "stretch":
        after = list(sizes)
    resized = dict(zip(listed, after, strict=True))
    return [resized.get(axis, size) for axis, size in enumerate(before)]


def _scaled(size: Dim, scale: np.floating) -> Dim | None:
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    exact = sympy.Rational(float(scale))
    return to_dim(sympy.floor(expression(size) * exact)) if exact.q <= 1024 else None


@dataclass(frozen=True)
class Resizing:
    """A Resize as frameworks know it: of the spatial axes, with no crop or antialiasing."""

    mode: str
    coordinates: str
    rounding: str
    before: tuple[Dim, ...]
    after: tuple[Dim, ...]
    scales: tuple[float, ...] | None  # None where the node gives sizes

    @classmethod
    def of(cls, node: ir.Node) -> Resizing | None:
        """Read a Resize node, or return None if it is not of this plain form."""
        before, after = (channels_first_dims(node, v) for v in (required(node), node.outputs[0]))
        coordinates = attribute(node, "coordinate_transformation_mode", "half_pixel")
        stated = constant(given(node, 2))
        if (
            len(before) < 3
            or before[:2] != after[:2]
            or coordinates == "tf_crop_and_resize"
            or attribute(node, "antialias")
            or attribute(node, "exclude_outside")
            or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch"
            or (stated is None and given(node, 3) is None)
        ):
            return None
        scales = None
        if stated is not None:
            by_axis = dict(zip(listed_axes(node), map(float, stated), strict=True))
            if any(by_axis.get(axis, 1) != 1 for axis in (0, 1)):
                return None
            scales = tuple(by_axis.get(axis, 1.0) for axis in range(2, len(before)))
        if coordinates == "pytorch_half_pixel" and all(
            (isinstance(new, int) and new > 1) or old == 1 or (scales and scales[i] >= 1)
            for i, (old, new) in enumerate(zip(before[2:], after[2:], strict=True))
        ):
            coordinates = "half_pixel"  # they differ only where an axis shrinks to one pixel
        mode = attribute(node, "mode", "nearest")
        rounding = attribute(node, "nearest_mode", "round_prefer_floor")
        return cls(mode, coordinates, rounding, before[2:], after[2:], scales)

    @property
    def factors(self) -> tuple[int, ...] | None:
        """By how much each axis grows, if all grow by whole numbers."""
        if self.scales is not None:
            return tuple(map(int, self.scales)) if all(map(float.is_integer, self.scales)) else None
        pairs = zip(self.before, self.after, strict=True)
        ratios = [expression(new) / expression(old) for old, new in pairs]
        return tuple(map(int, ratios)) if all(ratio.is_Integer for ratio in ratios) else None

    @property
    def repeats(self) -> tuple[int, ...] | None:
        """The factors, if the node does nothing but repeat each pixel."""
        if self.mode != "nearest" or (factors := self.factors) is None:
            return None
        if self.coordinates == "asymmetric":
            exact = self.rounding == "floor" or (
                self.rounding == "round_prefer_floor" and max(factors) <= 2
            )
        else:
            exact = self.coordinates == "half_pixel" and self.rounding.startswith("round")
        return factors if exact else None

    @property
    def follows_sizes(self) -> bool:
        """Whether the scale equals the ratio of the sizes, with no fraction cut off."""
        if self.scales is None or self.factors is not None:
            return True
        return all(
            isinstance(old, int) and new == old * scale
            for old, new, scale in zip(self.before, self.after, self.scales, strict=True)
        )


@limit("sampling that TensorFlow does not have")
def NOT_TENSORFLOWS(node: ir.Node) -> bool:
    plan = Resizing.of(node)
    if plan is None or len(plan.before) != 2 or not plan.follows_sizes:
        return True
    known = plan.coordinates in ("align_corners", "asymmetric", "half_pixel")
    return not (plan.repeats or (plan.mode == "linear" and known))
