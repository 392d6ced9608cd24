"""Passes rely on a fact about the free sizes only if the constraints hold it."""

import numpy as np
import pytest
from helpers import assert_close, build, feed_for, parse, run

import irconv
from irconv.core.constraints import Condition, Constraints


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def assert_right(model, built, feed):
    for got, want in zip(built.runner()(feed)[0], run(model, feed), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("target", ["onnx", "torch"])
def test_axes_of_one_name_may_differ(target, tmp_path):
    model = parse("""(float[N,2,L,L] x, float[N,1] bias) => (float[N,2] y, float[N,1] z)
        <int64[2] axes = {2, 3}, int64[1] one = {1}> {
        size = Shape <start = 2> (x)  count = ReduceProd <keepdims = 0> (size)
        n = Cast <to = 1> (count)  total = ReduceSum <keepdims = 0> (x, axes)  y = Div(total, n)
        rows = Shape <end = 1> (x)  shape = Concat <axis = 0> (rows, one)
        z = Expand(bias, shape) }""")
    built = build(model, target, tmp_path, io_layout="keep")
    assert_right(model, built, {"x": normal(3, 2, 4, 8), "bias": normal(1, 1)})
    shapes = [port.shape for port in built.report.inputs + built.report.outputs]
    assert shapes == [("N", 2, "L", "L"), ("N", 1), ("N", 2), ("N", 1)]
    assert not built.report.conditions


def test_a_condition_on_a_shared_name_is_checked_on_each_axis(tmp_path):
    model = parse("(float[L] a, float[L] b) => (float[T] y) { y = Concat <axis = 0> (a, b) }")
    call = build(model, "torch", tmp_path, assume=["L > 2"]).runner()
    assert call({"a": normal(3), "b": normal(4)})[0][0].shape == (7,)
    with pytest.raises(ValueError, match="L_b > 2"):
        call({"a": normal(3), "b": normal(2)})


PADDED = """(float[N,L] x) => (float[N,T] y) <int64[1] step = {8}, int64[3] none = {0, 0, 0}> {
    size = Shape <start = 1> (x)  rest = Mod(size, step)  lack = Sub(step, rest)
    extra = Mod(lack, step)  pads = Concat <axis = 0> (none, extra)  p = Pad(x, pads)
    y = Relu(p) }"""
CUT = """(float[N,L] x) => (float[N,T] y) <int64[1] a = {0}, int64[1] b = {6}, int64[1] on = {1}> {
    s = Slice(x, a, b, on)  y = Relu(s) }"""
BRANCHING = """(float[N,L] x) => (float[N,L] y) <int64[1] limit = {6}> {
    size = Shape <start = 1> (x)  long = Greater(size, limit)
    y = If(long) <then_branch = a () => (float[N,L] p) { p = Relu(x) },
                  else_branch = b () => (float[N,L] q) { q = Neg(x) }> }"""
SPREAD = """(float[N,L] x, float[N,T] m) => (float[N,L] y) {
    size = Shape(x)  e = Expand(m, size)  y = Relu(e) }"""


@pytest.mark.parametrize(
    ("text", "operator", "enough", "too_little", "length"),
    [
        (PADDED, "Pad", "L % 16 == 0", "L % 4 == 0", 48),
        (CUT, "Slice", "L <= 6", "L <= 7", 6),
        (BRANCHING, "If", "L > 6", "L >= 6", 7),
        (BRANCHING, "If", "L < 7", "L < 8", 6),
        (SPREAD.replace("[N,T]", "[M,T]"), "Expand", "L == T and M == N", "L == T", 3),
    ],
    ids=["pad", "slice", "then", "else", "expand"],
)
def test_passes_use_what_is_assumed(text, operator, enough, too_little, length, tmp_path):
    model = parse(text)
    assert build(model, "onnx", tmp_path / "a", assume=[too_little]).operators()[operator]
    built = build(model, "onnx", tmp_path / "b", assume=[enough])
    assert not built.operators()[operator]
    assert_right(model, built, feed_for(model, {"L": length}))


@pytest.mark.parametrize(
    ("condition", "words"),
    [
        ("__import__('os').getpid() > 0", "is not allowed"),
        ("L ** 2 > 4", "is not allowed"),
        ("L + 1", "not a comparison"),
        ("L % 0 == 0", "divides by zero"),
        ("K > 1", "no free size 'K'"),
        ("L > 5 and L < 3", "no sizes meet"),
    ],
)
def test_a_bad_assumption_is_refused(condition, words, tmp_path):
    with pytest.raises(irconv.UsageError, match=words):
        build(parse(CUT), "onnx", tmp_path, assume=[condition])


def test_the_nearest_allowed_sizes():
    constraints = Constraints([Condition.parse(x) for x in ("H % 32 == 0", "T == H + 5", "N < 3")])
    sizes = constraints.nearest({"H": 70, "T": 70, "N": 9, "W": 11})
    assert sizes == {"H": 64, "T": 69, "N": 2, "W": 11}
    assert constraints.nearest(sizes, also=[Condition.parse("H % 2 == 0").negated()]) is None


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("i = Cast <to = 7> (x)  y = Add(x, i)", "one dtype, and are float and int64"),
        ("y = Gather(x, x)", "input 1 cannot be float"),
    ],
)
def test_wrong_dtypes_stop_an_unverified_build(body, words, tmp_path):
    with pytest.raises(irconv.SourceError, match=words):
        build(parse(f"(float[3] x) => (float[3] y) {{ {body} }}"), "onnx", tmp_path)
