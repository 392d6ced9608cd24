"""Two models whose outputs agree within the tolerance on every input tried."""

import pytest
from helpers import parse

import irconv

# After a normalisation no scale of the input reaches the clip.
BOUNDED = """(float[N,16] x) => (y) <float[16,16] w,
    float[16] g = {1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1},
    float[16,4] v, float low = {0}, float high = {6}, float half = {0.5}> {
    m = MatMul(x, w)  n = LayerNormalization(m, g)  h = MatMul(n, w)  k = Tanh(h)
    o = LayerNormalization <epsilon = 1e-5> (k, g)  a = Clip(o, low, high)  y = MatMul(a, v) }"""
SHARED = BOUNDED.replace(
    "y = MatMul(a, v)", "b = Neg(a)  s = Concat <axis = 0> (a, b)  y = MatMul(s, v)"
)
CLAMPED = BOUNDED.replace("Clip(o, low, high)", "Min(o, high)")
POOLED = """(float[N,3,96,96] x) => (y) <float[4,3,3,3] w, int64[8] pads = {0,0,1,1,0,0,1,1},
    float[4] far = {100, 100, 100, 100}, float[4,4] v, float k = {1.1}> {
    t = Tanh(x)  p = Pad <mode = "constant"> (t, pads)  c = Conv(p, w)  r = Relu(c)
    g = GlobalAveragePool(r)  f = Flatten(g)  h = MatMul(f, v)  y = Add(h, far) }"""


def compared(text, old, new, **options):
    assert old in text
    return irconv.verify(parse(text), parse(text.replace(old, new)), **options)


@pytest.mark.parametrize(
    ("text", "old", "new", "words"),
    [
        (BOUNDED, "Clip(o, low, high)", "Relu(o)", r"computes Relu, expected Clip\(0, 6\)"),
        (SHARED, "Clip(o, low, high)", "Relu(o)", "computes Relu"),
        (CLAMPED, "Min(o, high)", "Identity(o)", r"the source has Min\(6\) after 'o'"),
        (BOUNDED, "epsilon = 1e-5", "epsilon = 1e-6", "epsilon 1e-06, expected 1e-05"),
        (POOLED, '"constant"', '"reflect"', "'c' has a relative error of"),
    ],
)
def test_what_the_graphs_show_to_differ_fails_unless_a_tolerance_is_given(text, old, new, words):
    with pytest.raises(irconv.VerificationError, match=words):
        compared(text, old, new)
    assert compared(text, old, new, tolerance=1e-3).status == "passed"


@pytest.mark.parametrize(
    "spelling",
    [
        "r = Relu(o)  a = Min(r, high)",
        "s = Mul(o, half)  t = Mul(high, half)  c = Clip(s, low, t)  a = Div(c, half)",
    ],
)
def test_another_spelling_of_one_function_passes(spelling):
    assert compared(BOUNDED, "a = Clip(o, low, high)", spelling).status == "passed"


def test_a_scale_that_is_moved_past_an_activation_passes():
    after = POOLED.replace("f = Flatten(g)", "q = Mul(g, k)  f = Flatten(q)")
    before = POOLED.replace("c = Conv(p, w)", "q = Mul(p, k)  c = Conv(q, w)")
    assert irconv.verify(parse(after), parse(before)).status == "passed"


def test_the_ids_that_only_the_second_model_compares_with_are_tried():
    text = """(int64[N,T] ids) => (y) <float[30000] table, int64 pad = {12345}, float zero = {0}> {
        y = Gather(table, ids) }"""
    masked = "e = Gather(table, ids)  is_pad = Equal(ids, pad)  y = Where(is_pad, zero, e)"
    with pytest.raises(irconv.VerificationError, match="12345"):
        compared(text, "y = Gather(table, ids)", masked)


@pytest.mark.parametrize(
    "last", ["y = Max(h, c)", "b = Cast <to = 16> (h)  y = Cast <to = 1> (b)"], ids=["rank", "type"]
)
def test_a_model_with_odd_inner_tensors_matches_itself(last):
    text = f"""(float[2,8] x) => (y) <float[8,8] w, float[1,1,1] c = {{0.5}}> {{
        h = MatMul(x, w)  {last} }}"""
    assert irconv.verify(parse(text), parse(text)).status == "passed"
