"""Quantised files, run in LiteRT on unseen inputs, against the source in onnxruntime."""

import importlib.resources
import json

import jsonschema
import numpy as np
import onnx
import pytest
from helpers import build, parse, run
from lite_files import TYPES, decibels, layer_types, operators, run_file

import irconv
from irconv.cli import display

CNN = """(float[N,3,16,16] x) => (y) <float[16,3,3,3] w, float[16] b, float[16,1,3,3] d,
    float[16,16,2,2] u, float[32,10] m> {
    c = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w, b)  r = Relu(c)
    e = Conv <group = 16, pads = [1, 1, 1, 1]> (r, d)  h = HardSwish(e)  a = Add(h, r)
    t = ConvTranspose <strides = [2, 2]> (a, u)
    k = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (t)
    j = Concat <axis = 1> (k, a)  p = GlobalAveragePool(j)  f = Flatten(p)  y = MatMul(f, m) }"""
TWO_HEADS = """(float[N,16] x) => (y) <float[16,32] w, float[32,4] u, float[32,3] v,
    float pixels = {640}, int64[3] shape = {0, 1, 7}> { m = MatMul(x, w)  r = Relu(m)
    a = MatMul(r, u)  boxes = Mul(a, pixels)  c = MatMul(r, v)  scores = Tanh(c)
    j = Concat <axis = 1> (boxes, scores)  y = Reshape(j, shape) }"""
# One channel of `m` is huge and is then ignored, so a grid for all of `m` loses the others.
OUTLIER = """(float[N,16] x) => (y) <float[16,8] first, float[8,8] second, float[8,64] u,
    float[64,64] v> { m = MatMul(x, first)  r = Relu(m)  n = MatMul(r, second)  s = Relu(n)
    o = MatMul(s, u)  t = Relu(o)  y = MatMul(t, v) }"""


def samples(count, *shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (count, *shape)).astype(np.float32)


def scaled(model, name, factor):
    (tensor,) = (item for item in model.graph.initializer if item.name == name)
    weight = onnx.numpy_helper.to_array(tensor) * np.float32(factor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(weight, name))
    return model


def by_onnxruntime(text, folder, form, activations, weights):
    from onnxruntime import quantization

    rows = iter({"x": x[None]} for x in samples(8, 3, 16, 16))
    onnx.save(parse(text), folder / "float.onnx")
    quantization.quantize_static(
        folder / "float.onnx",
        folder / "int8.onnx",
        type("Reader", (), {"get_next": lambda self: next(rows, None)})(),
        quant_format=quantization.QuantFormat[form],
        per_channel=weights == "QInt8",
        activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType[weights],
    )
    return folder / "int8.onnx"


def quantised(model, folder, shape, **options):
    options = {"precision": "int8", "data": {"x": samples(64, *shape)}, "verify": True} | options
    report, unseen = build(model, "tflite", folder, **options).report, samples(32, *shape, seed=1)
    return report, run_file(report, unseen)[0], run(model, {"x": unseen})[0]


@pytest.mark.parametrize(
    ("precision", "stored", "computed", "least"),
    [
        ("float16", "float16", "float32", 55),
        ("int8-weights", "int8", "float32", 32),
        ("int8", "int8", "int8", 25),
    ],
)
def test_each_precision(precision, stored, computed, least, tmp_path):
    report, got, want = quantised(parse(CNN), tmp_path, (3, 16, 16), precision=precision)
    assert decibels(got, want) >= least
    assert layer_types(report.folder) == [computed] * 4
    large = (x for _, inputs in operators(report.folder) for x in inputs if x.buffer)
    assert {TYPES[x.type] for x in large if np.prod(x.shape) > 100} == {stored}
    assert [port.dtype for port in report.inputs + report.outputs] == ["float32"] * 2
    assert report.verification.snr == pytest.approx(decibels(got, want), abs=3)
    assert irconv.verify(parse(CNN), report.folder, data={"x": samples(8, 3, 16, 16)}).snr >= least


