import pytest
from helpers import check

from irconv.passes.layout.minimum_cut import first_side

LAST, FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
WEIGHTS = "float[4,4,3,3] w, float[4,4,1,1] v"
CONV = "Conv <pads = [1,1,1,1]>"


def transposes(text, folder, **options):
    return check(text, "tf", folder, **options).operators()["Transpose"]


@pytest.mark.parametrize(
    ("body", "more"),
    [
        ("m = Mul(c, k)  s = Sigmoid(m)  z = Add(s, c)", "float[4,1,1] k"),
        ("a, b = Split <axis = 1, num_outputs = 2> (c)  z = Concat <axis = 1> (b, a)", "float k"),
        (
            's = Softmax <axis = 1> (c)  z = Pad <mode = "reflect"> (s, k)',
            "int64[8] k = {0,0,1,2,0,0,0,1}",
        ),
        (
            "g = ReduceMean <keepdims = 0> (c, k)  e = Tanh(g)  u = Unsqueeze(e, k)  z = Mul(c, u)",
            "int64[2] k = {2,3}",
        ),
        (
            "s = Shape(c)  p = MaxPool <kernel_shape = [2,2], strides = [2,2]> (c) "
            'z = Resize <mode = "linear"> (p, , , s)',
            "float k",
        ),
    ],
)
def test_what_stands_between_convolutions_follows_them(tmp_path, body, more):
    text = f"""(float[N,4,H,W] x) => (float[] y) <{WEIGHTS}, {more}> {{
        c = {CONV} (x, w)  {body}  y = Conv(z, v) }}"""
    assert transposes(text, tmp_path) == 0


def test_a_flatten_gives_its_permutation_to_the_dense_layer(tmp_path):
    text = f"""(float[N,4,4,4] x) => (float[N,5] y) <{WEIGHTS}, float[64,5] m> {{
        c = {CONV} (x, w)  f = Flatten(c)  r = Relu(f)  y = MatMul(r, m) }}"""
    assert transposes(text, tmp_path) == 0


def test_a_dense_layer_takes_the_permutation_of_the_reshape_after_it(tmp_path):
    text = f"""(float[N,5] x) => (float[N,4,3,2] y)
        <{WEIGHTS}, float[5,24] m, float[24] b, int64[4] s = {{-1,4,3,2}}> {{
        d = Gemm(x, m, b)  t = Tanh(d)  r = Reshape(t, s)  y = {CONV} (r, w) }}"""
    assert transposes(text, tmp_path) == 0


def test_a_channel_shuffle_costs_one_transpose(tmp_path):
    text = f"""(float[1,4,5,5] x) => (float[1,4,5,5] y)
        <{WEIGHTS}, int64[5] split = {{1,2,2,5,5}}, int64[4] merge = {{1,4,5,5}}> {{
        c = {CONV} (x, w)  a = Reshape(c, split)  t = Transpose <perm = [0,2,1,3,4]> (a)
        m = Reshape(t, merge)  y = Conv(m, v) }}"""
    assert transposes(text, tmp_path) == 1


def test_the_smaller_tensor_is_the_one_that_is_transposed(tmp_path):
    text = """(float[1,4,8,8] x) => (float[1,4,2,2] y) <float[4,4,1,1] v, int64[2] from = {0,0},
        int64[2] to = {2,2}, int64[2] axes = {2,3}> {
        c = Conv(x, v)  y = Slice(c, from, to, axes) }"""
    built = check(text, "keras", tmp_path, io_layout="keep")
    assert built.source.index("Cropping2D") < built.source.rindex("ops.transpose(")
    assert all(port.perm is None for port in built.report.inputs + built.report.outputs)


CHANNELS_LAST = f"""(float[N,H,W,4] x) => (float[N,H,W,4] y) <{WEIGHTS}, float[4] k> {{
    a = Transpose <perm = [0,3,1,2]> (x)  c = {CONV} (a, w)  b = Transpose <perm = [0,2,3,1]> (c)
    r = Relu(b)  m = Mul(r, k)  s = Add(m, x)  d = Transpose <perm = [0,3,1,2]> (s)
    e = Conv(d, v)  y = Transpose <perm = [0,2,3,1]> (e) }}"""


def test_a_channels_last_source_loses_its_transposes_in_pytorch(tmp_path):
    built = check(CHANNELS_LAST, "torch", tmp_path)
    assert "permute" not in built.source
    assert [port.perm for port in built.report.inputs + built.report.outputs] == [FIRST, FIRST]


def test_a_channels_last_source_keeps_its_ports_in_tensorflow(tmp_path):
    built = check(CHANNELS_LAST, "tf", tmp_path)
    assert not built.operators()["Transpose"]
    assert [port.perm for port in built.report.inputs + built.report.outputs] == [None, None]


def test_one_channel_converted_by_a_reshape_is_a_feature_map(tmp_path):
    text = """(float[N,6,7,1] x) => (float[N,2,4,5] y) <float[2,1,3,3] w, int64[4] s = {-1,1,6,7}> {
        r = Reshape(x, s)  y = Conv(r, w) }"""
    built = check(text, "torch", tmp_path)
    assert built.report.inputs[0].perm == FIRST
    assert "reshape" not in built.source


def test_only_ports_joined_to_a_convolution_move(tmp_path):
    text = """(float[N,4,4,4] x, float[N,4,4,4] mask, float[N,4,4,4] other)
        => (float[N,4,4,4] y, float[N,4,16] flat, float[N,4,4,4] z)
        <float[4,4,1,1] v, int64[3] s = {0,4,16}> {
        c = Conv(x, v)  y = Mul(c, mask)  flat = Reshape(c, s)  z = Relu(other) }"""
    report = check(text, "tf", tmp_path).report
    assert [port.perm for port in report.inputs] == [LAST, LAST, None]
    assert [port.perm for port in report.outputs] == [LAST, None, None]


def test_the_cut_pays_for_a_group_once_and_takes_costs_past_32_bits():
    groups = [(3e12, ["first", "a", "b"]), (2e12, ["a", "second"]), (2e12, ["b", "second"])]
    assert first_side(groups, "first", "second") & {"a", "b"} == set()
    groups[0] = (5e12, groups[0][1])
    assert first_side(groups, "first", "second") >= {"a", "b"}
