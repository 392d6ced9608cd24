"""Sizes that are free or 0, and numbers that frameworks treat in their own way."""

import numpy as np
import pytest
import torch
from helpers import TARGETS, assert_close, build, check, feed_for, parse, run
from pytorch_code import check as check_module
from pytorch_code import normal

import irconv
from irconv.backends.runners import model_file


def test_a_slice_of_nothing_is_empty(tmp_path):
    text = """(float[4] x) => (int64[] first, int64[] rest, int64[] half)
        <int64[1] a = {0}, int64[1] b = {1}, int64[1] c = {2}, int64[1] e = {9999999999},
         int64[1] three = {3}> {
        r = Relu(x)  found = NonZero(r)
        y = Slice(found, a, b, b)  first = Shape(y)  z = Slice(found, b, e, b)  rest = Shape(z)
        n = Shape <start = 1> (found)  less = Sub(n, three)  half = Div(less, c) }"""
    check(text, "onnx", tmp_path, [{"x": [-1] * 4}, {"x": [1] * 4}])


def test_a_factor_after_batch_norm_over_a_free_axis(tmp_path):
    text = """(float[N,C,4] x) => (float[] y) <float[3] s, float[3] var, float k = {2}> {
        n = BatchNormalization(x, s, s, s, var)  y = Mul(n, k) }"""
    check(text, "onnx", tmp_path)


@pytest.mark.parametrize("target", TARGETS)
def test_sizes_of_either_sign_keep_the_other_axes_known(tmp_path, target):
    text = """(float[N,3,H,W] x) => (float[] y, int64[] m, int64[] f)
        <int64[2] side = {8, 8}, int64[2] two = {2, 2}, int64[2] none = {0, 0}> {
        hw = Shape <start = 2> (x)  gap = Sub(side, hw)  a = Div(gap, two)  b = Sub(gap, a)
        pads = Concat <axis = 0> (none, a, none, b)  y = Pad(x, pads)
        m = Mod(gap, two)  f = Mod <fmod = 1> (gap, two) }"""
    assert check(text, target, tmp_path).report.outputs[0].shape == ("N", 3, 8, 8)


@pytest.mark.parametrize("target", TARGETS)
def test_numbers_stay_exact(tmp_path, target):
    text = """(float[2] x) => (float[] y, int64[] z)
        <float k = {41}, int64 small = {7}, int64 large = {10000000001}> {
        d = Div(k, x)  y = Floor(d)  less = Less(x, k)  z = Where(less, large, small) }"""
    check(text, target, tmp_path, [{"x": np.float32([41, 20.5])}])


@pytest.mark.parametrize("target", TARGETS)
def test_a_loop_counter_may_be_a_vector(tmp_path, target):
    text = """(int64[1] n) => (int64[] y, bool[] z) <bool go = {1}> {
        y, z = Loop(n, go) <body = step (int64[1] i, bool on) => (bool more, int64[1] k, bool seen)
            { more = Identity(on)  k = Add(i, i)  seen = Not(on) }> }"""
    check(text, target, tmp_path, [{"n": [3]}])


def test_a_rank_that_rests_on_a_free_size_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(irconv.UnsupportedError, match="--input NAME:SHAPE"):
        build(
            parse("(float[N,3,1] x) => (float[] y) { s = Squeeze(x)  y = Relu(s) }"),
            "torch",
            tmp_path,
        )


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("target", ["torch", "keras"])
def test_a_spelled_out_group_norm_is_one_layer(tmp_path, target, trainable):
    text = """(float[N,3,H,W] x) => (float[] y)
        <float[4,3,1,1] w, float[4,1,1] gain, float[4,1,1] shift, int64[3] groups = {0, 2, -1},
         float[2] val_1 = {1, 1}, float[2] val_2 = {0, 0}, float[4,3,1,1] v> {
        c = Conv(x, w)  g = Reshape(c, groups)  n = InstanceNormalization(g, val_1, val_2)
        s = Shape(c)  r = Reshape(n, s)  m = Mul(r, gain)  a = Add(m, shift)
        y = ConvTranspose(a, v) }"""
    source = check(text, target, tmp_path, trainable=trainable).source
    source = source.split("def build")[-1]  # Keras has a helper for maps that may be large
    assert "GroupNorm" in source
    assert not any(word in source for word in (".transpose", "reshape", "Computed", " * "))