def test_small_scores_survive_beside_large_boxes(tmp_path):
    report, got, want = quantised(parse(TWO_HEADS), tmp_path, (16,))
    assert decibels(got[..., 4:], want[..., 4:]) >= 20
    assert [str(x.signal) for x in report.quantisation.signals] == [
        "y",
        "y[:, :, 0:4]",
        "y[:, :, 4:7]",
    ]


def test_a_head_that_gives_two_units_stays_float(tmp_path):
    text = """(float[N,16] x) => (y) <float[16,32] w, float[32,4] u> {
        m = MatMul(x, w)  r = Relu(m)  y = MatMul(r, u) }"""
    report, got, want = quantised(scaled(parse(text), "u", [900, 900, 1, 1]), tmp_path, (16,))
    assert decibels(got[:, 2:], want[:, 2:]) >= 20
    assert layer_types(report.folder) == ["int8", "float32"]


def test_only_the_costly_layers_stay_float(tmp_path, capsys):
    model = scaled(scaled(parse(OUTLIER), "first", [500] + [1] * 7), "second", [[0]] + [[1]] * 7)
    report, got, want = quantised(model, tmp_path, (16,), html=tmp_path / "page.html", min_snr=15)
    assert decibels(got, want) >= 15
    assert layer_types(report.folder) == ["float32", "float32", "int8", "int8"]
    display.summary(report, None, None)
    assert "2 of 4 layers" in capsys.readouterr().out
    assert (tmp_path / "page.html").read_text().count('<tr class="wide">') == 2
    schema = json.loads((importlib.resources.files("irconv") / "report.schema.json").read_text())
    jsonschema.validate(json.loads((report.folder / "report.json").read_text()), schema)


def test_a_label_is_measured_by_what_it_picks_from(tmp_path):
    text = "(float[N,16] x) => (y) <float[16,9] w> { m = MatMul(x, w)  y = ArgMax <axis = 1> (m) }"
    report, got, want = quantised(parse(text), tmp_path, (16,))
    assert [str(item.signal) for item in report.quantisation.signals] == ["m"]
    assert np.mean(got == want) > 0.9


@pytest.mark.parametrize("verify", [True, False])
def test_a_missed_budget_fails_with_what_it_reached(verify, tmp_path):
    with pytest.raises(irconv.VerificationError, match=r"reaches \d\d\.\d dB in y"):
        quantised(parse(OUTLIER), tmp_path, (16,), min_snr=120, verify=verify)
    assert not (tmp_path / "tflite").exists()


def test_the_budget_is_measured_on_samples_that_calibration_did_not_see(tmp_path):
    """Whichever of the two is held out, it clips or vanishes."""
    text = "(float[1,16] x) => (y) <float[16,9] w> { y = MatMul(x, w) }"
    data = samples(2, 16) * np.float32([[1], [1000]])
    built = build(parse(text), "tflite", tmp_path, precision="int8", data={"x": data})
    assert layer_types(built.folder) == ["float32"]


@pytest.mark.parametrize(
    ("target", "data", "words"),
    [
        ("tflite", None, "needs real inputs in --data"),
        ("tflite", {"x": samples(1, 16)}, "holds one sample"),
        ("tflite", {"x": samples(4, 15)}, "but the model takes"),
        ("tflite", {"x": samples(0, 16)}, "needs samples"),
        ("tflite", {"x": samples(4, 16) * [[1], [1], [np.nan], [1]]}, "NaN in its sample 2"),
        ("torch", {"x": samples(4, 16)}, "--target tflite"),
    ],
)
def test_int8_needs_its_target_and_samples(target, data, words, tmp_path):
    with pytest.raises(irconv.UsageError, match=words):
        build(parse(OUTLIER), target, tmp_path, precision="int8", data=data)


def test_float16_leaves_a_weight_that_it_cannot_hold(tmp_path):
    model = scaled(scaled(parse(OUTLIER), "first", 1e6), "second", 1e-9)
    _, got, want = quantised(model, tmp_path, (16,), precision="float16", data=None, verify=False)
    assert decibels(got, want) >= 55


