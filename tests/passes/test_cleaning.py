import numpy as np
import pytest
from helpers import build, check, parse

import irconv


def operators(text, folder, **options):
    return [node.op_type for node in check(text, "onnx", folder, **options).graph.node]


@pytest.mark.parametrize(("second", "left"), [("0,2,1,3", 0), ("2,0,1,3", 2)])
def test_transposes_cancel_across_an_added_axis(tmp_path, second, left):
    text = f"""(float[N,3,L] x) => (float[] y) <int64[1] last = {{3}}> {{
        t = Transpose <perm = [0,2,1]> (x)  u = Unsqueeze(t, last)
        y = Transpose <perm = [{second}]> (u) }}"""
    assert check(text, "onnx", tmp_path).operators()["Transpose"] == left


def test_constants_and_fixed_shapes_fold(tmp_path):
    text = """(float[2,3] x) => (float[2,3] y) <float[3,3] w> {
        s = Shape(x)  n = ReduceProd(s)  f = Cast <to = 1> (n)  t = Transpose(w)  e = Exp(t)
        r = ReduceSum <keepdims = 0> (e)  k = Mul(r, f)  y = Add(x, k) }"""
    assert operators(text, tmp_path) == ["Add"]


@pytest.mark.parametrize(("over", "left"), [("2, 3", 0), ("1, 2", 0), ("0, 3", 1)])
def test_a_reduction_drops_the_axes_that_a_flatten_would(tmp_path, over, left):
    text = f"""(float[N,3,4,4] x) => (float[] y) <int64[2] over = {{{over}}}> {{
        m = ReduceMean(x, over)  y = Flatten(m) }}"""
    assert check(text, "onnx", tmp_path).operators()["Flatten"] == left


def test_a_huge_constant_is_left_to_run_time(tmp_path):
    text = """(float[2] x) => (float[2] y) <int64[2] size = {100000, 100000}> {
        big = ConstantOfShape(size)  total = ReduceSum <keepdims = 0> (big)  y = Add(x, total) }"""
    assert build(parse(text), "onnx", tmp_path).operators()["ConstantOfShape"] == 1


def test_an_if_on_a_fixed_size_becomes_its_branch(tmp_path):
    text = """(float[N,4] x) => (float[N,4] y) <int64 one = {1}, int64 four = {4}> {
        s = Shape(x)  width = Gather(s, one)  wide = Equal(width, four)
        y = If(wide) <then_branch = a () => (float[N,4] t) { t = Tanh(x) },
                      else_branch = b () => (float[N,4] e) { e = Neg(x) }> }"""
    assert operators(text, tmp_path) == ["Tanh"]


def test_idle_dead_and_repeated_nodes_go(tmp_path):
    text = """(float[N,3,4] x) => (float[N,3,4] y) <float one = {1}> {
        i = Identity(x)  d = Dropout(i)  c = Cast <to = 1> (d)  m = Mul(c, one)  unused = Exp(m)
        t = Transpose <perm = [1,2,0]> (m)  u = Transpose <perm = [2,0,1]> (t)
        a = Sin(u)  b = Sin(x)  y = Add(a, b) }"""
    assert operators(text, tmp_path) == ["Sin", "Add"]


def test_two_random_draws_stay_two(tmp_path):
    text = """(float[9] x) => (float[9] y) {
        a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b) }"""
    assert build(parse(text), "onnx", tmp_path).operators()["RandomNormalLike"] == 2


@pytest.mark.parametrize(("rest", "expected"), [("{-1}", ["Flatten"]), ("{4, -1}", ["Reshape"])])
def test_shape_arithmetic_goes_and_only_a_flatten_becomes_one(tmp_path, rest, expected):
    text = f"""(float[N,2,4,5] x) => (float[] y) <int64[{rest.count(",") + 1}] rest = {rest}> {{
        n = Shape <end = 1> (x)  s = Concat <axis = 0> (n, rest)  y = Reshape(x, s) }}"""
    assert operators(text, tmp_path) == expected


