"""Traceable stand-ins for the quantised layers that keep their weights packed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.ao.nn import quantized
from torch.ao.nn.intrinsic import quantized as fused
from torch.ao.nn.intrinsic.quantized import dynamic as fused_dynamic
from torch.ao.nn.quantized import dynamic

from irconv.frontends.pytorch.aten.quantisers import dequantize, quantize
from irconv.frontends.pytorch.quantised.simulation import grid_of

_SMALLEST_SCALE = 6.1e-5  # that PyTorch chooses for a dynamically quantised input
_DYNAMIC_SCALE_OF_ZEROS = 0.1


class _Weighted(nn.Module):
    """Holds a weight as the source has it: as integers with their scales, or else as floats."""

    weight: Tensor
    weight_scale: Tensor | None
    weight_zero_point: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        scale, self._axis = None, 0
        if weight.is_quantized:
            if weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
                scale, zero_point = (
                    torch.tensor(weight.q_scale()),
                    torch.tensor(weight.q_zero_point()),
                )
            else:
                scale, zero_point = (
                    weight.q_per_channel_scales(),
                    weight.q_per_channel_zero_points(),
                )
                self._axis = weight.q_per_channel_axis()
            weight, scale = weight.int_repr(), scale.float()
            self.register_buffer("weight_zero_point", zero_point.to(weight.dtype))
        self.register_buffer("weight", weight.detach().contiguous())
        self.register_buffer("weight_scale", scale)
        self.register_buffer("bias", None if bias is None else bias.detach())

    def real_weight(self) -> Tensor:
        if self.weight_scale is None:
            return self.weight
        return dequantize(self.weight, self.weight_scale, self.weight_zero_point, self._axis)


class Static(_Weighted):
    """A linear layer or a convolution from one grid to another."""

    def __init__(self, layer: Any, function: Callable[..., Tensor], has_relu: bool) -> None:
        super().__init__(layer.weight(), layer.bias())
        self._function, self._has_relu = function, has_relu
        self._grid = float(layer.scale), int(layer.zero_point)

    def forward(self, x: Tensor) -> Tensor:
        grid = grid_of(x)
        y = self._function(x.dequantize(), self.real_weight(), self.bias)
        dtype = torch.qint8 if grid and grid.dtype.is_signed else torch.quint8
        return torch.quantize_per_tensor(y.relu() if self._has_relu else y, *self._grid, dtype)


class Dynamic(_Weighted):
    """A linear layer that rounds its input to a grid that spans the whole input, at each call."""

    def __init__(self, weight: Tensor, bias: Any, is_narrow: bool, has_relu: bool = False) -> None:
        super().__init__(weight, bias)
        self._steps = 127 if is_narrow and torch.backends.quantized.engine != "qnnpack" else 255
        self._has_relu = has_relu

    def forward(self, x: Tensor) -> Tensor:
        if self.weight_scale is not None:
            low, high = x.min().clamp(max=0), x.max().clamp(min=0)
            scale = torch.where(high > low, (high - low) / self._steps, _DYNAMIC_SCALE_OF_ZEROS)
            zero_point = (-low / scale).round().to(torch.uint8)
            scale = scale.clamp(min=_SMALLEST_SCALE)
            x = dequantize(quantize(x, scale, zero_point), scale, zero_point, 0)
        y = F.linear(x, self.real_weight(), self.bias)
        return y.relu() if self._has_relu else y


class Recurrent(nn.Module):
    """An LSTM or a GRU of dynamic linear layers. It rounds its state at each step."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        biases = layer.get_bias()
        for key, weight in layer.get_weight().items():
            name = key.removeprefix("weight_")
            self.add_module(name, Dynamic(weight, biases[f"bias_{name}"], is_narrow=True))
        self._is_lstm = layer.mode == "LSTM"
        for name in ("input_size", "hidden_size", "num_layers", "batch_first", "bidirectional"):
            setattr(self, name, getattr(layer, name))

    def flatten_parameters(self) -> None:
        """Models call this on the stock layer."""

    def forward(self: Any, input: Tensor, hx: Any = None) -> Any:
        if not torch.is_tensor(input):
            raise TypeError("a quantised recurrent layer cannot be converted with packed sequences")
        x = input.transpose(0, 1) if self.batch_first else input
        ends = ["", "_reverse"] if self.bidirectional else [""]
        if hx is None:
            hx = x.new_zeros(self.num_layers * len(ends), x.shape[1], self.hidden_size)
        starts = (hx, hx) if torch.is_tensor(hx) else hx
        finals: list[tuple[Tensor, Tensor]] = []
        for depth in range(self.num_layers):
            sides = []
            for end in ends:
                gates, state = getattr(self, f"ih_l{depth}{end}")(x), len(finals)
                steps, *last = self._run(
                    gates.flip(0) if end else gates,
                    getattr(self, f"hh_l{depth}{end}"),
                    *(start[state] for start in starts),
                )
                sides.append(steps.flip(0) if end else steps)
                finals.append(tuple(last))
            x = torch.cat(sides, 2)
        hidden, cell = map(torch.stack, zip(*finals, strict=True))
        return x.transpose(0, 1) if self.batch_first else x, (
            hidden,
            cell,
        ) if self._is_lstm else hidden

    def _run(self, gates: Tensor, linear: Dynamic, hidden: Tensor, cell: Tensor) -> Any:
        steps = []
        for time in range(gates.shape[0]):
            own, recurrent = gates[time], linear(hidden)
            if self._is_lstm:
                enter, keep, new, leave = (own + recurrent).chunk(4, 1)
                cell = keep.sigmoid() * cell + enter.sigmoid() * new.tanh()
                hidden = leave.sigmoid() * cell.tanh()
            else:
                (*_, new), (*_, old) = own.chunk(3, 1), recurrent.chunk(3, 1)
                reset, keep, _ = (own + recurrent).sigmoid().chunk(3, 1)
                new = (new + reset * old).tanh()
                hidden = new + keep * (hidden - new)
            steps.append(hidden)
        return torch.stack(steps), hidden, cell