@pytest.mark.parametrize(
    ("form", "activations", "weights"),
    [("QDQ", "QInt8", "QInt8"), ("QDQ", "QUInt8", "QUInt8"), ("QOperator", "QUInt8", "QInt8")],
)
def test_a_quantised_source_keeps_its_scales(form, activations, weights, tmp_path):
    text = """(float[1,3,16,16] x) => (y) <float[8,3,3,3] w, float[8] b, float[8,8,1,1] u> {
        c = Conv <pads = [1, 1, 1, 1]> (x, w, b)  r = Relu(c)  y = Conv(r, u) }"""
    path = by_onnxruntime(text, tmp_path, form, activations, weights)
    source, x = onnx.load(path), samples(1, 3, 16, 16, seed=1)
    report = build(path, "tflite", tmp_path, verify=True).report
    assert layer_types(report.folder) == [weights[1:].lower()] * 2
    stated = {item.name: onnx.numpy_helper.to_array(item) for item in source.graph.initializer}
    data, kernel, _ = next(x for code, x in operators(report.folder) if code == "CONV_2D")
    np.testing.assert_allclose(data.quantization.scale, stated["x_scale"], rtol=1e-6)
    np.testing.assert_allclose(kernel.quantization.scale, stated["w_scale"].ravel(), rtol=1e-6)
    steps = np.abs(run_file(report, x)[0] - run(source, {"x": x})[0]) / stated["y_scale"]
    assert steps.max() < 1.01 and np.mean(steps > 0.5) < 0.01


@pytest.mark.parametrize("ending", ["Identity(s)", "ArgMax <axis = 1> (s)"])
def test_logits_survive_beside_a_masks_fill(ending, tmp_path):
    text = f"""(float[N,16] x) => (y) <float[16,16] w, float zero = {{0}},
        float fill = {{-10000}}> {{
        m = MatMul(x, w)  g = Greater(x, zero)  c = Cast <to = 1> (g)  p = Mul(c, fill)
        s = Add(m, p)  y = {ending} }}"""
    _, got, want = quantised(parse(text), tmp_path, (16,))
    if want.dtype == np.int64:
        assert np.mean(got == want) > 0.9
    else:
        assert decibels(got[want > -100], want[want > -100]) >= 20


def test_what_follows_a_pick_stays_float(tmp_path):
    text = """(float[N,16] x) => (y) <float[16,9] w, int64[1] k = {2}, float[2] units = {640, 1}> {
        m = MatMul(x, w)  best, places = TopK(m, k)  g = GatherElements <axis = 1> (m, places)
        y = Mul(g, units) }"""
    _, got, want = quantised(parse(text), tmp_path, (16,))
    assert decibels(got[:, 1], want[:, 1]) >= 20


@pytest.mark.parametrize(
    "gains", [[625, 125, 25, 5, 1] * 8, [1] * 39 + [1e-3]], ids=["interleaved", "nearly dead"]
)
def test_parts_are_found_in_the_results(gains, tmp_path):
    text = """(float[N,16] x) => (y) <float[16,16] w, float[16,40] u> {
        m = MatMul(x, w)  r = Tanh(m)  y = MatMul(r, u) }"""
    report, got, want = quantised(scaled(parse(text), "u", gains), tmp_path, (16,))
    assert decibels(got[:, -1], want[:, -1]) >= 20
    assert report.quantisation.layers[-1].type == "int8-weights"


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_quantised_source_with_joins_pools_and_a_dense_layer_verifies(form, tmp_path):
    text = """(float[1,3,16,16] x) => (y) <float[8,3,1,1] w, float[8,3,1,1] u, float[5,1024] m,
        float[5] b> { c = Conv(x, w)  d = Conv(x, u)  j = Concat <axis = 1> (c, d)
        p = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (j)  f = Flatten(p)
        y = Gemm <transB = 1> (f, m, b) }"""
    path = by_onnxruntime(text, tmp_path, form, "QUInt8", "QInt8")
    assert build(path, "tflite", tmp_path, verify=True).report.verification.status == "passed"
