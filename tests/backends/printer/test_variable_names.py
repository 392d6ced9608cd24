"""Variables and constants are named after the source's code, or after their roles."""

import re

import pytest
import torch
from helpers import check
from pytorch_code import check as check_module
from pytorch_code import normal
from torch import nn


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        confidence = self.first(x).sigmoid()
        torch = self.second(x).tanh()  # a name that the generated file needs for itself
        layers = x.exp() * confidence
        return layers * torch + x * confidence + torch + layers


@pytest.mark.parametrize("target", ["torch", "keras"])
def test_the_sources_variables_keep_their_names(target, tmp_path):
    built = check_module(Gated(), "x:Nx4", [(normal(3, 4),)], tmp_path, target)
    assert "confidence = " in built.source


@pytest.mark.parametrize("target", ["torch", "keras"])
def test_many_live_tensors_get_words(target, tmp_path):
    steps = " ".join(f"v{i + 1} = Softmax(v{i})" for i in range(12))
    sums = " ".join(f"s{i} = Mul(s{i + 1}, v{i})" for i in reversed(range(12)))
    text = f"(float[N, 3] v0) => (float[N, 3] s0) {{ {steps} s12 = Exp(v12) {sums} }}"
    assert not re.search(r"\b(x\d+|other)", check(text, target, tmp_path).source)


def test_a_mean_and_a_standard_deviation(tmp_path):
    text = """(float[N, 3] x) => (float[N, 3] y)
    <float[3] const_1 = {0.4, 0.5, 0.6}, float[3] const_2 = {0.2, 0.3, 0.25}> {
        centred = Sub(x, const_1)
        y = Div(centred, const_2)
    }"""
    assert "(x - self.mean) / self.std" in check(text, "torch", tmp_path).source


@pytest.mark.parametrize("target", ["torch", "keras", "torchscript"])
def test_the_lowest_float_has_a_name(target, tmp_path):
    lowest = torch.finfo(torch.float32).min
    text = f"""(bool[N, 3] x) => (float[N, 3] y) <float a = {{0}}, float b = {{{lowest}}}> {{
        y = Where(x, a, b)
    }}"""
    built = check(text, target, tmp_path)
    assert target == "torchscript" or ("finfo" in built.source and "e+38" not in built.source)
