"""What the `tflite` target writes in float32, against onnxruntime."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from helpers import assert_close, build, check, feed_for, parse, run
from lite_files import codes, operators, run_file
from onnx_sources import CNN

import irconv

RECURRENT = """(float[L,N,3] x) => (y, h) <float[2,{gates},3] w, float[2,{gates},4] r> {{
    y, h = {operator} <hidden_size = 4, direction = "bidirectional"> (x, w, r) }}"""
FREE_SIZES = {
    "LSTM": RECURRENT.format(operator="LSTM", gates=16),
    "GRU": RECURRENT.format(operator="GRU", gates=12),
    "resize": """(float[N,3,H,W] x) => (y) <float[3,3,3,3] w> {
        c = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, w)  s = Shape(x)
        r = Resize <mode = "linear"> (c, , , s)  y = Add(r, x) }""",
    "spectrogram": """(float[N,H,1] x) => (y) <int64 hop = {2}, float[4] window> {
        y = STFT(x, hop, window) }""",
    "loop that stops": """(float[N] x) => (y, steps) <int64 most = {9}, bool on = {1}> {
        y, steps = Loop(most, on, x) <body = b (int64 i, bool c, float[N] s) => (go, t, row) {
            t = Add(s, s)  row = Concat <axis = 0> (t, x)  a = Abs(t)
            peak = ReduceMax <keepdims = 0> (a)  bound = Constant <value_float = 20.0> ()
            go = Less(peak, bound) }> }""",
    "branch": """(float[N,L] x) => (y) <float zero = {0}> {
        s = ReduceSum <keepdims = 0> (x)  c = Greater(s, zero)
        y = If(c) <then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) {
            q = Concat <axis = 1> (x, x) }> }""",
    "einsum": """(float[N,H,W] a, float[N,W,L] b) => (y, z) <float[2] v> {
        y = Einsum <equation = "nij,njk,m->kmn"> (a, b, v)
        z = Einsum <equation = "nij,nkj->ik"> (a, a) }""",
    "determinant": "(float[N,4,4] x) => (y) { y = Det(x) }",
    "six axes": """(float[N,2,H,1,2,3] x, float[N,1,H,2,3,2] z) => (y, p)
        <int64[12] pads = {0, 1, 0, 0, 2, 0, 0, 0, 1, 0, 0, 1}> {
        y = MatMul(x, z)  p = Pad(x, pads) }""",
}
DEEP = {
    "shuffle": """(float[N,12,5,5] x) => (y) <float[12,12,1,1] w,
        int64[5] a = {0, 3, 4, 5, 5}, int64[4] b = {0, 12, 5, 5}> { c = Conv(x, w)
        g = Reshape(c, a)  t = Transpose <perm = [0, 2, 1, 3, 4]> (g)  m = Reshape(t, b)
        y = Conv(m, w) }""",
    "windows": """(float[2,6,8,3] x) => (y) <int64[6] a = {2, 3, 2, 2, 4, 3},
        int64[2] b = {8, 36}> {
        g = Reshape(x, a)  t = Transpose <perm = [4, 2, 5, 0, 3, 1]> (g)  y = Reshape(t, b) }""",
    "heads": """(float[2,3,24] x) => (y) <int64[5] a = {2, 3, 3, 2, 4}, int64[2] b = {2, -1},
        float[2,1] k, int64 first = {0}, int64[1] two = {2}, int64[1] end = {-9},
        int64[1] back = {-1}, int64[2] axes = {1, 3}, float[4,4] w> {
        g = Reshape(x, a)  m = Mul(g, k)  r = Slice(m, two, end, two, back)
        j = Concat <axis = 3> (r, g)  s = Softmax <axis = 2> (j)  p = MatMul(s, w)
        t = Transpose <perm = [0, 1, 2, 4, 3]> (p)  q = MatMul(p, t)
        u = ReduceSum(q, axes)  v = Gather <axis = 2> (u, first)  y = Reshape(v, b) }""",
    "one step": """(float[1,1,3] x, float[1,1,4] s) => (h) <float[1,16,3] w, float[1,16,4] r> {
        all, h = LSTM <hidden_size = 4> (x, w, r, , , s, s) }""",
}


@pytest.mark.parametrize("name", FREE_SIZES)
def test_free_sizes_and_control_flow(name, tmp_path):
    check(FREE_SIZES[name], "tflite", tmp_path)


@pytest.mark.parametrize("name", DEEP)
def test_the_gpu_delegate_gets_four_axes_and_no_shape_arithmetic(name, tmp_path):
    report = check(DEEP[name], "tflite", tmp_path).report
    assert max(len(x.shape) for _, inputs in operators(report.folder) for x in inputs) <= 4
    assert not {"SHAPE", "WHILE", "FILL"} & set(codes(report.folder))
    assert report.delegates == {"gpu": {"unsupported": []}}


def test_the_report_names_what_stays_on_the_cpu(tmp_path):
    model = parse("(float[2,5] x) => (y) { e = Exp(x)  y = ArgMax <axis = 1, keepdims = 0> (e) }")
    model.graph.node[1].name = "label"
    told = json.loads((build(model, "tflite", tmp_path).folder / "report.json").read_text())
    assert told["delegates"]["gpu"]["unsupported"] == [
        {"operator": "ARG_MAX", "node": "label", "cause": "the delegate lacks this operator"}
    ]


def test_activations_are_fused(tmp_path):
    text = """(float[N,3,L] x) => (y) <float[3,3,1] w, float low = {0}, float high = {6}> {
        c = Conv(x, w)  r = Relu(c)  a = Add(r, x)  y = Clip(a, low, high) }"""
    assert set(codes(check(text, "tflite", tmp_path).folder)) == {
        "EXPAND_DIMS",
        "CONV_2D",
        "SQUEEZE",
        "ADD",
    }


@pytest.mark.parametrize("least", [0.0, 9.0], ids=["some boxes", "none"])
def test_non_maximum_suppression(least, tmp_path):
    model = parse(f"""(float[1,L,4] boxes, float[1,2,L] scores) => (y)
        <int64 most = {{3}}, float overlap = {{0.3}}, float least = {{{least}}}> {{
        y = NonMaxSuppression(boxes, scores, most, overlap, least) }}""")
    feed = feed_for(model)
    (want,) = run(model, feed)
    assert (len(want) == 0) == (least > 0)
    assert_close(run_file(build(model, "tflite", tmp_path).report, *feed.values())[0], want)


def test_int64_arithmetic_is_exact(tmp_path):
    text = """(int64[L] a, int64[L] b) => (q, both, either, best) {
        q = Div(a, b)  both = BitwiseAnd(a, b)  either = BitwiseOr(a, b)  best = ArgMax(a) }"""
    a = np.int64([2**63 - 1, -(2**63), 2**53 + 1, -7, 2**62 + 12345, 5, 2**63 - 2])
    b = np.int64([1, 3, -1, 2, 2**31 + 7, -(2**40), 2**63 - 1])
    results = run_file(build(model := parse(text), "tflite", tmp_path).report, a, b)
    np.testing.assert_equal(results, run(model, {"a": a, "b": b}))


@pytest.mark.parametrize("name", ["Asin", "Asinh", "Atan", "Atanh", "Erf", "Sinh", "Tan"])
def test_functions_keep_their_precision_near_zero(name, tmp_path):
    import scipy.special

    x = np.float32([-0.9, -1e-6, 1e-20, 1e-3, 0.3, 0.49, 0.51, 0.99])
    report = build(parse(f"(float[L] x) => (y) {{ y = {name}(x) }}"), "tflite", tmp_path).report
    exact = scipy.special.erf if name == "Erf" else getattr(np, name.lower())
    np.testing.assert_allclose(run_file(report, x)[0], exact(np.float64(x)), rtol=2e-6)


def test_float64_is_refused_with_the_way_out(tmp_path):
    model = parse("(double[3] x) => (y) { y = Exp(x) }")
    with pytest.raises(irconv.UnsupportedError, match="float64") as caught:
        build(model, "tflite", tmp_path)
    assert caught.value.suggestions == [("--precision", "float32")]
    assert build(model, "tflite", tmp_path, precision="float32", verify=True).report.outputs


def test_a_mismatch_names_the_first_wrong_tensor(tmp_path):
    text = "(float[N,4] x) => (y) { e = Exp(x)  t = Tanh(e)  s = Sqrt(t)  y = Neg(s) }"
    folder = build(parse(text.replace("Tanh", "Sigmoid")), "tflite", tmp_path).folder
    with pytest.raises(irconv.VerificationError) as caught:
        irconv.verify(parse(text), folder)
    assert caught.value.report.first_divergence == "t"


def test_it_needs_no_tensorflow(tmp_path):
    onnx.save(parse(CNN), tmp_path / "net.onnx")
    (tmp_path / "tensorflow.py").write_text("raise ImportError('not installed')")
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    code = (
        "import irconv; assert irconv.build('net.onnx', 'tflite').verification.status == 'passed'"
    )
    subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths},
        check=True,
    )


def test_a_map_smaller_than_its_pool_raises_an_error(tmp_path):
    text = """(float[N,2,H,W] x) => (y) {
        y = AveragePool <kernel_shape = [3, 2], strides = [3, 2]> (x) }"""
    report = check(text, "tflite", tmp_path).report
    with pytest.raises(RuntimeError, match="GATHER"):
        run_file(report, np.ones((1, 2, 2, 4), np.float32))


def test_a_loop_may_run_no_iteration(tmp_path):
    text = """(float[3] self, int64 n) => (y, rows) <bool on = {1}> {
        y, rows = Loop(n, on, self) <body = b (int64 i, bool c, float[3] s) => (go, t, row) {
            go = Identity(c)  t = Add(s, s)  row = Neg(t) }> }"""
    check(text, "tflite", tmp_path, feeds=[{"n": 0}, {"n": 3}])
