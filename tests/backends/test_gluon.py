"""The gluon target in real MXNet, against onnxruntime, and the interface that it is written to."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import SIZES, assert_close, build, feed_for, parse, run

import irconv
from irconv import backend

ROOT = Path(__file__).parents[2]
PYTHON = os.environ.get("IRCONV_MXNET_PYTHON")
needs_mxnet = pytest.mark.skipif(not PYTHON, reason="IRCONV_MXNET_PYTHON is not set")

# Each tensor whose name starts with `y` is an output. The flag says whether it hybridizes.
CASES = {
    "layers": (
        True,
        "float[N,4,H,W] x, float[N,4,L] line, float[N,2,3,H,W] cube",
        """float[6,2,3,3] w, float[6] b, float[4,3,3,2] up, float[4,4,3] w1, float[2,2,2,2,2] w3,
        float[4] g, float[4] s, float[4] m, float[4] var, float[4,1,1] slope, float[4,5] d,
        float[5] e, float[3,1,1] slope3""",
        """y1 = Conv <group = 2, pads = [2,1,2,1], dilations = [2,1], strides = [2,1]> (x, w, b)
        y2 = Conv <group = 2, pads = [0,2,1,0]> (x, w)
        y3 = ConvTranspose <group = 2, strides = [2,3], pads = [1,0,1,0], output_padding = [1,2]>
            (x, up, b)
        y4 = ConvTranspose <dilations = [2,1], pads = [0,1,2,0]> (x, up)
        y5 = Conv <pads = [2,0]> (line, w1)  y6 = ConvTranspose <dilations = [1,2,1]> (cube, w3)
        y7 = BatchNormalization <epsilon = 0.1> (x, g, s, m, var)
        y8 = InstanceNormalization(x, g, s)  y9 = PRelu(x, slope)  y10 = PRelu(cube, slope3)
        y11 = MaxPool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1], ceil_mode = 1> (x)
        y12 = MaxPool <kernel_shape = [2,2], strides = [2,2], pads = [1,1,1,1], ceil_mode = 1> (x)
        y13 = AveragePool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1]> (x)
        y14 = AveragePool <kernel_shape = [3,3], strides = [2,2], ceil_mode = 1> (x)
        y15 = AveragePool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1], ceil_mode = 1,
            count_include_pad = 1> (x)
        y16 = MaxPool <kernel_shape = [2,3], pads = [0,0,1,2]> (x)
        y17 = LRN <size = 3, alpha = 0.5> (x)  pooled = GlobalAveragePool(x)  flat = Flatten(pooled)
        y18 = Gemm(flat, d, e)  y19 = LayerNormalization(flat, g, s)
        tokens = Transpose <perm = [0,2,1]> (line)  y20 = MatMul(tokens, d)
        y21 = MatMul(tokens, line)""",
    ),
    "arithmetic": (
        True,
        "float[N,4,H,W] x, uint8[N,4,H,W] pixels",
        """float[4,1,1] k, float two = {2}, float low = {0}, float high = {0.5},
        int64[2] space = {2,3}""",
        """y1 = Mul(x, k)  y2 = Sub(two, x)  y3 = Div(two, x)  y4 = Pow(two, x)  y5 = Max(low, x)
        y6 = Min(x, k)  y7 = Clip(x, low, high)  y8 = HardSwish(x)  y9 = Gelu(x)  y10 = Mish(x)
        y11 = Selu(x)  y12 = LeakyRelu(x)  y13 = Softmax <axis = 1> (x)  y14 = LogSoftmax(x)
        y15 = ArgMax <axis = 1, keepdims = 0> (x)  y16 = Cast <to = 1> (pixels)
        mean = ReduceMean(x, space)  y17 = Sub(x, mean)  top = ReduceMax <keepdims = 0> (x)
        y18 = Div(x, top)  y19 = Add(pixels, pixels)""",
    ),
    "shapes": (
        True,
        "float[N,4,H,W] x",
        """int64[1] groups = {2}, int64[1] last = {-1}, int64[1] one = {1},
        int64[1] far = {-9999999999}, int64[8] rim = {0,0,1,2,0,0,2,1},
        int64[8] deeper = {0,1,0,0,0,2,1,0}, float[4] twice = {1,1,2,2}, float[4] tall = {1,1,3,1},
        int64[4] times = {2,1,3,2}, int64 which = {-1}, float fill = {-3}""",
        """n = Shape <end = 1> (x)  hw = Shape <start = 2> (x)
        all = Shape(x)  five = Concat <axis = 0> (n, groups, groups, hw)  parted = Reshape(x, five)
        mixed = Transpose <perm = [0,2,1,3,4]> (parted)  y1 = Reshape(mixed, all)
        y2, y3 = Split <axis = 1, num_outputs = 2> (x)  y4 = Concat <axis = -3> (y3, x)
        y5 = Slice(x, last, far, one, last)  y6 = Pad <mode = "reflect"> (x, rim)
        y7 = Pad(x, deeper, fill)  y8 = Tile(x, times)  y9 = Gather <axis = 1> (x, which)
        y10 = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">
            (x, , twice)
        y11 = Resize(x, , tall)  y12 = Resize <mode = "linear"> (x, , tall)
        small = MaxPool <kernel_shape = [2,2], strides = [2,2]> (x)
        y13 = Resize <mode = "linear", coordinate_transformation_mode = "align_corners">
            (small, , , all)
        y14 = Resize <mode = "linear"> (small, , , all)""",
    ),
    "free_sizes": (
        False,
        "float[N,4,H,W] x",
        "float[4,4,3,3] w, float[4] twice = {1,1,2,2}, int64[2] unit = {1,1}",
        """y1 = Conv <auto_pad = "SAME_UPPER", strides = [2,3]> (x, w)
        y2 = Resize <mode = "linear", coordinate_transformation_mode = "asymmetric"> (x, , twice)
        y3 = DepthToSpace <blocksize = 2, mode = "CRD"> (x)  y4 = Flatten <axis = 3> (x)
        pooled = GlobalMaxPool(x)  all = Shape(x)  y5 = Expand(pooled, all)  y6 = Shape(y1)
        nc = Shape <end = 2> (x)
        pixel = Concat <axis = 0> (nc, unit)  y7 = Resize <mode = "linear"> (x, , , pixel)""",
    ),
}

AS_A_USER = """
import sys, numpy as np, mxnet as mx, model
for hybrid in range(1 + int(sys.argv[1])):
    net = model.load()
    net.hybridize(bool(hybrid))
    for size in range(2):
        ys = net(*[mx.nd.array(x, dtype=x.dtype) for x in np.load(f"x{size}.npz").values()])
        np.savez(f"y{size}{hybrid}.npz", *[y.asnumpy() for y in ys])