@pytest.mark.parametrize("target", TARGETS)
def test_the_extremes_of_no_detections(tmp_path, target):
    text = """(float[4,3] x, bool[4] keep) => (float[] best, float[] least)
        <int64[1] rows = {0}, int64[1] columns = {1}> { found = Compress <axis = 0> (x, keep)
        best = ReduceMax <keepdims = 0> (found, columns)  least = ReduceMin(found, rows) }"""
    check(text, target, tmp_path, [{"keep": [0, 0, 0, 0]}, {"keep": [1, 0, 1, 0]}])


def test_sizes_are_followed_through_pytorchs_table_of_pads(tmp_path):
    text = """(float[N,3,L] x) => (float[] y)
        <int64[5] none = {0,0,0,0,0}, int64[2] pairs = {-1,2}, int64[1] last = {-1},
         int64[1] far = {-9223372036854775807}, int64[1] rows = {0}> {
        n = Shape <start = 2> (x)  all = Concat <axis = 0> (n, none)  table = Reshape(all, pairs)
        flipped = Slice(table, last, far, rows, last)  t = Transpose <perm = [1,0]> (flipped)
        pads = Reshape(t, last)  y = Pad(x, pads) }"""
    assert check(text, "torch", tmp_path).report.outputs[0].shape[:2] == ("N", 3)


def test_instance_norm_of_no_detections(tmp_path):
    text = """(float[2,3,4] x, bool[2] keep) => (float[] y) <float[3] gain, float[3] shift> {
        found = Compress <axis = 0> (x, keep)  y = InstanceNormalization(found, gain, shift) }"""
    check(text, "torch", tmp_path, [{"keep": [0, 0]}, {"keep": [1, 0]}])


@pytest.mark.parametrize("target", ["torch", "keras", "tf"])
def test_a_free_axis_expands_whether_or_not_it_is_one(tmp_path, target):
    text = "(float[N,1] x) => (float[] y) <int64[3] shape = {2,3,4}> { y = Expand(x, shape) }"
    check(text, target, tmp_path)


@pytest.mark.parametrize("target", ["torch", "keras", "tf"])
@pytest.mark.parametrize("element", ["int32", "int64"])
def test_the_lowest_integer_is_among_the_smallest(tmp_path, target, element):
    text = f"""({element}[4] x) => ({element}[] y, int64[] places) <int64[1] k = {{3}}> {{
        y, places = TopK <largest = 0> (x, k) }}"""
    check(text, target, tmp_path, [{"x": [3, np.iinfo(element).min, 3, 0]}])


@pytest.mark.parametrize("step", ["Mul", "Div"])
@pytest.mark.parametrize("target", ["keras", "tf"])
def test_a_scale_after_hard_swish_survives_tensorflows_optimiser(tmp_path, target, step):
    model = parse(f"""(float[N,3,H,W] x) => (float[] y)
        <float[4,3,1,1] w, float[4] b, float scale = {{0.97}}> {{
        c = Conv(x, w, b)  h = HardSwish(c)  y = {step}(h, scale) }}""")
    built, feed = check(model, target, tmp_path), feed_for(model)
    if target == "keras":  # `predict` goes through the optimiser, and a plain call does not
        net = model_file.run(built.folder).load()
        got = net.predict(feed["x"].transpose(0, 2, 3, 1), verbose=0)
        assert_close(got.transpose(0, 3, 1, 2), run(model, feed)[0])