def _convolution(layer: Any, has_relu: bool = False) -> Static:
    rank, padding = len(layer.kernel_size), layer.padding
    settings = {name: getattr(layer, name) for name in ("stride", "dilation", "groups")}
    if layer.transposed:
        function = getattr(F, f"conv_transpose{rank}d")
        settings |= {"padding": padding, "output_padding": layer.output_padding}
        return Static(layer, functools.partial(function, **settings), has_relu)
    function, mode = getattr(F, f"conv{rank}d"), layer.padding_mode

    def convolve(x: Tensor, *weights: Any) -> Tensor:
        if mode == "zeros":
            return function(x, *weights, padding=padding, **settings)
        margins = [size for size in reversed(padding) for _ in range(2)]
        return function(F.pad(x, margins, mode), *weights, **settings)

    return Static(layer, convolve, has_relu)


def _dynamic_linear(layer: Any, has_relu: bool = False) -> Dynamic:
    return Dynamic(layer.weight(), layer.bias(), has_relu or (layer.version or 0) >= 4, has_relu)


def _embedding(layer: Any) -> nn.Module:
    """Looking the rows up unpacks them exactly, whatever their format."""
    return nn.Embedding.from_pretrained(layer(torch.arange(layer.num_embeddings)))


STAND_INS: dict[type, Callable[[Any], nn.Module]] = {
    **dict.fromkeys((quantized.Conv1d, quantized.Conv2d, quantized.Conv3d), _convolution),
    **dict.fromkeys(
        (quantized.ConvTranspose1d, quantized.ConvTranspose2d, quantized.ConvTranspose3d),
        _convolution,
    ),
    **dict.fromkeys(
        (fused.ConvReLU1d, fused.ConvReLU2d, fused.ConvReLU3d),
        functools.partial(_convolution, has_relu=True),
    ),
    **dict.fromkeys((dynamic.GRU, dynamic.LSTM), Recurrent),
    quantized.Embedding: _embedding,
    quantized.Linear: lambda layer: Static(layer, F.linear, has_relu=False),
    fused.LinearReLU: lambda layer: Static(layer, F.linear, has_relu=True),
    dynamic.Linear: _dynamic_linear,
    fused_dynamic.LinearReLU: functools.partial(_dynamic_linear, has_relu=True),
}
