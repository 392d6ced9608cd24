"""Passes and lowerings keep the source's gradients. The sweeps cover more."""

import math

import pytest
import torch
import torch.nn.functional as F
from gradient_cases import build, differences, keras_source, torch_source
from keras import layers, ops
from torch import nn

import irconv

TARGETS = "torch", "keras"


def attend(x, y, factor, masked):
    """Some queries see no key."""
    q, k, v = (z.tanh().mul(factor).reshape(1, 2, 6, 4) for z in (x, y, x + y))
    return masked(q @ k.mT, (y[:, :6] <= 0) | (y[:, :1] <= 0)).softmax(-1) @ v


def fused(x, y):
    q = x.tanh().reshape(1, 2, 6, 4)
    return F.scaled_dot_product_attention(q, q, q, torch.where(y[:, :1] > 0, y[:, :6], -math.inf))


KINKS = {
    "normalize": lambda x, y: F.normalize(x),
    "std": lambda x, y: x.std(1),
    "norm_3": lambda x, y: x.norm(3, 1),
    "root_of_relu": lambda x, y: x.relu().sqrt(),
    "clamp": lambda x, y: x.clamp(0, 6),
    "relu6": lambda x, y: F.relu6(x),
    "hardtanh": lambda x, y: F.hardtanh(x),
    "maximum": torch.maximum,
    "clamp_tensor": lambda x, y: x.clamp(min=y),
    "max": lambda x, y: x.max(1).values,
    "amax": lambda x, y: x.amax(1),
    "atan2": torch.atan2,
    "xlogy": lambda x, y: torch.xlogy(x, y.abs()),
    "powers": lambda x, y: x.tanh() ** torch.arange(8),
    "filled": lambda x, y: attend(x, y, 1.1, lambda scores, shut: scores.masked_fill(shut, -1e9)),
    "added": lambda x, y: attend(x, y, 1.2, lambda scores, shut: scores + shut * -1e9),
    "fused": fused,
}


@pytest.mark.parametrize("target", TARGETS)
def test_pytorch_gradients_at_zeros_ties_and_masked_rows(target, tmp_path):
    source = torch_source(KINKS)
    built, text = build(source, target, tmp_path)
    assert not differences(KINKS, source, built)
    assert target == "keras" or ("vector_norm(x, " in text and "F.hardtanh(x, " in text)


@pytest.mark.parametrize("target", TARGETS)
def test_keras_gradients_at_zeros_ties_and_masked_rows(target, tmp_path):
    def attention(x, y):
        heads = ops.reshape(ops.tanh(x), (1, 6, 2, 4))
        mask = ops.reshape(ops.logical_and(y[:, :6] > 0, y[:, :1] > 0), (1, 1, 6, 6))
        return ops.dot_product_attention(heads, heads, heads, mask=mask)

    cases = {
        "unit": lambda x, y: layers.UnitNormalization()(x),
        "capped": lambda x, y: layers.ReLU(1.0)(x),
        "clip": lambda x, y: ops.clip(x, 0, 6),
        "maximum": ops.maximum,
        "number_first": lambda x, y: ops.maximum(0.0, x),
        "log1p": lambda x, y: ops.log1p(x * x),
        "divide_no_nan": ops.divide_no_nan,
        "attention": attention,
    }
    source = keras_source(cases)
    assert not differences(cases, source, build(source, target, tmp_path)[0])


def image(x):
    return x.reshape(2, 2, 3, 4)


def standardised(x, epsilon, mean=lambda mean: mean):
    centre = x.mean(1, keepdim=True)
    return (x - centre) / ((x - mean(centre)).pow(2).mean(1, keepdim=True) + epsilon).sqrt()


def softmax(x):
    powers = (x - x.amax(1, keepdim=True).detach()).exp()
    return powers / powers.sum(1, keepdim=True)


# Each number is the one with which a pass would drop the weight, or take it into an operator.
NUMBERS = {"zero": 0.0, "one": 1.0, "share": 0.5, "two": 2.0, "eight": 8.0, "small": 1e-5}
WEIGHTS = {
    "neutral": lambda x, y, m: (x * m.one + m.zero) ** 3,
    "temperature": lambda x, y, m: attend(x, y, 1, lambda scores, shut: scores * m.share),
    "epsilon": lambda x, y, m: standardised(x, m.small),
    "gain": lambda x, y, m: F.layer_norm(x, [8]) * m.ones + m.zeros,
    "group_gain": lambda x, y, m: F.group_norm(image(x), 1) * m.ones[:2, None, None],
    "gelu": lambda x, y, m: m.share * x * (1 + torch.erf(x / math.sqrt(2))),
    "swish": lambda x, y, m: x * torch.sigmoid(m.one * x),
    "mean": lambda x, y, m: x.sum(1) / m.eight,
    "exponent": lambda x, y, m: x.abs() ** m.two,
    "bounds": lambda x, y, m: x.clamp(m.zero, m.one) + x.relu().minimum(m.share),
    "fill": lambda x, y, m: torch.where(y > 0, x, m.zero),
    "bias_of_zeros": lambda x, y, m: attend(x, y, 1.1, lambda scores, shut: scores + m.bias),
    "times_zero": lambda x, y, m: x * m.zeros,
    "both_ways": lambda x, y, m: (x @ m.matrix.T).tanh() @ m.matrix,
    "two_layouts": lambda x, y, m: m.conv(image(x)).mul(m.map).sum() + (image(y) * m.map).sum(),
    "flattened": lambda x, y, m: m.head(m.conv(image(y)).flatten(1)) + m.head(x.reshape(2, 24)),
    "softmax": lambda x, y, m: softmax(x * m.two) * y,
    "variance": lambda x, y, m: standardised(y * m.ones, 1e-3, torch.Tensor.detach),
}


@pytest.mark.parametrize("target", TARGETS)
def test_no_rewrite_rests_on_a_weight_or_copies_it(target, tmp_path):
    torch.manual_seed(0)
    tensors = {name: torch.tensor(number) for name, number in NUMBERS.items()}
    tensors |= {"ones": torch.ones(8), "zeros": torch.zeros(8), "bias": torch.zeros(6, 6)}
    tensors |= {"matrix": torch.randn(5, 8), "map": torch.randn(2, 3, 4)}
    weights = {name: nn.Parameter(tensor) for name, tensor in tensors.items()}
    source = torch_source(WEIGHTS, **weights, conv=nn.Conv2d(2, 2, 1), head=nn.Linear(24, 3))
    built, text = build(source, target, tmp_path)
    assert not differences(WEIGHTS, source, built, ["ordinary"], of_weights=True)
    # A stopped gradient that changes nothing does not hide the softmax or the norm.
    assert "detach" not in text and "stop_gradient" not in text


def test_layout_sees_past_training_operators_and_kinks(tmp_path):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 2, 1)
            self.dropout = nn.Dropout2d(0.2)

        def forward(self, x):
            x = self.dropout(F.hardtanh(self.first(x)))
            gate = x.max(1, keepdim=True).values + x.std(1, keepdim=True)
            return self.second(torch.maximum(F.normalize(x), x.detach() * gate))

    options = {"inputs": ["x:Nx3xHxW"], "trainable": True, "verify": False}
    folder = irconv.build(Gated(), "keras", tmp_path / "built", **options).folder
    text = (folder / "model.py").read_text()
    assert "SpatialDropout2D" in text and "stop_gradient" in text
    assert "transpose" not in text and "Permute" not in text