@pytest.mark.parametrize("element", ["int64", "float"])
@pytest.mark.parametrize(("start", "step"), [(0, 1), (2, 3), (0, -1), (2, -2)])
def test_a_range_that_runs_the_wrong_way_is_empty(tmp_path, element, start, step):
    text = f"""({element} stop) => ({element}[] y)
        <{element} start = {{{start}}}, {element} step = {{{step}}}> {{
        y = Range(start, stop, step) }}"""
    built = check(text, "torch", tmp_path, [{"stop": 7}, {"stop": -5}, {"stop": start}])
    assert " if " not in built.source


@pytest.mark.parametrize("target", ["onnx", "torch"])
@pytest.mark.parametrize(
    "node",
    [
        "com.microsoft.QLinearGlobalAveragePool(q, step, zero, step, zero)",
        "com.microsoft.QLinearAveragePool <kernel_shape = [2,2]> (q, step, zero, step, zero)",
        "com.microsoft.FusedMatMul <transA = 1, transBatchA = 1, transBatchB = 1> (x, x)",
        "Unique <axis = 1> (x)",
    ],
)
def test_the_sizes_after_a_rare_operator_are_the_real_ones(tmp_path, target, node):
    text = f"""(float[N,3,4,5] x) => (int64[] y) <float step = {{0.1}}, uint8 zero = {{128}}> {{
        q = QuantizeLinear(x, step, zero)  r = {node}  y = Shape(r) }}"""
    check(text, target, tmp_path)


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_grid_sample_is_one_call_in_pytorch(mode, padding, corners, tmp_path):
    settings = f'<mode = "{mode}", padding_mode = "{padding}", align_corners = {corners}>'
    text = f"""(float[N,2,H,W] x, float[N,5,6,2] g, float[N,2,3,4,5] v, float[N,2,3,4,3] h)
        => (y, z) {{ y = GridSample {settings} (x, g)  z = GridSample {settings} (v, h) }}"""
    built, model = check(text, "torch", tmp_path), parse(text)
    feed = feed_for(model, {"H": 4, "W": 4})
    feed["g"] = np.round(feed["g"] * 4) / 4  # ties
    assert_close(built.runner()(feed)[0][0], run(model, feed)[0])
    assert ("F.grid_sample(" in built.source) == ((mode, padding) != ("nearest", "reflection"))


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("target", ["onnx", "torch"])
def test_pytorch_s_ties_in_a_reflected_grid(target, corners, tmp_path):
    class Sample(torch.nn.Module):
        def forward(self, x, grid):
            return torch.nn.functional.grid_sample(x, grid, "nearest", "reflection", corners)

    steps = torch.arange(-24, 25) / 4
    feed = normal(1, 1, 5, 4), torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1)[None]
    check_module(Sample(), "x:1x1x5x4 grid:1x49x49x2", [feed], tmp_path, target, verify=False)


@pytest.mark.parametrize("target", ["torch", "keras"])
@pytest.mark.parametrize("limit", [2**32 + 1, 2**63 - 1])
def test_the_smaller_of_a_size_and_a_huge_number(limit, target, tmp_path):
    text = f"""(float[N,3] x) => (y) <int64[1] zero = {{0}}, int64[1] most = {{{limit}}}> {{
        s = Shape <end = 1> (x)  end = Min(s, most)  y = Slice(x, zero, end, zero) }}"""
    check(text, target, tmp_path)


@pytest.mark.parametrize("coordinates", ["half_pixel", "align_corners"])
def test_keras_resizes_a_volume_with_one_helper(coordinates, tmp_path):
    text = f"""(float[N,2,3,4,7] x) => (y) <int64[3] sizes = {{6, 9, 3}}> {{
        y = Resize <mode = "linear", axes = [2,3,4],
            coordinate_transformation_mode = "{coordinates}"> (x, , , sizes) }}"""
    assert check(text, "keras", tmp_path).source.count("resize_linear(") == 2
