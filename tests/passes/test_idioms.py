"""Spelled-out layers become the frameworks' own calls, and what only looks like them does not."""

import numpy as np
import pytest
from helpers import assert_close, build, check, feed_for, parse, run

from irconv.backends.runners import model_file

NUMBERS = """float zero = {0}, float half = {0.5}, float one = {1}, float two = {2},
    float three = {3}, float six = {6}, float eps = {0.01}, float root = {0.70710678},
    float slope = {0.7978846}, float cubic = {0.044715}, float inverse = {-0.5},
    int64[1] last = {-1}, int64[1] first = {1}, float[6] gain, float[6] shift, float[4,1] rows"""
MOMENTS = "m = ReduceMean(x, last)  d = Sub(x, m)  q = Mul(d, d)  v = ReduceMean(q, last)"
ROOT = "e = Add(v, eps)  r = Sqrt(e)"
POWER = "q = Pow(x, two)  v = ReduceMean(q, last)"
TANH = "t = Tanh(s)  u = Add(t, one)  h = Mul(x, half)  y = Mul(h, u)"


def text(body, weights="", x="N,4,6"):
    return f"(float[{x}] x) => (float[] y) <{NUMBERS}{weights and ', '}{weights}> {{ {body} }}"


SPELLINGS = {
    "pytorch": (
        f"{MOMENTS} {ROOT}  n = Div(d, r)  g = Mul(n, gain)  y = Add(g, shift)",
        "nn.LayerNorm(6, eps=0.01)",
    ),
    "no weights": (f"{MOMENTS} {ROOT}  y = Div(d, r)", "F.layer_norm(x, (6,), eps=0.01)"),
    "tensorflow": (
        f"""{MOMENTS} {ROOT}  i = Reciprocal(r)  f = Mul(i, gain)  a = Mul(x, f)  c = Mul(m, f)
        o = Sub(shift, c)  y = Add(a, o)""",
        "nn.LayerNorm(6, eps=0.01)",
    ),
    "difference of means": (
        f"""m = ReduceMean(x, last)  q = Mul(x, x)  p = ReduceMean(q, last)  w = Mul(m, m)
        z = Sub(p, w)  v = Max(z, zero)  {ROOT}  d = Sub(x, m)  n = Div(d, r)  y = Mul(gain, n)""",
        "bias=False",
    ),
    "flax": (
        f"""s = ReduceSum <keepdims = 0> (x, last)  m = Div(s, six)  q = Mul(x, x)
        t = ReduceSum <keepdims = 0> (q, last)  p = Div(t, six)  w = Mul(m, m)  z = Sub(p, w)
        c = Max(zero, z)  v = Unsqueeze(c, last)  {ROOT}  i = Reciprocal(r)  f = Mul(i, gain)
        u = Unsqueeze(m, last)  d = Sub(x, u)  n = Mul(d, f)  y = Add(n, shift)""",
        "nn.LayerNorm(6, eps=0.01)",
    ),
    "softmax": (
        """m = ReduceMax(x, first)  d = Sub(x, m)  e = Exp(d)
        s = ReduceSum <keepdims = 0> (e, first)  u = Unsqueeze(s, first)  y = Div(e, u)""",
        "F.softmax(x, dim=1)",
    ),
    "channels": (
        f"{MOMENTS.replace('last', 'first')} {ROOT}  n = Div(d, r)  y = Mul(n, rows)",
        "nn.LayerNorm(4,",
    ),
    "rms": (
        f"{POWER}  e = Add(v, eps)  r = Pow(e, inverse)  n = Mul(x, r)  y = Mul(gain, n)",
        "nn.RMSNorm(6, eps=0.01)",
    ),
    "gelu by tanh": (
        f"p = Pow(x, three)  c = Mul(p, cubic)  a = Add(x, c)  s = Mul(a, slope)  {TANH}",
        'approximate="tanh"',
    ),
    "gelu by erfc": (
        """n = Neg(x)  s = Mul(n, root)  e = Erf(s)  c = Sub(one, e)  h = Mul(half, x)
        y = Mul(h, c)""",
        "F.gelu(x)",
    ),
    "hard sigmoid": (
        "a = Add(x, three)  c = Clip(a, zero, six)  y = Div(c, six)",
        "F.hardsigmoid(x)",
    ),
    "mish": ("s = Softplus(x)  t = Tanh(s)  y = Mul(t, x)", "F.mish(x)"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_becomes_one_call(tmp_path, name):
    body, call = SPELLINGS[name]
    source = check(text(body), "torch", tmp_path).source
    assert call in source
    assert not any(part in source for part in (".mean(", "sqrt(", " * ", " + "))


@pytest.mark.parametrize(
    "body",
    [
        f"{MOMENTS}  r = Sqrt(v)  e = Add(r, eps)  y = Div(d, e)",  # epsilon outside the root
        f"{MOMENTS.replace('q, last', 'q, first')} {ROOT}  y = Div(x, r)",
        f"{MOMENTS} {ROOT}  y = Div(x, r)",  # not centred
        f"q = Pow(x, three)  a = Abs(q)  v = ReduceMean(a, last) {ROOT}  y = Div(x, r)",
        f"{POWER} {ROOT}  y = Mul(x, r)",
        f"q = Mul(x, x)  s = ReduceSum(q, last)  v = Div(s, three) {ROOT}  y = Div(x, r)",
        "m = ReduceMax(x, last)  d = Sub(x, m)  e = Exp(d)  s = ReduceSum(e, first)  y = Div(e, s)",
        f"p = Pow(x, two)  c = Mul(p, cubic)  a = Add(x, c)  s = Mul(a, slope)  {TANH}",
        "s = Mul(x, root)  e = Erf(s)  c = Sub(one, e)  h = Mul(half, x)  y = Mul(h, c)",
    ],
)
def test_a_near_miss_stays_spelled_out(tmp_path, body):
    source = check(text(body), "torch", tmp_path).source
    assert not any(call in source for call in ("Norm(", "_norm(", "gelu", "softmax"))


def test_a_gain_along_another_axis_stays_outside_the_layer(tmp_path):
    body = f"{MOMENTS} {ROOT}  n = Div(d, r)  y = Mul(n, rows)"
    assert "F.layer_norm(" in check(text(body), "torch", tmp_path).source


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("tensorflow", "layers.LayerNormalization("),
        ("no weights", "scale=False"),
        ("rms", "layers.RMSNormalization("),
    ],
)
def test_keras_has_the_norms_too(tmp_path, name, call):
    assert call in check(text(SPELLINGS[name][0]), "keras", tmp_path).source


