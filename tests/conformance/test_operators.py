"""Each target against onnxruntime, on forms that frameworks spell differently."""

import numpy as np
import pytest
from helpers import build, check, parse

import irconv

IMAGE = "float[N,4,H,W] x"
CASES = {
    "padding": (
        IMAGE,
        "float[4,4,3,3] w",
        """
        a = Conv <pads = [0,2,1,0]> (x, w)
        b = Conv <auto_pad = "SAME_LOWER", strides = [2,2]> (x, w)
        c = Conv <auto_pad = "SAME_UPPER", strides = [2,3]> (x, w)
        d = Conv <strides = [2,2], dilations = [2,1], pads = [2,1,2,1]> (x, w)""",
    ),
    "groups": (
        IMAGE,
        "float[6,2,3,3] w, float[8,1,3,2] v, float[6] bias",
        """
        a = Conv <group = 2> (x, w, bias)  b = Conv <group = 4, strides = [2,1]> (x, v)
        c = Conv <group = 4, dilations = [2,2]> (x, v)""",
    ),
    "transposed": (
        "float[N,6,H,W] x",
        "float[6,2,3,3] w, float[6,1,2,2] v, float[2] bias",
        """
        a = ConvTranspose <strides = [2,3], pads = [1,0,0,2], output_padding = [1,2]> (x, w, bias)
        b = ConvTranspose <strides = [2,2], auto_pad = "SAME_LOWER"> (x, w)
        c = ConvTranspose <group = 6, strides = [3,2]> (x, v)
        d = ConvTranspose <group = 2, dilations = [2,1]> (x, w)""",
    ),
    "one_and_three_dimensions": (
        "float[N,4,L] x, float[N,4,3,H,W] z",
        "float[4,1,3] w, float[2,2,2,3,3] v",
        """
        a = Conv <group = 4, pads = [2,0]> (x, w)  b = Conv <group = 2, pads = [1,1,1,0,1,1]> (z, v)
        c = MaxPool <kernel_shape = [2], strides = [2], ceil_mode = 1> (x)
        d = AveragePool <kernel_shape = [2,2,3], pads = [0,1,1,1,0,1]> (z)""",
    ),
    "computed_weights": (
        f"{IMAGE}, float[4,2,3,3] w, float[4,1,3,3] v",
        "float unused",
        """
        a = Conv <group = 2> (x, w)  b = Conv <group = 4> (x, v)  c = ConvTranspose(x, w)""",
    ),
    "free_channels": (
        "float[N,C,4,4] x",
        "float[2,3,3,3] w, float[48,2] m",
        """
        a = Conv(x, w)  f = Flatten(x)  b = MatMul(f, m)""",
    ),
    "pools": (
        IMAGE,
        "float unused",
        """
        a = MaxPool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1], ceil_mode = 1> (x)
        b = AveragePool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1], ceil_mode = 1,
            count_include_pad = 1> (x)
        c, d = MaxPool <kernel_shape = [2,3], dilations = [2,1], pads = [1,0,1,2]> (x)""",
    ),
    "resizing": (
        IMAGE,
        "float[4] twice = {1,1,2,2}, float[4] odd = {1,1,0.7,1.5}",
        """
        a = Resize <mode = "linear", coordinate_transformation_mode = "align_corners"> (x, , twice)
        b = Resize <nearest_mode = "floor",
            coordinate_transformation_mode = "asymmetric"> (x, , odd)
        c = Resize <mode = "cubic", exclude_outside = 1> (x, , odd)
        d = Resize <mode = "linear", antialias = 1> (x, , odd)""",
    ),
    "borders": (
        IMAGE,
        "int64[8] pads = {0,1,2,-1,0,0,1,3}, int64[8] few = {0,0,2,1,0,0,1,3}, float fill = {2}",
        """
        a = Pad(x, pads, fill)  b = Pad <mode = "reflect"> (x, few)
        c = Pad <mode = "edge"> (x, pads)  d = Pad <mode = "wrap"> (x, few)""",
    ),
    "reversed_slices": (
        "float[L,4] x",
        "int64[1] far = {-99}, int64[1] near = {-2}, int64[1] zero = {0}, int64[1] back = {-1}",
        """
        a = Slice(x, far, far, zero, back)  b = Slice(x, near, zero, zero, back)
        c = Slice(x, zero, near)""",
    ),
    "integers": (
        "int64[N,4] x, int8[N,4] z",
        "int64[4] by = {7,-7,3,-2}, int8[4] small = {7,-7,3,-2}, int64[2] places = {-1,0}",
        """
        a = Div(x, by)  b = Mod(z, small)  c = Mod <fmod = 1> (x, by)
        d = Gather <axis = 1> (z, places)""",
    ),
    "exact_ties": (
        "float[4] x",
        "float[4] halves = {0.75,1.25,-0.75,0.25}, float step = {0.5}, "
        "float lowest = {-3.4028234663852886e38}",
        """
        none = Sub(x, x)  ties = Add(none, halves)  q = Div(ties, step)  a = Round(q)
        low = Less(x, none)  b = Where(low, lowest, x)""",
    ),
    "other_floats": (
        "float16[N,4,H,W] x, double[N,4,H,W] z",
        "float16[2,4,3,3] w, double[2,4,3,3] v, double third = {0.333333333333333}",
        """
        h = Conv(x, w)  a = Tanh(h)  m = Mul(z, third)  b = Relu(m)""",
    ),
    "sizes_from_data": (
        "float[N,L] x",
        "float zero = {0}, int64[1] two = {2}",
        """
        positive = Greater(x, zero)  a = NonZero(positive)  t = Transpose(a)  b = GatherND(x, t)
        n = Shape <start = 1> (x)  k = Sub(n, two)  c, d = TopK <largest = 0> (x, k)""",
    ),
    "recurrent": (
        "float[L,N,3] x, float[2,N,4] h",
        "float[2,16,3] w, float[2,16,4] r, float[2,32] bias, "
        "float[1,12,3] u, float[1,12,4] v, float[1,24] k",
        """
        a, , b = LSTM <hidden_size = 4, direction = "bidirectional"> (x, w, r, bias, , h)
        c = GRU <hidden_size = 4, linear_before_reset = 1> (x, u, v, k)
        d = GRU <hidden_size = 4> (x, u, v, k)""",
    ),
}
TARGETS = ["torch", "keras", "tf"]


