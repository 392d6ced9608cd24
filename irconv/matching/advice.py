"""Describes layers and settings in the terms of the user's framework."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from irconv.core.graph import attribute, is_ranked, kind, required, static_shape
from irconv.core.ops.operators import LINEAR, SILU
from irconv.core.ops.windows import Spread, Window
from irconv.matching import settings
from irconv.matching.layers import BATCH_NORM, DENSE, RECURRENT, SCALE, Layer
from irconv.matching.result import Difference
from irconv.matching.settings import Settings

# By operator or setting: its name in PyTorch, and in Keras.
_OPERATORS = {
    "AveragePool": ("nn.AvgPool{rank}d", "AveragePooling{rank}D"),
    BATCH_NORM: ("nn.BatchNorm{rank}d", "BatchNormalization"),
    "Clip": ("torch.clamp", "keras.ops.clip"),
    "Conv": ("nn.Conv{rank}d", "Conv{rank}D"),
    "ConvTranspose": ("nn.ConvTranspose{rank}d", "Conv{rank}DTranspose"),
    "Elu": ("nn.ELU", "ELU"),
    "Gelu": ("nn.GELU", "keras.activations.gelu"),
    "GlobalAveragePool": ("nn.AdaptiveAvgPool{rank}d(1)", "GlobalAveragePooling{rank}D"),
    "GlobalMaxPool": ("nn.AdaptiveMaxPool{rank}d(1)", "GlobalMaxPooling{rank}D"),
    "GroupNormalization": ("nn.GroupNorm", "GroupNormalization"),
    "GRU": ("nn.GRU", "GRU"),
    "HardSwish": ("nn.Hardswish", 'Activation("hard_silu")'),
    "LayerNormalization": ("nn.LayerNorm", "LayerNormalization"),
    "LeakyRelu": ("nn.LeakyReLU", "LeakyReLU"),
    LINEAR: ("nn.Linear", "Dense"),
    "LogSoftmax": ("nn.LogSoftmax", 'Activation("log_softmax")'),
    "LSTM": ("nn.LSTM", "LSTM"),
    "MaxPool": ("nn.MaxPool{rank}d", "MaxPooling{rank}D"),
    "Pad": ("F.pad", "keras.ops.pad"),
    "PRelu": ("nn.PReLU", "PReLU"),
    "Relu": ("nn.ReLU", "ReLU"),
    "RNN": ("nn.RNN", "SimpleRNN"),
    "Resize": ("nn.Upsample", "UpSampling{rank}D"),
    "Selu": ("nn.SELU", 'Activation("selu")'),
    "Sigmoid": ("nn.Sigmoid", 'Activation("sigmoid")'),
    SILU: ("nn.SiLU", 'Activation("silu")'),
    "Softmax": ("nn.Softmax", "Softmax"),
    "Tanh": ("nn.Tanh", 'Activation("tanh")'),
}
_KEYWORDS = {
    "axis": ("dim", "axis"),
    "dilation": ("dilation", "dilation_rate"),
    "epsilon": ("eps", "epsilon"),
    "fill": ("mode", "mode"),
    "slope": ("negative_slope", "negative_slope"),
    "stride": ("stride", "strides"),
    "window": ("kernel_size", "pool_size"),
}
_NOT_IN_TORCH = ("activation", "recurrent_activation", "reset_after")
_NOT_KEYWORDS = ("amounts", "axes", "bounds", "constant", "size")


class Advice:
    """Words each difference, with the change that removes it, for PyTorch or Keras."""

    def __init__(self, framework: str) -> None:
        self.is_keras = framework == "keras"

    def name(self, node: ir.Node, operator: str | None = None) -> str:
        """The operator's name in the user's framework."""
        own, found = settings.summary(node)
        if found.get("bounds") == (0, 6):
            return "ReLU(max_value=6)" if self.is_keras else "nn.ReLU6"
        rank = len(static_shape(required(node)) or static_shape(node.outputs[0]) or ()) - 2
        names = _OPERATORS.get(operator or own)
        return names[self.is_keras].format(rank=max(rank, 1)) if names else node.op_type

    def operator(self, node: ir.Node, epsilon: float | None = None) -> str:
        """The name with its settings. With `epsilon`, the node is a spelled-out BatchNorm."""
        if epsilon is not None:
            return f"{self.name(node, BATCH_NORM)} (epsilon {epsilon})"
        found = settings.summary(node)[1]
        if not found or found.get("bounds") == (0, 6):
            return self.name(node)
        return f"{self.name(node)} ({', '.join(f'{k} {shown(k, x)}' for k, x in found.items())})"

    def layer(self, layer: Layer) -> str:
        assert layer.node is not None
        return f"{self.operator(layer.node, layer.epsilon)} {size_of(layer)}"

    def weight(self, layer: Layer, role: str) -> str:
        """How to give the user's layer a bias or a scale."""
        if layer.family != SCALE:
            return f"Set {'use_bias' if self.is_keras else 'bias'}=True."
        if not layer.is_stock:
            return "Add one."
        if self.is_keras:
            return f"Set {'scale' if role == 'scale' else 'center'}=True."
        if "Layer" in layer.kind:
            return f"Set {'elementwise_affine' if role == 'scale' else 'bias'}=True."
        return "Set affine=True."

    def differences(
        self, name: str, own: Settings, wanted: Settings, theirs: ir.Node
    ) -> list[Difference]:
        """Compare the user's settings with those of the source's node, `theirs`."""
        found = []
        for setting, (a, b) in settings.differences(own, wanted).items():
            fact = f"got {setting} {shown(setting, a)}, expected {shown(setting, b)}"
            found.append(Difference([name], setting, f"{fact}. {self._change(setting, b, theirs)}"))
        return found

    def _change(self, setting: str, wanted: Any, theirs: ir.Node) -> str:
        if setting == "padding":
            return self._crop(theirs) if kind(theirs) == "ConvTranspose" else self._pad(theirs)
        if kind(theirs) == "Resize" and setting != "size":
            return self._resize(theirs)
        if setting in _NOT_IN_TORCH and not self.is_keras:
            return "PyTorch's layer lacks that setting: `irconv build` writes code that has it."
        if setting in _NOT_KEYWORDS:
            return f"Change it to {shown(setting, wanted)}."
        if setting == "approximate" and self.is_keras:
            wanted = wanted == "tanh"
        if setting == "axis":
            shape = static_shape(theirs.outputs[0])
            return f"Take it over axis {wanted} of {shape}, counting with channels first."
        return f"Set {_KEYWORDS.get(setting, (setting, setting))[self.is_keras]}={wanted!r}."

    def _pad(self, node: ir.Node) -> str:
        window = Window.of(node)
        pairs = window.reach or ()
        if self.is_keras:
            if window.is_same or not any(map(any, pairs)):
                return f'Set padding="{"same" if any(map(any, pairs)) else "valid"}".'
            amounts = pairs if window.rank > 1 else pairs[0]
            return f'Set padding="valid", and put ZeroPadding{window.rank}D({amounts}) before it.'
        stated = window.pads or ()
        if all(before == after for before, after in stated):
            amount = settings.uniform(tuple(before for before, _ in stated))
            return f"Set padding={amount}{', ceil_mode=True' if any(window.overhang) else ''}."
        flat = tuple(amount for pair in reversed(pairs) for amount in pair)
        if kind(node) == "MaxPool":
            return f"Set padding=0, and pad before it with F.pad(x, {flat}, value=-math.inf)."
        return f"Set padding=0, and pad before it with nn.ZeroPad{window.rank}d({flat}) alone."

    def _crop(self, node: ir.Node) -> str:
        spread = Spread.of(node)
        crops = spread.crops or ()
        if self.is_keras and spread.is_same:
            return 'Set padding="same".'
        if not self.is_keras and all(before >= after for before, after in crops):
            amounts = zip(*((a, a - b) for a, b in crops), strict=True)
            return "Set padding={}, output_padding={}.".format(*map(settings.uniform, amounts))
        none = '"valid"' if self.is_keras else "0"
        return f"Set padding={none}, and crop its result by {shown('padding', crops)}."

    def _resize(self, node: ir.Node) -> str:
        found = settings.of(node)
        mode, coordinates = found.get("resize mode"), found.get("resize alignment")
        rank = len(static_shape(node.outputs[0]) or ()) - 2 if is_ranked(node) else 2
        name = {
            "linear": {1: "", 2: "bi", 3: "tri"}.get(rank, "") + "linear",
            "cubic": "bicubic",
        }.get(str(mode), mode)
        if mode == "nearest" and found["pixel choice"] != "asymmetric, floor":
            is_exact = found["pixel choice"] == "half_pixel, round_prefer_ceil"
            name = ("nearest" if self.is_keras else "nearest-exact") if is_exact else None
        known = (None, "half_pixel") if self.is_keras else (None, "half_pixel", "align_corners")
        if name is None or coordinates not in known:
            return "The stock layer cannot resize so: `irconv build` writes code that does."
        if self.is_keras:
            return f'Set interpolation="{name}".'
        corners = f", align_corners={coordinates == 'align_corners'}" if coordinates else ""
        return f'Set mode="{name}"{corners}.'


