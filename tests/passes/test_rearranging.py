"""Repeats, stacks, chunks, buckets and pads are written as their authors wrote them."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import check
from pytorch_code import check as check_module
from pytorch_code import normal
from torch import nn

TARGETS = "torch", "keras"
COPIES = """(float[N,2,L] x) => (y) <int64[1] at = {{{axis}}}, int64[4] times = {{{times}}},
    int64[3] merged = {{0, 6, -1}}> {{
    a = Unsqueeze(x, at)  b = Expand(a, times)  y = Reshape(b, merged) }}"""
PARTS = """(float[N,L,12] x) => (y) <int64[1] zero = {{0}}, int64[1] six = {{6}},
    int64[1] start = {{{start}}}, int64[1] end = {{{end}}}, int64[1] last = {{-1}}> {{
    b = Slice(x, start, end, last)  a = Slice(x, zero, six, last)  t = Tanh(b)  y = Sub(a, t) }}"""
STACKED = """(float[N,2,2] x, float[N,2,2] z) => (y) <int64[1] at = {{{axis}}},
    int64[3] merged = {{0, 2, 4}}> {{ a = Unsqueeze(x, at)  b = Unsqueeze(z, at)
    both = Concat <axis = {axis}> (a, b)  y = Reshape(both, merged) }}"""
TURNED = """(float[N,4,4,4] x) => (y) <int64[3] flat = {{0, 4, 16}}> {{
    a = Transpose <perm = [{perm}]> (x)  b = Reshape(a, flat)
    y = Transpose <perm = [0,2,1]> (b) }}"""


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("axis", "times"), [(2, "1,1,3,1"), (1, "1,3,1,1")])
def test_each_head_is_repeated_only_where_its_copies_are_neighbours(axis, times, target, tmp_path):
    source = check(COPIES.format(axis=axis, times=times), target, tmp_path).source
    assert ("repeat" in source) == (axis == 2)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("start", "end"), [(6, 12), (5, 11)])
def test_slices_are_chunks_if_they_cover_the_axis(start, end, target, tmp_path):
    source = check(PARTS.format(start=start, end=end), target, tmp_path).source
    assert (".chunk(2" in source or "ops.split(" in source) == (start == 6)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("axis", [1, 2, 3])
def test_a_stack_that_is_merged_with_the_next_axis_is_a_concatenation(axis, target, tmp_path):
    assert ("stack(" in check(STACKED.format(axis=axis), target, tmp_path).source) == (axis != 2)


@pytest.mark.parametrize("perm", ["0,3,1,2", "0,3,2,1", "0,1,3,2"])
def test_transposes_around_a_reshape_go_if_they_undo_each_other(perm, tmp_path):
    operators = check(TURNED.format(perm=perm), "onnx", tmp_path).operators()
    assert ("Transpose" in operators) == (perm != "0,3,1,2")


class RelativeBias(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.bias, self.last = nn.Embedding(16, 2), last

    def forward(self, x):
        positions = torch.arange(x.shape[1])
        offset = positions[None] - positions[:, None]
        n = offset.abs()
        far = 4 + (torch.log(n.float() / 4) / math.log(32 / 4) * 4).long()
        buckets = torch.where(n < 4, n, torch.min(far, torch.full_like(far, self.last)))
        return x.sum() + self.bias((offset > 0).long() * 8 + buckets)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("last", [7, 6])
def test_buckets_of_relative_positions(last, target, tmp_path):
    feeds = [(normal(2, length),) for length in (1, 70)]
    source = check_module(RelativeBias(last), "x:NxL", feeds, tmp_path, target, verify=False).source
    assert ("buckets=8, max_distance=32)" in source) == (last == 7)


class Level(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.mix = nn.ConvTranspose2d(4, 4, 2, stride=2), nn.Conv2d(8, 4, 3, padding=1)

    def forward(self, x, skip):
        x = self.up(x)
        amounts = [0] * 4
        for i in (0, 1):
            if skip.shape[-i - 1] != x.shape[-i - 1]:
                amounts[2 * i + 1] = 1
        return self.mix(torch.cat([skip, F.pad(x, amounts, "replicate")], 1)).relu()


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList(Level() for _ in range(3))

    def forward(self, x):
        skips = []
        for _ in self.levels:
            skips.append(x)
            x = F.max_pool2d(x, 2)
        for level in self.levels:
            x = level(x, skips.pop())
        return x


@pytest.mark.parametrize("target", TARGETS)
def test_a_level_is_padded_by_what_it_lacks_of_its_skip(target, tmp_path):
    feeds = [(normal(1, 4, *size),) for size in ((16, 23), (21, 18), (31, 16))]
    source = check_module(UNet(), "x:Nx4xHxW", feeds, tmp_path, target, verify=False).source
    assert "//" not in source
    assert source.count('mode="replicate"') == 1 or source.count("class PadLike") == 1