@pytest.mark.parametrize(
    ("shape", "over", "weight", "call"),
    [
        ("0,0,0,2,3", "1,2,4", "2,3", "nn.GroupNorm(2, 6, eps=0.01)"),
        ("0,0,0,6", "1,2", "6", "nn.InstanceNorm2d(6, eps=0.01, affine=True)"),
        ("0,0,0,2,3", "1,2,3", "2,3", ".mean("),
        ("0,0,0,2,3", "1,2,4", "2,1", ".mean("),
    ],
)
def test_tensorflows_moments_over_groups_or_pixels(tmp_path, shape, over, weight, call):
    vectors = {"shape": shape, "over": over}
    weights = ", ".join(f"int64[{v.count(',') + 1}] {k} = {{{v}}}" for k, v in vectors.items())
    body = f"""z = Reshape(x, shape)  {MOMENTS.replace("x", "z").replace("last", "over")} {ROOT}
        i = Reciprocal(r)  f = Mul(i, g)  a = Mul(z, f)  c = Mul(m, f)  o = Sub(s, c)  n = Add(a, o)
        whole = Shape(x)  y = Reshape(n, whole)"""
    model = text(body, f"{weights}, float[{weight}] g, float[{weight}] s", "N,H,W,6")
    assert call in check(model, "torch", tmp_path).source
    assert ("GroupNormalization" in check(model, "keras", tmp_path).source) == ("Norm" in call)


def test_a_trained_norm_keeps_its_weights_and_its_module(tmp_path):
    model = parse(text(SPELLINGS["pytorch"][0]))
    for node in model.graph.node:
        node.name = f"/final/{node.output[0]}"
    built = check(model, "torch", tmp_path, trainable=True)
    assert "self.final = nn.LayerNorm" in built.source
    assert len(list(model_file.run(built.folder).load().parameters())) == 2


