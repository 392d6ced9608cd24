"""The geometry of convolutions and pools, with every form of padding made explicit."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from irconv.core.graph import Dim, attribute, dims, required
from irconv.core.ops.operators import channels_first_dims

Pairs = tuple[tuple[int, int], ...]

# What `Window.of` reads, and `Spread.of`.
ATTRIBUTES = ("auto_pad", "ceil_mode", "dilations", "kernel_shape", "pads", "strides")
SPREAD_ATTRIBUTES = (*ATTRIBUTES, "output_padding", "output_shape")


@dataclass(frozen=True)
class _Geometry:
    sizes: tuple[Dim, ...]  # of the input's spatial axes
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    auto_pad: str
    stated_pads: Pairs

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def spans(self) -> tuple[int, ...]:
        """The kernel's extent, dilation included."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    @property
    def is_dilated(self) -> bool:
        return max(self.dilations) > 1

    @property
    def is_strided(self) -> bool:
        return max(self.strides) > 1


def has_fixed_kernel(node: ir.Node) -> bool:
    """Whether `Window.of` and `Spread.of` can read the node."""
    return "kernel_shape" in node.attributes or all(
        isinstance(size, int) for size in dims(required(node, 1))[2:]
    )


def _read(node: ir.Node) -> tuple:
    sizes = channels_first_dims(node, required(node))[2:]
    kernel = attribute(node, "kernel_shape") or dims(required(node, 1))[2:]
    count, auto_pad = len(kernel), attribute(node, "auto_pad") or "NOTSET"
    pads = (auto_pad == "NOTSET" and attribute(node, "pads")) or [0] * 2 * count
    strides = attribute(node, "strides") or [1] * count
    dilations = attribute(node, "dilations") or [1] * count
    pairs = tuple(zip(pads[:count], pads[count:], strict=True))
    return sizes, tuple(kernel), tuple(strides), tuple(dilations), auto_pad, pairs


def _halves(total: int, extra_after: bool) -> tuple[int, int]:
    before = total // 2 if extra_after else total - total // 2
    return before, total - before


@dataclass(frozen=True)
class Window(_Geometry):
    """A Conv's or a pool's sliding window."""

    ceil_mode: bool

    @classmethod
    def of(cls, node: ir.Node) -> Window:
        return cls(*_read(node), bool(attribute(node, "ceil_mode")))  # type: ignore[call-arg]

    @property
    def pads(self) -> Pairs | None:
        """(before, after) per axis; None where they depend on a free size."""
        if self.auto_pad.startswith("SAME"):
            return self._same_pads(self.auto_pad == "SAME_UPPER")
        return self.stated_pads

    @property
    def is_padded(self) -> bool:
        return self.pads is None or any(map(any, self.pads))

    @property
    def is_same(self) -> bool:
        """Whether TensorFlow's "same" padding gives these windows, at every size."""
        if self.auto_pad == "SAME_UPPER" or (reach := self.reach) is None:
            return self.auto_pad == "SAME_UPPER"
        axes = zip(self.sizes, self.spans, self.strides, reach, strict=True)
        for size, span, stride, (before, after) in axes:
            for case in [size] if isinstance(size, int) else range(span, span + stride):
                start = max(span - (case - 1) % stride - 1, 0) // 2
                count = (case + before + after - span) // stride + 1
                if before != start or count != -(-case // stride):
                    return False
        return True

    @property
    def overhang(self) -> tuple[int, ...]:
        """How much more padding at the end gives the windows that `ceil_mode` adds."""
        if not self.ceil_mode or self.auto_pad.startswith("SAME"):
            return (0,) * self.rank
        extras = []
        axes = zip(self.sizes, self.spans, self.strides, self.stated_pads, strict=True)
        for size, span, stride, (before, after) in axes:
            most = max(span - 1 - after, 0)  # no window starts past the data
            if isinstance(size, int):
                extra = -(size + before + after - span) % stride
                extras.append(extra if extra <= most else 0)
            else:
                extras.append(min(stride - 1, most))
        return tuple(extras)

    @property
    def reach(self) -> Pairs | None:
        """The pads with the overhang added: what gives the same windows without `ceil_mode`."""
        if self.pads is None:
            return None
        return tuple((a, b + extra) for (a, b), extra in zip(self.pads, self.overhang, strict=True))

    def output_size(self, axis: int) -> Dim:
        size, stride = self.sizes[axis], self.strides[axis]
        growth = sum(self.stated_pads[axis]) + self.overhang[axis] - self.spans[axis] + stride
        if self.auto_pad.startswith("SAME"):
            growth = stride - 1
        size = size + growth if growth else size
        return size if stride == 1 else size // stride

    def _same_pads(self, extra_after: bool) -> Pairs | None:
        pairs = []
        for size, span, stride in zip(self.sizes, self.spans, self.strides, strict=True):
            if stride > 1 and span > 1 and not isinstance(size, int):
                return None
            last = (size - 1) % stride + 1 if isinstance(size, int) else 1
            pairs.append(_halves(max(span - last, 0), extra_after))
        return tuple(pairs)


@dataclass(frozen=True)
class Spread(_Geometry):
    """A ConvTranspose: each input element is spread over a window, and the result is cropped."""

    output_padding: tuple[int, ...]
    output_shape: tuple[int, ...] | None

    @classmethod
    def of(cls, node: ir.Node) -> Spread:
        common = _read(node)
        count, shape = len(common[1]), attribute(node, "output_shape")
        extra = tuple(attribute(node, "output_padding") or [0] * count)
        return cls(*common, extra, tuple(shape[-count:]) if shape else None)  # type: ignore[call-arg]

    @property
    def crops(self) -> Pairs | None:
        """What is cut from each end of the full result; a negative crop adds zeros.

        None where `output_shape` meets a free size.
        """
        pairs = []
        for axis, extra in enumerate(self.output_padding):
            size, stride, span = self.sizes[axis], self.strides[axis], self.spans[axis]
            before, after = self.stated_pads[axis]
            if self.output_shape:
                if not isinstance(size, int):
                    return None
                total = (size - 1) * stride + span + extra - self.output_shape[axis]
                before = _halves(max(total, 0), self.auto_pad == "SAME_UPPER")[0]
                after = total - before
            elif self.auto_pad.startswith("SAME"):
                before, after = _halves(
                    max(span + extra - stride, 0), self.auto_pad == "SAME_UPPER"
                )
            pairs.append((before, after - extra))
        return tuple(pairs)

    @property
    def is_padded(self) -> bool:
        return self.crops is None or any(map(any, self.crops))

    @property
    def is_same(self) -> bool:
        """Whether this is TensorFlow's "same" padding: the input's size times the stride."""
        totals = [span - stride for span, stride in zip(self.spans, self.strides, strict=True)]
        return min(totals) >= 0 and self.crops == tuple(_halves(total, True) for total in totals)

    def output_size(self, axis: int) -> Dim:
        if self.output_shape:
            return self.output_shape[axis]
        assert self.crops is not None
        stride = self.strides[axis]
        return self.sizes[axis] * stride + (self.spans[axis] - stride - sum(self.crops[axis]))