def shown(setting: str, item: Any) -> str:
    """A setting's value as messages print it."""
    if setting not in ("padding", "amounts") or not isinstance(item, tuple):
        return str(item)
    sides = [str(a) if a == b else f"{a} before and {b} after" for a, b in item]
    return sides[0] if len(set(sides)) == 1 else f"({', '.join(sides)})"


def size_of(layer: Layer) -> str:
    """A phrase such as "from 3 to 8 features with a kernel of size 3 x 3"."""
    shape = layer.main.array.shape
    if layer.node is not None and layer.family in RECURRENT:
        return f"from {shape[1]} to {layer.parts['recurrent kernel'].array.shape[1]} features"
    if layer.node is None or layer.family not in (DENSE, "ConvTranspose"):
        return (
            f"of {' x '.join(map(str, shape))} weights" if shape[1:] else f"of {shape[0]} features"
        )
    sizes = shape[0], shape[1] * attribute(layer.node, "group", 1)
    inputs, outputs = sizes[::-1] if layer.family == DENSE else sizes
    kernel = " x ".join(map(str, (static_shape(required(layer.node, 1)) or ())[2:]))
    groups = attribute(layer.node, "group", 1)
    details = f" with a kernel of size {kernel}" if kernel else ""
    details += f" in {groups} groups" if groups > 1 else ""
    return f"from {inputs} to {outputs} features{details}"