"""


def in_mxnet(folder, script, *arguments):
    command = [PYTHON, "-E", "-B", "-c", script, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@needs_mxnet
@pytest.mark.parametrize("name", CASES)
def test_results_match_at_two_sizes_and_hybridized(name, tmp_path):
    hybridizes, inputs, weights, body = CASES[name]
    outputs = ", ".join(dict.fromkeys(re.findall(r"\by\d+", body)))
    model = parse(f"({inputs}) => ({outputs}) <{weights}> {{ {body} }}")
    built = build(model, "gluon", tmp_path, io_layout="keep")
    assert ("cannot be hybridized" not in built.source) == hybridizes
    feeds = [feed_for(model, sizes) for sizes in SIZES]
    for size, feed in enumerate(feeds):
        np.savez(built.folder / f"x{size}.npz", *feed.values())
    in_mxnet(built.folder, AS_A_USER, int(hybridizes))
    for size, feed in enumerate(feeds):
        for hybrid in range(1 + hybridizes):
            results = np.load(built.folder / f"y{size}{hybrid}.npz").values()
            for got, want, port in zip(results, run(model, feed), model.graph.output, strict=True):
                assert_close(got, want, f"{port.name}, hybridized: {hybrid}")


CNN = """(float[N,H,W,3] params) => (y) <float[4,3,3,3] w, float[4] gamma, float[4] beta,
    float[4] mean, float[4] var, float[4,1,1] gain, float rate = {0.25}> {
    x = Transpose <perm = [0,3,1,2]> (params)  c = Conv(x, w)
    n = BatchNormalization <momentum = 0.8> (c, gamma, beta, mean, var)
    wide = Conv <dilations = [2,2], pads = [1,1,1,1]> (x, w)  s = Add(n, wide)
    d = Dropout(s, rate)  logits = Mul(d, gain)  y = Softmax <axis = 1> (logits) }"""


@needs_mxnet
def test_a_build_is_verified_in_mxnet_and_gives_inner_tensors(tmp_path):
    model = parse(CNN)
    built = build(model, "gluon", tmp_path, verify=True)
    assert built.report.verification.status == "passed"
    assert built.report.inputs[0].perm == (0, 3, 1, 2)
    assert "logits" in {item.name for item in built.report.verification.tensors}

    (built.folder / "model.py").write_text(built.source.replace("axis=1)", "axis=2)"))
    model.graph.output.add(name="logits")
    (wrong,), inner = built.runner(inner=["logits"])(feed := feed_for(model))
    y, logits = run(model, feed)
    assert_close(inner["logits"], logits)
    assert np.abs(wrong - y).max() > 0.1


TRAINING = """
import mxnet as mx, model
net, x = model.load(), mx.nd.random.normal(shape=(2, 3, 8, 8))
net.hybridize()
before = {name: p.data().copy() for name, p in net.collect_params().items()}
assert sum(p.size for p in before.values()) == 4 * 27 + 5 * 4  # the shared kernel counts once
assert (net(x) == net(x)).min() == 1
with mx.autograd.record():
    y, again = net(x), net(x)
    loss = (y * y).sum()
