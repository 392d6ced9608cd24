"""Values on which a framework's nearest function gives another result than ONNX's operator."""

import os

import numpy as np
import pytest
from helpers import assert_close, build, parse, run

TARGETS = ["torch", "keras", "tf"]
BIG = 2**53 + 1
NEEDS_MXNET = pytest.mark.skipif(
    not os.environ.get("IRCONV_MXNET_PYTHON"), reason="IRCONV_MXNET_PYTHON is not set"
)


def results(text, target, folder, **feed):
    return build(parse(text), target, folder).runner()(feed)[0]


def assert_as_onnxruntime(text, target, folder, **feed):
    for got, want in zip(
        results(text, target, folder, **feed), run(parse(text), feed), strict=True
    ):
        assert_close(got, want)


@pytest.mark.parametrize("target", TARGETS)
def test_no_integer_goes_through_a_float(target, tmp_path):
    text = f"""(int64[N,2] x) => (clipped, mean, product, summed, padded, power)
        <int64 low = {{0}}, int64 big = {{{BIG}}}, int64[1] axis = {{1}}, int64[2,1] w = {{1, 2}},
         int64[4] pads = {{0, 0, 0, 1}}, float one = {{1}}> {{
        clipped = Clip(x, low, big)  mean = ReduceMean(x, axis)  product = MatMul(x, w)
        summed = Einsum <equation = "ij,jk->"> (x, w)  padded = Pad(x, pads, big)
        power = Pow(x, one) }}"""
    got = results(text, target, tmp_path, x=np.array([[BIG + 4, BIG]]))
    want = [[BIG, BIG]], [[BIG + 2]], [[3 * BIG + 4]], 3 * BIG + 4, [[BIG + 4, BIG, BIG]]
    assert [y.tolist() for y in got] == [*want, [[BIG + 4, BIG]]]


@NEEDS_MXNET
def test_gluon_keeps_large_integers(tmp_path):
    text = f"""(int64[N] x, float[N,L] scores) => (rest, shifted, best)
        <int64 by = {{-7}}, int64 big = {{{BIG}}}> {{
        rest = Mod(x, by)  shifted = Sub(x, big)
        best = ArgMax <axis = 1, keepdims = 0> (scores) }}"""
    x, scores = np.array([BIG, -BIG]), np.float32([[0, 2, 2], [1, 1, 1]])
    got = results(text, "gluon", tmp_path, x=x, scores=scores)
    assert [y.tolist() for y in got] == [[BIG % -7, -BIG % -7], [0, -2 * BIG], [1, 0]]


@pytest.mark.parametrize("target", ["keras", "tf", "tflite"])
def test_a_fully_masked_row_gives_what_the_source_gives(target, tmp_path):
    text = """(float[N,L,4] x, bool[N,L,L] seen) => (shares, y)
        <float lowest = {-inf}, float zero = {0}> {
        k = Transpose <perm = [0,2,1]> (x)  scores = MatMul(x, k)  bias = Where(seen, zero, lowest)
        masked = Add(scores, bias)  weights = Softmax(masked)  none = IsNaN(weights)
        guarded = Where(none, zero, weights)  y = MatMul(guarded, x)
        shares = Softmax(bias) }"""
    x = np.random.default_rng(0).normal(size=(1, 3, 4)).astype(np.float32)
    assert_as_onnxruntime(text, target, tmp_path, x=x, seen=np.tri(3, k=-1, dtype=bool)[None])


def test_tflite_takes_remainders_with_the_sign_of_the_dividend(tmp_path):
    text = "(float[6] x, float[6] by) => (y) { y = Mod <fmod = 1> (x, by) }"
    x, by = np.float32([[1e9, -1e9, -7.5, 7.5, -6, 0], [3, 3, -2, -2, 3, 5]])
    assert results(text, "tflite", tmp_path, x=x, by=by)[0].tolist() == np.fmod(x, by).tolist()


def test_tflite_keeps_infinities_and_large_values(tmp_path):
    text = """(float[4] x, int64[3,1] places) => (soft, infinite, root, put, added)
        <float power = {-0.5}, float[3] new = {5, 5, 7}> {
        soft = Softplus(x)  infinite = IsInf(x)  size = Abs(x)  root = Pow(size, power)
        put = ScatterND(x, places, new)  added = ScatterND <reduction = "add"> (x, places, new) }"""
    feed = {"x": np.float32([0, 100, 4, -np.inf]), "places": np.array([[1], [1], [-1]])}
    assert_as_onnxruntime(text, "tflite", tmp_path, **feed)


@pytest.mark.parametrize("target", ["keras", "tf"])
def test_a_norm_over_a_large_map(target, tmp_path):
    text = """(float[1,2,1500,1500] x) => (y) <float[2] one = {1, 1}, float[2] zero = {0, 0},
        float[2,1,1,1] w = {1, 1}> {
        c = Conv <group = 2> (x, w)  y = InstanceNormalization(c, one, zero) }"""
    x = np.random.default_rng(0).standard_normal((1, 2, 1500, 1500), np.float32).clip(0) + 0.3
    wide = x.astype(np.float64)
    want = (wide - wide.mean((2, 3), keepdims=True)) / np.sqrt(wide.var((2, 3)) + 1e-5)[
        ..., None, None
    ]
    assert_close(results(text, target, tmp_path, x=x)[0], want.astype(np.float32))