def test_the_layer_norm_that_keras_2_makes_of_a_batch_norm(tmp_path):
    weights = """int64[1] unit = {1}, int64[1] size = {6}, int64[3] others = {0, 2, 3},
        int64[1] kept = {1}"""
    body = """s = Shape(x)  lead = Shape <end = 2> (x)  count = ReduceProd(lead)
        image = Concat <axis = 0> (unit, count, size, unit)  p = Reshape(x, image)
        ones = Expand(one, count)  zeros = Expand(zero, count)
        m = ReduceMean(p, others)  mean = Reshape(m, last)  d = Sub(p, m)
        t = ReduceSumSquare <keepdims = 0> (d, others)  ps = Shape(p)  sizes = Gather(ps, others)
        n = ReduceProd <keepdims = 0> (sizes)  f = Cast <to = 1> (n)  v = Div(t, f)
        b = BatchNormalization <epsilon = 0.001> (p, ones, zeros, mean, v)
        r = Reshape(b, s)  g = Mul(r, gain)  y = Add(g, shift)"""
    source = check(text(body, weights, "N,L,6"), "torch", tmp_path).source
    assert "nn.LayerNorm(6, eps=0.001)" in source
    assert "reshape" not in source


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        (
            "r = Reshape(x, flat)  g = Gemm(r, w, b)  s = Shape <end = 2> (x)"
            "  t = Concat <axis = 0> (s, five)  y = Reshape(g, t)",
            "int64[2] flat = {-1, 6}, int64[1] five = {5}, float[6,5] w, float[5] b",
        ),
        (
            'p = Einsum <equation = "abc,cde->abde"> (x, w)  q = Add(p, b)'
            '  y = Einsum <equation = "abcd,cde->abe"> (q, o)',
            "float[6,2,3] w, float[2,3] b, float[2,3,5] o",
        ),
    ],
)
def test_a_projection_is_a_plain_linear_layer(tmp_path, body, weights):
    source = check(text(body, weights, "N,L,6"), "torch", tmp_path).source
    assert "nn.Linear(6," in source
    assert not any(part in source for part in ("reshape", "einsum", "flatten", " + "))


@pytest.mark.parametrize(
    ("split", "perm", "joined", "call"),
    [
        ("0,2,2,2,4,6", "0,1,4,2,5,3", "0,2,8,12", "F.pixel_shuffle("),
        ("0,2,2,2,4,6", "0,3,4,1,5,2", "0,2,8,12", "F.pixel_shuffle("),
        ("0,8,2,2,3,2", "0,1,3,5,2,4", "0,32,2,3", "F.pixel_unshuffle("),
        ("0,8,2,2,3,2", "0,3,5,1,2,4", "0,32,2,3", "F.pixel_unshuffle("),
        ("0,2,2,2,6,4", "0,1,4,2,5,3", "0,2,12,8", ".permute("),
        ("0,8,3,2,2,2", "0,1,3,5,2,4", "0,32,3,2", ".permute("),
    ],
)
@pytest.mark.parametrize("target", ["torch", "keras", "tf"])
def test_pixels_move_by_the_frameworks_own_call(tmp_path, target, split, perm, joined, call):
    weights = f"float[8,3,1,1] w, float[8] b, int64[6] a = {{{split}}}, int64[4] z = {{{joined}}}"
    body = f"""c = Conv(x, w, b)  s = Reshape(c, a)  t = Transpose <perm = [{perm}]> (s)
        y = Reshape(t, z)"""
    built = check(text(body, weights, "N,3,4,6"), target, tmp_path)
    if target == "torch":
        assert call in built.source
    elif target == "keras":
        assert ("_to_" in built.source) == ("pixel" in call)


@pytest.mark.parametrize(("pads", "same"), [("0,1,1,2", True), ("1,2,0,1", False)])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_pytorch_says_same_only_for_its_own_uneven_padding(tmp_path, pads, same):
    model = text(f"y = Conv <pads = [{pads}]> (x, w)", "float[2,3,2,4] w", "N,3,H,W")
    assert ('padding="same"' in check(model, "torch", tmp_path).source) == same


@pytest.mark.parametrize(("stride", "separable"), [(1, True), (2, False)])
def test_keras_joins_a_separable_convolution_and_its_activation(tmp_path, stride, separable):
    body = f"""d = Conv <group = 3, pads = [1,1,1,1]> (x, w, b)
        p = Conv <strides = [{stride},{stride}]> (d, k, c)  r = Clip(p, zero, six)  y = Neg(r)"""
    weights = "float[6,1,3,3] w, float[6] b, float[4,6,1,1] k, float[4] c"
    source = check(text(body, weights, "N,3,H,W"), "keras", tmp_path).source
    assert ("SeparableConv2D" in source) == separable
    assert 'activation="relu6"' in source