assert (y != again).max() == 1
loss.backward()
mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1}).step(1)
for name, p in net.collect_params().items():
    assert (p.data() != before[name]).max() == 1, name
"""


@needs_mxnet
def test_a_trainable_build_trains_every_weight_and_drops_out(tmp_path):
    built = build(parse(CNN), "gluon", tmp_path, trainable=True)
    assert "nn.BatchNorm(momentum=0.8, in_channels=4)" in built.source
    assert "nn.Dropout(0.25)" in built.source
    in_mxnet(built.folder, TRAINING)


@pytest.mark.parametrize("python", ["", "no/such/python", sys.executable])
def test_without_mxnet_only_an_unchecked_build_works(python, tmp_path, monkeypatch):
    monkeypatch.setenv("IRCONV_MXNET_PYTHON", python)
    with pytest.raises(irconv.SetupError, match=r"IRCONV_MXNET_PYTHON.*--no-verify"):
        build(parse(CNN), "gluon", tmp_path, verify=True)
    assert (build(parse(CNN), "gluon", tmp_path).folder / "model.params").is_file()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(float[4] x) => (y, z) { y = CumSum(x, a)  z = Round(x) }", r"(?s)CumSum.*'y'.*Round"),
        ("(float16[4] x) => (y) { y = Tanh(x) }", r"(?s)cannot compute in float16.*--precision"),
        ("(float[4] x) => (y) { y = ReduceSum <keepdims = 0> (x) }", "no scalars.*'y'"),
    ],
)
def test_what_mxnet_cannot_take_is_refused(text, cause, tmp_path):
    model = parse(text.replace("{ y", "<int64 a = {0}> { y"))
    with pytest.raises(irconv.UnsupportedError, match=cause):
        build(model, "gluon", tmp_path)


def test_the_target_uses_the_public_interface_alone_and_all_of_it():
    used = set()
    for path in (ROOT / "backends/gluon").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                assert not any(alias.name.startswith("irconv") for alias in node.names), path
            elif isinstance(node, ast.ImportFrom):
                assert node.level <= 1, path
                names = {alias.name for alias in node.names}
                if node.module == "irconv.backend":
                    used |= names
                elif (node.module or "").startswith("irconv"):
                    assert (node.module, names) == ("irconv", {"backend"}), path
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "b":
                used.add(node.attr)
    assert used == set(backend.__all__)


def test_the_target_in_the_manual_builds_and_is_verified(tmp_path):
    page = (ROOT / "docs/adding-a-target.md").read_text()
    plugin = tmp_path / "numpy_target.py"
    plugin.write_text(re.findall(r"(?s)python\n(.*?)```", page)[0])
    text = """(float[N,3] x) => (y) <float[3,4] w, float[4] c> {
        h = Gemm(x, w, c)  r = Relu(h)  y = Sum(r, h, h) }"""
    built = build(parse(text), "numpy", tmp_path, verify=True, plugins=[plugin])
    assert built.report.verification.status == "passed"
