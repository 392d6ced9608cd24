"""A build from an old opset computes what onnxruntime computes on the source."""

import numpy as np
import onnx
import pytest
from helpers import run
from onnx_sources import assert_same_numbers, built_model, model_of

import irconv

IMAGE = "float[2,4,5,6] x"
SCALES = "float[4] s = {1, 1, 1.5, 2.3}"
NORM = "float[4] g, float[4] b, float[4] m, float[4] v = {1, 2, 3, 4}"
SCAN_BODY = """body = g (float[6] a, float[6] e) => (float[6] c, float[6] d) {
    t = Tanh(a)  c = Add(t, e)  d = Neg(c) }"""
BOXES = "float[2,4] r = {0.3, 0.5, 3.2, 4, 1, 1, 2, 2.5}, int64[2] i = {1, 0}"
REDUCTIONS = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]


def resize_10(mode, scales):
    return 10, f'y = Resize <mode = "{mode}"> (x, s)', f"float[4] s = {{1, 1, {scales}}}"


def resize_11(attributes):
    return 11, f"y = Resize <{attributes}> (x, e, s)", f"float[0] e = {{}}, {SCALES}"


TF = 'coordinate_transformation_mode = "tf_half_pixel_for_nn"'
CASES = [
    (7, "y = Upsample <scales = [1.0, 1.0, 1.5, 2.3]> (x)", ""),
    (7, 'y = Upsample <mode = "linear", scales = [1.0, 1.0, 2.0, 3.0]> (x)', ""),
    (9, "y = Upsample(x, s)", SCALES),
    (9, 'y = Upsample <mode = "linear"> (x, s)', SCALES),
    *(resize_10(m, s) for m in ("nearest", "linear") for s in ("1.5, 2.3", "0.6, 0.7", "0.6, 1.7")),
    (
        10,
        "z = ReduceMax <keepdims = 0> (x)  o = Sign(z)  t = Mul(s, o)  y = Resize(x, t)",
        "float[4] s = {1, 1, 0.6, 1.7}",
    ),
    resize_11('mode = "cubic"'),
    resize_11(TF),
    resize_11(f'{TF}, nearest_mode = "floor"'),
    (11, "y = Resize(x, e, e, n)", "float[0] e = {}, int64[4] n = {2, 4, 7, 4}"),
    *(
        (opset, f"y = {operator} {axis} (x)", "")
        for operator in ("Softmax", "LogSoftmax", "Hardmax")
        for opset, axis in ((7, ""), (11, "<axis = -2>"), (12, "<axis = 3>"), (9, "<axis = 0>"))
    ),
    (9, "p = GlobalAveragePool(x)  y = Softmax(p)", ""),
    (7, "y = Pad <pads = [0,0,1,2,0,0,3,-1], value = 1.5> (x)", ""),
    (10, 'y = Pad <pads = [0,0,1,2,0,0,3,1], mode = "reflect"> (x)', ""),
    (9, "d = Cast <to = 11> (x)  p = Pad <pads = [0,0,1,2,0,0,3,1], value = 2.0> (d)"
        "y = Cast <to = 1> (p)", ""),
    (7, "y = Clip <min = -0.5, max = 0.25> (x)", ""),
    (10, "y = Clip <max = 0.25> (x)", ""),
    (10, "y = Clip(x)", ""),
    (9, "y = Slice <starts = [1, -3], ends = [1000, -1], axes = [1, 3]> (x)", ""),
    (7, "y = Slice <starts = [1, 2], ends = [2, 4]> (x)", ""),
    (9, "y, i = TopK <k = 2, axis = 2> (x)", ""),
    (10, "y, i = TopK(x, k)", "int64[1] k = {3}"),
    (7, "y, mask = Dropout <ratio = 0.3> (x)", ""),
    (10, "y = Dropout(x)", ""),
    (7, "y = BatchNormalization <spatial = 1> (x, g, b, m, v)", NORM),
    (9, 'y = BatchNormalization(x, g, b, m, v)', NORM),
    (7, "y = BatchNormalization <spatial = 0, epsilon = 0.1> (x, g, b, m, v)",
        "float[4,5,6] g, float[4,5,6] b, float[4,5,6] m, float[4,5,6] v"),
    (9, "y = Scatter <axis = 3> (x, i, u)", "int64[1,1,1,2] i = {4, 1}, float[1,1,1,2] u"),
    (7, "a, y = Split <axis = 3, split = [2, 4]> (x)", ""),
    (11, "a, y, b = Split <axis = -1> (x)", ""),
    (13, "a, y = Split <axis = 1> (x)", ""),
    (13, "a, y = Split <axis = 1> (x, n)", "int64[2] n = {1, 3}"),
    (10, "y = RoiAlign <output_height = 2, output_width = 3> (x, r, i)", BOXES),
    (16, "y = RoiAlign <output_height = 2, output_width = 3> (x, r, i)", BOXES),
    (16, "y = GridSample(x, g)", "float[2,3,3,2] g"),
    (19, 'y = GridSample <mode = "bicubic"> (x, g)', "float[2,3,3,2] g"),
    (17, "u = Unsqueeze(x, a)  y = DFT(u)", "int64[1] a = {4}"),
    (19, "u = Unsqueeze(x, a)  y = DFT <axis = 2, onesided = 1> (u)", "int64[1] a = {4}"),
    *((12, f"y = Reduce{name} <axes = [-1, 1], keepdims = 0> (x)", "") for name in REDUCTIONS),
    (17, "y = ReduceMean <axes = [2]> (x)", ""),
    (13, "y = ReduceSum(x, a)", "int64[1] a = {2}"),
    (7, "y = ReduceSum(x)", ""),
    (11, "u = Unsqueeze <axes = [0, -1]> (x)  y = Squeeze <axes = [0]> (u)", ""),
    (7, "u = Unsqueeze <axes = [1]> (x)  y = Squeeze(u)", ""),
    (9, "y = MeanVarianceNormalization(x)", ""),
    (11, "y = LayerNormalization(x, g)", "float[6] g"),
    (7, "y = PRelu(x, a)", "float[4,1,1] a"),
    (9, "y = OneHot(i, n, v)", "int64[3] i = {0, 3, 7}, int64 n = {4}, float[2] v = {1, 3}"),
    (7, "y = ConvTranspose <strides = [2,2], output_shape = [10,12]> (x, w)", "float[4,2,3,3] w"),
    (7, 'y = ConvTranspose <strides = [2,2], auto_pad = "SAME_UPPER"> (x, w)', "float[4,2,3,3] w"),
    (7, "y = LpPool <kernel_shape = [2,3], pads = [1,0,0,1]> (x)", ""),
    (10, "y = AveragePool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1],"
         "ceil_mode = 1, count_include_pad = 1> (x)", ""),
    (10, "y = AveragePool <kernel_shape = [2,2], strides = [2,2], ceil_mode = 1> (x)", ""),
    (10, "y = MaxPool <kernel_shape = [2,2], strides = [2,2], ceil_mode = 1> (x)", ""),
    (10, "q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s)", "float s = {0.1}"),
    (9, "y = DepthToSpace <blocksize = 2> (x)", ""),
]  # fmt: skip
IDS = [f"{opset}-{body[:60]}" for opset, body, _ in CASES]