def test_a_reshape_that_merges_the_batch_is_no_flatten(tmp_path):
    text = "(float[N,2,4,5] x) => (float[M,20] y) <int64[2] s = {-1, 20}> { y = Reshape(x, s) }"
    assert operators(text, tmp_path) == ["Reshape"]


@pytest.mark.parametrize("target", ["onnx", "torch"])
def test_two_free_sizes_that_broadcast_are_not_taken_to_be_equal(tmp_path, target):
    text = """(float[A,4] x, float[B,4] z) => (float[C,4] y) {
        sum = Add(x, z)  s = Shape(sum)  y = Expand(x, s) }"""
    feed = {"x": np.ones((1, 4)), "z": np.ones((5, 4))}
    check(text, target, tmp_path, feeds=[feed])


def test_a_slice_of_a_free_axis_may_be_shorter_than_its_end(tmp_path):
    text = """(float[L] x) => (int64[1] y) <int64[1] start = {0}, int64[1] end = {6}> {
        cut = Slice(x, start, end)  y = Shape(cut) }"""
    assert "Shape" in operators(text, tmp_path)


def test_passes_can_be_chosen_and_skipped(tmp_path):
    text = """(float[1,2,4,4] x) => (float[1,2,4,4] y) <float[2,2,1,1] w, float[2,1,1] k> {
        i = Identity(x)  c = Conv(i, w)  y = Mul(c, k) }"""
    assert operators(text, tmp_path) == ["Conv"]
    assert operators(text, tmp_path, skip_passes=["fold-batchnorm"]) == ["Conv", "Mul"]
    assert operators(text, tmp_path, passes=["fold-batchnorm"]) == ["Identity", "Conv"]
    with pytest.raises(irconv.UsageError, match="Did you mean 'fuse-pad'"):
        operators(text, tmp_path, skip_passes=["fuse-pads"])
    with pytest.raises(irconv.UsageError, match="cannot be skipped"):
        operators(text, tmp_path, skip_passes=["legalise"])


@pytest.mark.parametrize("target", ["torch", "keras", "tf"])
def test_a_build_needs_no_optional_pass(tmp_path, target):
    text = """(float[N,2,4,4] x) => (float[N,3] y)
        <float[2,2,3,3] w, float[3,8] m, int64[1] rest = {-1}> {
        c = Conv(x, w)  d = Dropout(c)  e = CastLike(d, x)  n = Shape <end = 1> (e)
        s = Concat <axis = 0> (n, rest)  f = Reshape(e, s)  y = Gemm <transB = 1> (f, m) }"""
    check(text, target, tmp_path, passes=[])


def test_fills_that_print_alike_are_not_one(tmp_path):
    text = """(double[N,3] x) => (bool[] y) { s = Shape(x)
        a = ConstantOfShape <value = double[1] {1.0000000001}> (s)
        b = ConstantOfShape <value = double[1] {1.0000000002}> (s)  y = Less(a, b) }"""
    check(text, "onnx", tmp_path)


@pytest.mark.parametrize(
    ("step", "fill", "like", "stays"),
    [("Add", 0, "x", 0), ("Mul", 1, "x", 0), ("Add", 1, "x", 1), ("Add", 0, "wide", 1)],
)
def test_a_neutral_tensor_of_the_same_shape_is_not_made(tmp_path, step, fill, like, stays):
    text = f"""(float[N,1] x, float[N,L] wide) => (float[] y) {{
        s = Shape({like})  c = ConstantOfShape <value = float[1] {{{fill}}}> (s)
        r = Relu(x)  y = {step}(c, r) }}"""
    assert operators(text, tmp_path).count(step) == stays


@pytest.mark.parametrize("axis", [2, 1])
def test_a_softmax_needs_no_shift_by_its_own_largest_score(axis, tmp_path):
    text = f"""(float[N,4,4] x) => (y) <int64[1] along = {{{axis}}}> {{
        top = ReduceMax(x, along)  shifted = Sub(x, top)  y = Softmax(shifted) }}"""
    assert ("Sub" in check(text, "onnx", tmp_path).operators()) == (axis == 1)
