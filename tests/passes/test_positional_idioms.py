"""Rotary embedding, causal masks and rolls become one call, and near misses stay."""

import re

import numpy as np
import pytest
import torch
from helpers import check
from pytorch_code import check as check_module
from pytorch_code import normal

TARGETS = "torch", "keras"
HALVES = """
    (float[N, 2, L, 8] x, float[L, 8] cos, float[L, 8] sin) => (float[N, 2, L, 8] y)
    <int64[1] zero = {{0}}, int64[1] cut = {{{cut}}}, int64[1] end = {{8}}, int64[1] last = {{-1}}>
    {{
        first = Slice(x, zero, cut, last)
        second = Slice(x, cut, end, last)
        negated = Neg({negated})
        turned = Concat<axis = -1>(negated, {kept})
        left = Mul(x, cos)
        right = Mul(sin, turned)
        y = Add(right, left)
    }}"""


class Code(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("cut", "negated", "kept", "is_rotary"),
    [(4, "second", "first", True), (3, "second", "first", False), (4, "first", "second", False)],
)
def test_rotary_halves(cut, negated, kept, is_rotary, target, tmp_path):
    built = check(HALVES.format(cut=cut, negated=negated, kept=kept), target, tmp_path)
    assert ("apply_rotary(" in built.source) == is_rotary


def neighbours(x, angles):
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * angles.cos() + turned * angles.sin()


def half_tables(x, angles):
    (first, second), cos, sin = x.chunk(2, -1), angles[:, :4].cos(), angles[:, :4].sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def unbound_neighbours(x, angles):
    first, second = x.unflatten(-1, (4, 2)).unbind(-1)
    return x * angles.cos() + torch.stack([-second, first], -1).flatten(-2) * angles.sin()


def unbound_halves(x, angles):
    first, second = x.unflatten(-1, (2, 4)).unbind(-2)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def turned_back(x, angles):
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([second, -first], -1) * angles.sin()


def complex_product(x, angles):
    turns = torch.complex(angles[:, :4].cos(), angles[:, :4].sin())
    return torch.view_as_real(turns * torch.view_as_complex(x.unflatten(-1, (4, 2)))).flatten(-2)


def complex_heads(x, angles):
    first, second = x.unflatten(-1, (2, 2, 2)).unbind(-1)
    cos, sin = angles[:, None, :2].cos(), angles[:, None, :2].sin()
    return torch.stack([cos * first - sin * second, first * sin + second * cos], -1).flatten(-2)


def halves_joined_as_neighbours(x, angles):
    first, second = x.unflatten(-1, (2, 4)).unbind(-2)
    return x * angles.cos() + torch.stack([-second, first], -1).flatten(-2) * angles.sin()


def pairs_of_another_tensor(x, angles):
    first, second = x.flip(1).unflatten(-1, (4, 2)).unbind(-1)
    return x * angles.cos() + torch.stack([-second, first], -1).flatten(-2) * angles.sin()


def no_complex_product(x, angles):
    first, second, cos, sin = x[..., ::2], x[..., 1::2], angles[:, :4].cos(), angles[:, :4].sin()
    return torch.stack([first * cos - second * sin, first * cos + second * sin], -1).flatten(-2)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("function", "helpers"),
    [
        (neighbours, ["apply_rotary_pairs"]),
        (half_tables, ["apply_rotary"]),
        (unbound_neighbours, ["apply_rotary_pairs"]),
        (unbound_halves, ["apply_rotary"]),
        (turned_back, ["apply_rotary"]),
        (complex_product, ["apply_rotary_pairs"]),
        (complex_heads, ["apply_rotary_pairs"]),
        (halves_joined_as_neighbours, []),
        (pairs_of_another_tensor, []),
        (no_complex_product, []),
    ],
)
def test_other_forms_of_rotary(function, helpers, target, tmp_path):
    feeds = [(normal(2, 5, 8), normal(5, 8))]
    built = check_module(Code(function), "x:Nx5x8 y:5x8", feeds, tmp_path, target)
    assert re.findall(r"def (apply_rotary\w*)", built.source) == helpers


MASK = """
    (float[N, L] queries, float[N, T] keys) => (bool[L, T] y)
    <int64 zero = {{0}}, int64 one = {{1}}, int64 window = {{3}}, int64[1] axis = {{1}}> {{
        of_queries = Shape(queries)
        of_keys = Shape(keys)
        length = Gather(of_queries, one)
        total = Gather(of_keys, one)
        past = Sub(total, length)
        own = Range(zero, length, one)
        shifted = Add(own, {shift})
        rows = Unsqueeze(shifted, axis)
        columns = Range(zero, total, one)
        causal = {comparison}(columns, rows)
        oldest = Sub(rows, window)
        near = Greater(columns, oldest)
        y = {last}
    }}"""


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("shift", "comparison", "last", "is_raised"),
    [
        ("past", "LessOrEqual", "Identity(causal)", True),
        ("past", "LessOrEqual", "And(near, causal)", True),
        ("past", "Less", "Identity(causal)", False),
        ("one", "LessOrEqual", "Identity(causal)", False),
        ("past", "GreaterOrEqual", "And(near, causal)", False),
    ],
)
def test_causal_masks(shift, comparison, last, is_raised, target, tmp_path):
    text = MASK.format(shift=shift, comparison=comparison, last=last)
    source = check(text, target, tmp_path).source  # with more keys than queries, and with fewer
    assert ("tril(" in source or "causal_mask(" in source) == is_raised


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", ["Nx6x7x2", "NxHxWx2"])
def test_a_roll_is_one_call(shape, target, tmp_path):
    feeds = [(normal(2, 6, 7, 2), normal(2))]
    feeds += [(normal(1, 2, 3, 2), normal(2))] if "H" in shape else []  # less than the shifts
    source = Code(lambda x, y: x.roll((-3, 5), (1, 2)) + y)
    built = check_module(source, f"x:{shape} y:2", feeds, tmp_path, target)
    assert built.source.count("roll(") == 1


@pytest.mark.parametrize("target", TARGETS)
def test_floor_division_of_a_number_that_may_be_negative(target, tmp_path):
    source = Code(lambda x, y: ((x * 9).long() // 4 + y.argsort() // 4).float())
    check_module(source, "x:Nx9 y:9", [(normal(3, 9), normal(9))], tmp_path, target)


def test_a_mask_selects_and_assigns(tmp_path):
    text = """(float[N, 3] x) => (float[N, 3] y) <float zero = {0}> {
        mask = Greater(x, zero)
        found = NonZero(mask)
        places = Transpose(found)
        picked = GatherND(x, places)
        roots = Exp(picked)
        y = ScatterND(x, places, roots)
    }"""
    source = check(text, "torch", tmp_path, verify=True).source
    assert "x[mask]" in source and "nonzero" not in source


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("step", "helper"),
    [
        ("q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", "quantize"),
        ("q, t, o = DynamicQuantizeLinear(x) y = DequantizeLinear(q, t, o)", "quantize_dynamic"),
    ],
)
def test_a_quantiser_is_one_helper(step, helper, target, tmp_path):
    text = f"(float[N, 9] x) => (float[N, 9] y) <float s = {{0.02}}, int8 z = {{-7}}> {{ {step} }}"
    feeds = [{}, {"x": np.zeros((2, 9))}, {"x": np.arange(-9, 9).reshape(2, 9) / 100}]
    assert f"def {helper}(" in check(text, target, tmp_path, feeds, verify=True).source