@pytest.mark.parametrize(("opset", "body", "weights"), CASES, ids=IDS)
def test_numbers_survive(opset, body, weights, tmp_path):
    source = model_of(f"({IMAGE}) => (y) <{weights}> {{ {body} }}", opset)
    assert_same_numbers(source, built_model(source, tmp_path))


@pytest.mark.parametrize(("opset", "body", "weights"), CASES, ids=IDS)
def test_numbers_survive_in_a_branch(opset, body, weights, tmp_path):
    branch = f"g () => (y) <{weights}> {{ {body} }}"
    source = model_of(
        f"({IMAGE}, bool go) => (out) {{ out = If <then_branch = {branch}, else_branch = {branch}>"
        "(go) }",
        opset,
    )
    assert_same_numbers(source, built_model(source, tmp_path))


def test_numbers_survive_in_a_function(tmp_path):
    source = model_of(
        f"""({IMAGE}) => (y) {{ a = own.F <axis = 2> (x)  y = own.F <axis = 1> (a) }}
        <domain: "own", opset_import: ["" : 9]>
        F <axis> (x) => (y) {{
            c = Clip <min = -0.5> (x)  y = Softmax <axis: int = @axis> (c) }}""",
        9,
    )
    assert_same_numbers(source, built_model(source, tmp_path))


@pytest.mark.parametrize("direction", [0, 1])
def test_batched_scan(direction, tmp_path):
    source = model_of(
        f"""(float[2,6] h, float[2,5,6] x) => (last, all) {{ last, all =
        Scan <num_scan_inputs = 1, directions = [{direction}], {SCAN_BODY}> ("", h, x) }}""",
        8,
    )
    assert_same_numbers(source, built_model(source, tmp_path))


def test_group_norm_with_a_scale_for_each_group(tmp_path):
    """onnxruntime no longer loads this form, so numpy is the reference."""
    source = model_of(
        f"""({IMAGE}) => (y) <float[2] g = {{2, 3}}, float[2] b = {{-1, 1}}> {{
        y = GroupNormalization <num_groups = 2> (x, g, b) }}""",
        18,
    )
    x = np.random.default_rng(0).normal(size=(2, 2, 60)).astype(np.float32)
    want = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) * [[2], [3]] + [[-1], [1]]
    (got,) = run(built_model(source, tmp_path), {"x": x.reshape(2, 4, 5, 6)})
    np.testing.assert_allclose(got.reshape(x.shape), want, atol=1e-4)


def test_the_newest_opset_is_read(tmp_path):
    text = f"({IMAGE}) => (y) {{ y = Softmax <axis = 1> (x) }}"
    built = built_model(model_of(text, onnx.defs.onnx_opset_version()), tmp_path)
    assert_same_numbers(model_of(text, 13), built)


@pytest.mark.parametrize(
    ("opset", "body", "weights", "words"),
    [
        (*resize_11(f'{TF}, mode = "linear"'), "tf_half_pixel_for_nn"),
        (7, "a, y = Dropout(x)", "", "mask"),
        (9, "y, c, d, e, f = BatchNormalization(x, g, b, m, v)", NORM, "training"),
        (8, f"y, z = Scan <num_scan_inputs = 1, {SCAN_BODY}> (n, x, x)", "int64[2] n = {1, 2}",
         "sequence_lens"),
    ],
)  # fmt: skip
def test_forms_without_an_equal_are_refused(opset, body, weights, words, tmp_path):
    with pytest.raises(irconv.UnsupportedError, match=words):
        built_model(model_of(f"({IMAGE}) => (y) <{weights}> {{ {body} }}", opset), tmp_path)