@pytest.mark.parametrize(("pads", "left"), [("0,0,0,0", []), ("1,1,1,1", ["Add"])])
def test_a_scale_after_an_activation_folds_into_the_next_layer(tmp_path, pads, left):
    body = (
        f"h = HardSwish(x)  m = Mul(half, h)  a = Add(m, three)  y = Conv <pads = [{pads}]> (a, w)"
    )
    built = check(text(body, "float[2,3,3,3] w", "N,3,H,W"), "onnx", tmp_path)
    assert [node.op_type for node in built.graph.node] == ["HardSwish", *left, "Conv"]


@pytest.mark.parametrize(
    ("rest", "carried"),
    [
        ("s = Add(x, a)  y = Conv(s, v, c)", True),
        ("s = Add(a, a)  y = Conv(s, v, c)", False),
        ("s = Add(x, a)  y = Conv <pads = [1,1,1,1]> (s, v, c)", False),
        ("s = Add(x, a)  t = Conv(s, w, c)  y = Mul(t, s)", False),
    ],
)
def test_keras_is_spared_a_bias_that_only_unpadded_convolutions_see(tmp_path, rest, carried):
    weights = "float[3,3,1,1] w, float[3] b, float[3,3,2,2] v, float[3] c"
    model = parse(text(f"a = Conv(x, w, b)  {rest}", weights, "N,3,H,W"))
    built = check(model, "keras", tmp_path)
    assert ("use_bias=False" in built.source) == carried
    assert ("s" in built.provenance["tensors"]) != carried


@pytest.mark.parametrize(
    ("x", "weights", "body"),
    [
        ("N,L", "float far = {inf}", "s = ReduceSum(x, last)  y = Mul(s, far)"),
        (
            "4,1,5,4",
            "int64[6] split = {5,1,2,2,2,2}, int64[4] to = {5,4,2,2}",
            "s = Reshape(x, split)  t = Transpose <perm = [0,1,3,5,2,4]> (s)  y = Reshape(t, to)",
        ),
    ],
)
def test_what_only_has_the_form_of_a_mean_or_a_pixel_shuffle_stays(tmp_path, x, weights, body):
    check(text(body, weights, x), "torch", tmp_path)


def test_an_activation_overwrites_only_what_nothing_else_needs(tmp_path):
    import torch

    body = """a = Relu(x)  c = Conv(a, w)  r = Relu(c)  d = Conv(r, w)  s = Relu(d)  t = Tanh(s)
        u = Relu(t)  e = Add(u, d)  f = Conv(e, w)  y = Add(x, f)"""
    built = check(text(body, "float[3,3,1] w", "N,3,L"), "torch", tmp_path)
    assert built.source.count("inplace=True") == built.source.count(".add_(") == 1
    x = torch.randn(2, 3, 5, requires_grad=True)
    model_file.run(built.folder).load()(x).sum().backward()
    assert x.grad.abs().sum() > 0


EMBEDDINGS = """(int64[N,L] ids) => (float[] y)
    <float[30,4] words, float[9,4] places, float[1,1,4] token, int64[1] zero = {0},
     int64[1] one = {1}, int64[1,9] counts = {0,1,2,3,4,5,6,7,8}> {
    w = Gather(words, ids)  length = Shape <start = 1> (ids)  at = Slice(counts, zero, length, one)
    p = Gather(places, at)  e = Add(w, p)  batch = Shape <end = 1> (ids)
    sizes = Concat <axis = 0> (batch, one, one)  t = Expand(token, sizes)
    y = Concat <axis = 1> (t, e) }"""


@pytest.mark.parametrize("target", ["torch", "keras"])
def test_positions_and_a_class_token_need_no_table_and_no_custom_layer(tmp_path, target):
    built = build(model := parse(EMBEDDINGS), target, tmp_path)
    for ids in ([[3, 0, -1]], np.arange(18).reshape(2, 9)):
        feed = feed_for(model, ids=ids)
        assert_close(built.runner()(feed)[0][0], run(model, feed)[0])
    assert not built.report.custom_layers
    assert "counts" not in built.source
    assert built.source.count("where") == (target == "torch")


def test_pytorchs_own_embedding_still_refuses_a_negative_id(tmp_path):
    model = parse(EMBEDDINGS)
    (table,) = (tensor for tensor in model.graph.initializer if tensor.name == "words")
    table.name = model.graph.node[0].input[0] = "words.weight"
    built = build(model, "torch", tmp_path)
    assert "where" not in built.source
    with pytest.raises(IndexError):
        built.runner()(feed_for(model, ids=[[3, -1]]))