def graph(name):
    inputs, weights, body = CASES[name]
    model = parse(f"({inputs}) => (float[] a) <{weights}> {{ {body} }}")
    made = {output for node in model.graph.node for output in node.output}
    model.graph.ClearField("output")
    for output in sorted(made & set("abcd")):
        model.graph.output.add(name=output)
    return model


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_results_match_at_two_sizes(tmp_path, name, target):
    check(graph(name), target, tmp_path)


@pytest.mark.parametrize(("target", "layer"), [("torch", "nn.LSTM("), ("keras", "layers.LSTM(")])
def test_a_recurrent_layer_with_lengths_is_the_frameworks_own(tmp_path, target, layer):
    text = """(float[5,3,2] x, int32[3] lengths) => (float[5,2,3,4] y, float[2,3,4] h)
        <float[2,16,2] w, float[2,16,4] r> {
        y, h = LSTM <hidden_size = 4, direction = "bidirectional"> (x, w, r, , lengths) }"""
    assert layer in check(text, target, tmp_path, feeds=[{"lengths": [2, 5, 1]}]).source


@pytest.mark.parametrize("target", TARGETS)
def test_branches_and_loops_are_real_control_flow(tmp_path, target):
    text = """(float[N,2,4,4] x, int64 trips, bool flag)
        => (float[N,2,4,4] y, float[T,N,2,4,4] steps)
        <float[2,2,3,3] w, float limit = {3}, bool go = {1}> {
        t = Tanh(x)
        y, steps = Loop(trips, go, x) <body = step (int64 i, bool on, float[N,2,4,4] h)
            => (bool more, float[N,2,4,4] next, float[N,2,4,4] seen) {
            next = If(flag) <
                then_branch = a () => (float[N,2,4,4] c) { c = Conv <pads = [1,1,1,1]> (h, w) },
                else_branch = b () => (float[N,2,4,4] s) { s = Add(h, t) }>
            count = Cast <to = 1> (i)  more = Less(count, limit)  seen = Mul(next, count) }> }"""
    feeds = [{"trips": 2, "flag": True}, {"trips": 9, "flag": False}]
    check(text, target, tmp_path, feeds)


@pytest.mark.parametrize("target", TARGETS)
def test_suppression_gives_as_many_boxes_as_survive(tmp_path, target):
    text = """(float[2,L,4] boxes, float[2,3,L] scores) => (int64[K,3] kept)
        <int64[1] most = {4}, float[1] overlap = {0.1}, float[1] least = {-0.5}> {
        kept = NonMaxSuppression(boxes, scores, most, overlap, least) }"""
    check(text, target, tmp_path)


@pytest.mark.parametrize("target", TARGETS)
def test_a_shift_past_the_width_moves_every_bit_out(tmp_path, target):
    text = (
        """(uint8[4] x, uint8[4] n) => (uint8[4] y) { y = BitShift <direction = "LEFT"> (x, n) }"""
    )
    call = build(parse(text), target, tmp_path).runner()
    (y,), _ = call({"x": np.uint8([1, 1, 1, 3]), "n": np.uint8([0, 7, 8, 200])})
    assert y.tolist() == [1, 128, 0, 0]


@pytest.mark.parametrize("target", TARGETS)
def test_all_that_cannot_be_expressed_is_refused_at_once(tmp_path, target):
    text = """(float[1,1,9] x) => (float[] y, uint32[] z) {
        p = AveragePool <kernel_shape = [2], strides = [4], dilations = [2], ceil_mode = 1,
            count_include_pad = 1> (x)
        y = acme.Spin(p)  z = Cast <to = 12> (x) }"""
    with pytest.raises(
        irconv.UnsupportedError, match=r"(?s)disagree: 'p'.*acme.Spin: 'y'.*uint32 data: 'z'"
    ):
        build(parse(text), target, tmp_path)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil"])
def test_a_nearest_tie_that_float32_misses_is_still_a_tie(tmp_path, rounding):
    text = f"""(float[1,1,L] x, int64[3] size) => (float[1,1,M] y) {{
        y = Resize <nearest_mode = "{rounding}"> (x, , , size) }}"""
    feeds = [{"x": np.arange(n).reshape(1, 1, n), "size": [1, 1, 3]} for n in range(2, 100, 2)]
    check(text, "torch", tmp_path, feeds)


def test_a_padded_window_may_be_larger_than_a_volume(tmp_path):
    text = """(float[N,2,N,H,W] x) => (float[N,2,N,H,W] y) {
        y = AveragePool <kernel_shape = [3,3,3], pads = [1,1,1,1,1,1]> (x) }"""
    check(text, "torch", tmp_path)


@pytest.mark.parametrize("target", TARGETS)
def test_a_computed_crop_may_reach_into_the_padding(tmp_path, target):
    text = """(float[2] x, int64[2] pads) => (float[M] y) <float fill = {7}> {
        y = Pad(x, pads, fill) }"""
    call = build(parse(text), target, tmp_path).runner()
    assert call({"x": np.float32([1, 2]), "pads": np.int64([-3, 3])})[0][0].tolist() == [7, 7]
