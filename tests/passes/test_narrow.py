"""`--precision` on ONNX sources: what is narrowed, what stays wide and what is refused."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import build, feed_for, parse, run

import irconv

HALVES = ["float16", "bfloat16"]
ATTENTION = """(float[N,L,4] x, int64[N,L] mask) => (float[N,L,4] y)
    <float[4,4] w, float fill = {%s}, float one = {1}, int64[1] second = {1}> {
    seen = Cast <to = 1> (mask)  hidden = Sub(one, seen)  low = Mul(hidden, fill)
    bias = Unsqueeze(low, second)
    q = MatMul(x, w)  k = Transpose <perm = [0,2,1]> (x)  scores = MatMul(q, k)
    masked = Add(scores, bias)  p = Softmax(masked)  y = MatMul(p, x) }"""


def narrowed(text, precision, folder, **given):
    """The build, and its outputs in float32 beside those of the source in onnxruntime."""
    model = parse(text)
    built, feed = build(model, "onnx", folder, precision=precision), feed_for(model, **given)
    onnx.checker.check_model(built.folder / "model.onnx", full_check=True)
    cast = {port.name: feed[port.name].astype(port.dtype) for port in built.report.inputs}
    return built, [np.float32(y) for y in built.runner()(cast)[0]], run(model, feed)


def dtypes_of(ports):
    return [port.dtype for port in ports]


@pytest.mark.parametrize("precision", HALVES)
def test_weights_and_float_ports_take_the_dtype(tmp_path, precision):
    text = """(float[N,3,H,W] x) => (float[] y) <float[4,3,3,3] w, float[4] s = {1,1,2,2}> {
        c = Conv(x, w)  y = Resize(c, , s) }"""
    built, (got,), (want,) = narrowed(text, precision, tmp_path)
    assert dtypes_of([*built.report.inputs, *built.report.outputs]) == [precision] * 2
    (weight,) = (x for x in built.graph.initializer if len(x.dims) == 4)
    assert onnx.numpy_helper.to_array(weight).dtype == precision
    np.testing.assert_allclose(got, want, atol=0.01 * np.abs(want).max())


@pytest.mark.parametrize("precision", HALVES)
def test_angles_stay_float32(tmp_path, precision):
    text = """(int64[N,1] place, float[N,1] time, float[N,3] x) => (float[N,3] y)
        <float[3] rates = {1, 0.37, 0.011}> {
        p = Cast <to = 1> (place)  a = Mul(p, rates)  b = Mul(time, rates)
        s = Sin(a)  c = Cos(b)  t = Mul(x, s)  y = Add(t, c) }"""
    far = {"place": [[4099], [9001], [70001]], "time": [[999.3], [801.7], [4097.1]]}
    built, (got,), (want,) = narrowed(text, precision, tmp_path, **far)
    assert dtypes_of(built.report.inputs) == ["int64", "float32", precision]
    np.testing.assert_allclose(got, want, atol=0.03)


def test_ids_that_come_as_floats_stay_float32(tmp_path):
    text = """(float[N] x) => (float[N,2] y) <float[400,2] table> {
        ids = Cast <to = 7> (x)  y = Gather(table, ids) }"""
    built, (got,), (want,) = narrowed(text, "bfloat16", tmp_path, x=[257, 399, 301])
    assert dtypes_of([*built.report.inputs, *built.report.outputs]) == ["float32", "bfloat16"]
    np.testing.assert_allclose(got, want, rtol=0.01)


@pytest.mark.parametrize("precision", HALVES)
@pytest.mark.parametrize("fill", ["-1e4", "-1e9", "-3.4028234e38"])
def test_a_fully_masked_row_gives_what_it_gave(tmp_path, precision, fill):
    mask = np.arange(7) < np.array([[0], [3], [7]])
    _, (got,), (want,) = narrowed(ATTENTION % fill, precision, tmp_path, mask=mask)
    np.testing.assert_allclose(got, want, atol=0.05)


def test_a_tiny_epsilon_still_guards_a_division(tmp_path):
    text = """(float[N,4] x) => (float[N,4] y) <float tiny = {1e-12}> {
        size = Abs(x)  safe = Max(size, tiny)  y = Div(x, safe) }"""
    built, (got,), (want,) = narrowed(text, "float16", tmp_path, x=[[0, 1, -2, 0]] * 3)
    assert dtypes_of(built.report.outputs) == ["float16"] and got.tolist() == want.tolist()


def test_the_body_of_a_loop_is_narrowed(tmp_path):
    text = """(float[N,4] x) => (float[N,4] y) <float[4,4] w, int64 count = {3}> {
        y = Loop(count, , x) <body = step (int64 i, bool go, float[N,4] h) => (bool on, float[] g) {
            on = Identity(go)  m = MatMul(h, w)  g = Tanh(m) }> }"""
    built, (got,), (want,) = narrowed(text, "bfloat16", tmp_path)
    (weight,) = (x for x in built.graph.initializer if x.dims == [4, 4])
    assert weight.data_type == onnx.TensorProto.BFLOAT16
    np.testing.assert_allclose(got, want, atol=0.02)


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ("float[2,2] w = {1, 2, 70000, 4}, float c = {1}", "'w' holds 7e\\+04"),
        ("float[2,2] w, float c = {1e6}", "too large a constant"),
    ],
)
def test_what_overflows_is_refused(tmp_path, stored, cause):
    text = f"""(float[N,2] x) => (float[N,2] y) <{stored}> {{
        s = Mul(x, c)  t = Abs(s)  y = MatMul(t, w) }}"""
    with pytest.raises(irconv.UnsupportedError, match=f"(?s){cause}.*--precision bfloat16"):
        build(parse(text), "onnx", tmp_path, precision="float16")
    assert build(parse(text), "onnx", tmp_path, precision="bfloat16")


def test_float64_becomes_float32(tmp_path):
    text = "(double[N,4] x) => (double[N,2] y) <double[4,2] w> { m = MatMul(x, w)  y = Tanh(m) }"
    built, (got,), (want,) = narrowed(text, "float32", tmp_path)
    assert dtypes_of([*built.report.inputs, *built.report.outputs]) == ["float32"] * 2
    np.testing.assert_allclose(got, want, atol=1e-6)


@pytest.mark.parametrize("half", HALVES)
def test_widening_keeps_every_weight(tmp_path, half):
    model = parse(f"({half}[N,4] x) => ({half}[N,2] y) <{half}[4,2] w> {{ y = MatMul(x, w) }}")
    weight = np.float32(onnx.numpy_helper.to_array(model.graph.initializer[0]))
    call = build(model, "onnx", tmp_path, precision="float32").runner()
    (y,), _ = call({"x": np.eye(4, dtype=np.float32) * np.float32(1 + 2**-20)})
    assert y.tolist() == (weight * np.float32(1 + 2**-20)).tolist()


def test_a_source_in_that_dtype_is_left_alone(tmp_path):
    text = """(bfloat16[N,4] x) => (float[N,2] y) <bfloat16[4,2] w> {
        m = MatMul(x, w)  y = Cast <to = 1> (m) }"""
    built = build(parse(text), "onnx", tmp_path, precision="bfloat16")
    assert dtypes_of([*built.report.inputs, *built.report.outputs]) == ["bfloat16", "float32"]
    (y,), _ = built.runner()({"x": np.ones((1, 4), ml_dtypes.bfloat16)})
    assert y.tolist() == np.float32(y.astype(ml_dtypes.bfloat16)).tolist()


def test_a_target_without_the_dtype_suggests_float32(tmp_path):
    text = "(bfloat16[N,4] x) => (bfloat16[N,2] y) <bfloat16[4,2] w> { y = MatMul(x, w) }"
    with pytest.raises(irconv.UnsupportedError) as caught:
        build(parse(text), "tflite", tmp_path)
    assert caught.value.suggestions == [("--precision", "float32")]


@pytest.mark.parametrize(
    ("target", "options", "option"),
    [
        ("onnx", {"precision": "int4"}, "precision"),
        ("onnx", {"min_snr": 30}, "min_snr"),
        ("onnx", {"precision": "float16", "min_snr": -1}, "min_snr"),
        ("torch", {"precision": "float16", "trainable": True}, "precision"),
        ("npy", {"precision": "float32"}, "precision"),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, target, options, option):
    with pytest.raises(irconv.UsageError) as caught:
        build(parse("(float[4] x) => (float[4] y) { y = Neg(x) }"), target, tmp_path, **options)
    assert caught.value.option == option
