"""The operators with which quantisation-aware training rounds floats."""

from __future__ import annotations

import numpy as np

from irconv.frontends.tensorflow.translations.builder import Builder, Tensor, require
from irconv.frontends.tensorflow.translations.registry import translates


@translates("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars")
@translates("FakeQuantWithMinMaxVarsPerChannel")
def fake_quantise(b: Builder, x: Tensor, *bounds: Tensor) -> Tensor:
    """The range moves so that 0 is a level, and a tie goes up. ONNX's ties go to even."""
    given = [side.constant("range") for side in bounds] or map(b.attribute, ("min", "max"))
    low, high = (np.array(side, np.float32) for side in given)
    if not low.any() and not high.any():
        return b.Expand(b.tensor(0, x.dtype), b.Shape(x))
    require(np.all(low < high), "Its range is empty.")
    first = np.float32(bool(b.attribute("narrow_range")))
    last = np.float32(2 ** b.attribute("num_bits", 8) - 1)
    step, per_unit = (high - low) / (last - first), (last - first) / (high - low)
    zero = np.floor(np.clip(first - low * per_unit, first, last).astype(np.float64) + 0.5)
    low, high = ((level - zero.astype(np.float32)) * step for level in (first, last))
    levels = b.Floor(b.Min(b.Max(x, low), high) * per_unit + (0.5 - low * per_unit))
    y = (levels + (first - zero)) * step
    if last > 255:
        return y
    # The pair changes no value. It tells runtimes and verification that the tensor is quantised.
    grid, axis = (step, zero.astype(np.uint8)), -1 if step.ndim else None
    return b.DequantizeLinear(b.QuantizeLinear(y, *grid, axis=axis), *grid, axis=axis)


@translates("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3", "QuantizeAndDequantizeV4")
def quantise_and_back(b: Builder, x: Tensor, low: Tensor, high: Tensor, *width: Tensor) -> Tensor:
    bits = width[0].constant("number of bits") if width else b.attribute("num_bits", 8)
    require(bits <= 8, "It has more than 8 bits.")
    require(b.attribute("round_mode", "HALF_TO_EVEN") == "HALF_TO_EVEN", "It rounds ties up.")
    is_signed, axis = b.attribute("signed_input", 1), b.attribute("axis", -1)
    last = 2 ** (bits - is_signed) - 1
    first = -last - 1 + b.attribute("narrow_range", 0) if is_signed else 0
    others = [index for index in range(x.rank) if index != axis]
    if not b.attribute("range_given"):
        low, high = (b.op(name, x, others, keepdims=0) for name in ("ReduceMin", "ReduceMax"))
    step = b.Max(high / last, low / first) if first else high / last
    step = b.Max(step, np.finfo(np.float32).tiny)
    spread = step if axis == -1 or not others else b.Unsqueeze(step, others)
    if not is_signed and not b.attribute("range_given"):  # nothing then clamps negative values
        return b.Round(x / spread) * spread
    if (first, last) not in ((-128, 127), (0, 255)):
        x = b.Min(b.Max(x, spread * first), spread * last)
    zero = b.Expand(b.tensor(0, np.int8 if is_signed else np.uint8), b.Shape(step))
    along = None if axis == -1 else axis
    return b.DequantizeLinear(b.QuantizeLinear(x, step, zero, axis=along), step, zero, axis=along)
