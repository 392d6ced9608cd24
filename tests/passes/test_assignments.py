"""Assignments to slices and indices need no grid of indices, and keep their values at each size."""

import numpy as np
import pytest
import torch
from decoders import loaded
from helpers import check
from pytorch_code import check as check_module
from pytorch_code import normal
from pytorch_training import net

TARGETS = "torch", "keras", "tf"
END = 2**63 - 1
COLUMN = """
    (float[2, 5] x, float[2, 1] u) => (float[2, 5] y)
    <int64[2, 1, 2] places = {{0, {0}, 1, {1}}}> {{ y = ScatterND(x, places, u) }}"""
ROWS = """
    (float[L, 3] x) => (float[L, 3] y)
    <int64 zero = {{0}}, int64 one = {{1}}, int64[1] first = {{0}}, int64[1] last = {{1}},
     int64[1] start = {{{}}}, int64[1] end = {{{}}}, int64[1] step = {{{}}}> {{
        shape = Shape(x)
        length = Gather(shape, zero)
        size = Shape<end = 1>(x)
        less = Sub(size, last)
        rows = Range(zero, length, one)
        chosen = Slice(rows, start, {end}, first, step)
        places = Unsqueeze(chosen, last)
        old = Slice(x, start, {end}, first, step)
        new = Exp(old)
        y = ScatterND(x, places, new)
    }}"""


@pytest.mark.parametrize("columns", [(0, 0), (2, 2), (4, 4), (-1, -1), (1, 3)])
def test_an_assigned_column_needs_no_indices(columns, tmp_path):
    source = check(COLUMN.format(*columns), "torch", tmp_path).source
    assert ("index_put" not in source) == (columns[0] == columns[1] >= 0)


@pytest.mark.parametrize("target", ["torch", "keras"])
@pytest.mark.parametrize(
    ("start", "end", "step"),
    [
        *[(0, END, 1), (0, 2, 1), (2, END, 1), (1, 3, 1), (-3, -1, 1)],
        *[(2, -2, 1), (-2, 3, 1), (2, "less", 1), (1, END, 2)],  # the end may lie before the start
    ],
)
def test_a_slice_of_a_free_axis(start, end, step, target, tmp_path):
    text = ROWS.format(
        start, 0 if end == "less" else end, step, end=end if end == "less" else "end"
    )
    feeds = [{"x": normal(length, 3).numpy()} for length in (1, 2, 3, 4, 7)]
    source = check(text, target, tmp_path, feeds).source
    assert ("index_put" in source or "scatter" in source.lower()) == (step != 1)


def corners(self, x):
    y = x.clone()
    y[..., 0] = x[..., 0] - x[..., 2]
    y[..., -1] = 1.0
    y[..., 1:3] = x[..., :2] * 2
    y[:, 1:] = y[:, :-1] + 1
    return y


@pytest.mark.parametrize("target", TARGETS)
def test_assignments_in_pytorch_code(target, tmp_path):
    feeds = [(normal(2, 5, 4),), (normal(1, 2, 4),)]
    built = check_module(net(corners), "x:NxLx4", feeds, tmp_path, target)
    if target != "tf":
        assert not any(word in built.source for word in ("arange", "cumsum", "transpose"))


def recurrence(self, x):
    out, h, before = torch.zeros_like(x), x[:, 0], -x[:, 0]
    for t in range(x.shape[1]):
        h, before = torch.tanh(h + x[:, t] * before), h
        out[:, t] = h
    return out + before[:, None]


def test_a_loop_fills_its_result(tmp_path):
    feeds = [(normal(2, 5, 4),), (normal(1, 1, 4),)]
    source = check_module(net(recurrence), "x:NxLx4", feeds, tmp_path).source
    assert "dim=1, index=i)" in source and "arange" not in source


def test_a_filled_result_has_the_dtype_of_the_module(tmp_path):
    source, x = net(recurrence), normal(2, 5, 4).half()
    model = loaded(check_module(source, "x:NxLx4", [], tmp_path))
    torch.testing.assert_close(model.half()(x), source(x))


def one_column(self, x):
    y = x.clone()
    y[:, 1] = -x[:, 0]
    return y


def test_sliding_windows_are_assigned_one_by_one(tmp_path):
    model = loaded(check_module(net(one_column), "x:Nx4", [], tmp_path))
    windows = torch.arange(1.0, 7.0).unfold(0, 4, 1)
    assert model(windows).tolist() == [[1, -1, 3, 4], [2, -2, 4, 5], [3, -3, 5, 6]]


STATE = """
    (float[3] x, float[3] w, int64 n) => (float[3] p, float[3] q, float[?, 3] all) {{
        p, q, all = Loop<body = step (int64 i, bool on, float[3] a, float[3] b)
            => (bool still, float[3] c, float[3] d, float[3] e) {{ still = Identity(on) {} }}
        >(n, "", x, w)
    }}"""


@pytest.mark.parametrize(
    "step",
    [
        "c = Sin(a) d = Add(b, c) e = Neg(d)",
        "c = Sin(a) d = Add(b, a) e = Mul(c, d)",  # reads the old value after the new one is made
        "c = Sin(b) d = Cos(a) e = Mul(c, d)",
        "c = Sin(a) d = Identity(a) e = Mul(c, b)",
        "c = Sub(a, b) d = Identity(c) e = Neg(c)",
        "c = Sin(a) d = Cos(b) e = Identity(a)",
        """c = Sin(a) d = Cos(b) e = Neg(a)
        unused = Loop<body = inner (int64 j, bool go, float[3] f) => (bool more, float[3] g)
            { more = Identity(go) g = Cos(f) }>(n, "", a)""",
        "t = Mul(a, b) u = Add(t, t) c = Mul(u, u) d = Sin(c) e = Sub(c, d)",
    ],
)
def test_a_loop_overwrites_its_state_only_after_the_last_read(step, tmp_path):
    check(STATE.format(step), "torch", tmp_path, [{"n": np.array(3)}])


SCATTER = """
    (float[N, 4] x, {0}[N, 3] places, float[N, 3] u) => (float[N, 4] y)
    {{ y = ScatterElements<axis = -1, reduction = "{1}">(x, places, u) }}"""


@pytest.mark.parametrize("element", ["int32", "int64"])
@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_a_scatter_is_one_call(element, reduction, tmp_path):
    places = [[0, -1, 2], [-4, 1, 3 if reduction == "none" else 1]]
    feeds = [{"x": normal(2, 4).numpy(), "places": np.array(places), "u": normal(2, 3).numpy()}]
    assert "x.scatter" in check(SCATTER.format(element, reduction), "torch", tmp_path, feeds).source
