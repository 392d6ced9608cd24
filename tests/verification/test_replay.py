"""Ties, rounding flips and random draws raise no alarm, and hide no fault."""

import numpy as np
import pytest

# Two right implementations differ in their last bits. Here, the built one is off by `drift`.
DRIFT = "drift = {1.0}", "drift = {1.00002}"

QUANTISED = """(float[2000,32] x) => (float[2000,32] y)
    <float drift = {1.0}, float[32,32] w, float[32,32] v, float scale = {0.05}, int8 zero = {0},
     float wider = {0.2}, float wrong = {0.21}> {
    a = Mul(x, drift)  q = QuantizeLinear(a, scale, zero)  d = DequantizeLinear(q, scale, zero)
    b = MatMul(d, w)  r = QuantizeLinear(b, wider, zero)  e = DequantizeLinear(r, wider, zero)
    y = MatMul(e, v) }"""
NOISY = """(float[40,50] x) => (float[40,50] y) <float k = {2.0}, float gain = {3.0}> {
    a = Mul(x, k)  noise = RandomNormalLike <scale = 1.0, seed = 1.0> (a)
    s = Add(a, noise)  y = Mul(s, gain) }"""
RESEEDED = "seed = 1.0", "seed = 2.0"


@pytest.mark.parametrize("target", ["onnx", "torch"])
def test_rounding_flips_are_replayed_at_the_usual_tolerance(verify, target):
    result = verify(QUANTISED, DRIFT, target=target)
    assert (result.status, result.tolerance) == ("passed", 1e-3)
    assert result.method.startswith("replay") and "quantisers" in result.method
    assert not result.notes


@pytest.mark.parametrize(
    ("fault", "tensor"),
    [
        (("= QuantizeLinear(b, wider", "= QuantizeLinear(b, wrong"), "r"),
        (("DequantizeLinear(r, wider", "DequantizeLinear(r, wrong"), "y"),
        (("MatMul(d, w)", "MatMul(d, v)"), "b"),
    ],
)
def test_a_fault_among_quantisers_fails_at_its_place(verify, fault, tensor):
    result = verify(QUANTISED, DRIFT, fault)
    assert result.status == "failed"
    assert repr(tensor) in result.message


def test_a_wrong_quantisation_axis_fails(verify):
    text = """(float[3,3,99] x) => (float[3,3,99] y)
        <float[3] s = {0.05, 0.051, 0.052}, int8[3] z = {0,0,0}> { a = Neg(x)
        q = QuantizeLinear <axis = 0> (a, s, z)  y = DequantizeLinear <axis = 0> (q, s, z) }"""
    assert verify(text, ("axis = 0", "axis = 1")).status == "failed"


def test_dynamic_quantisation_is_replayed(verify):
    text = """(float[2000,32] x) => (float[2000,32] y) <float drift = {1.0}, float[32] w> {
        a = Mul(x, drift)  t = Add(a, w)  q, s, z = DynamicQuantizeLinear(t)
        y = DequantizeLinear(q, s, z) }"""
    result = verify(text, DRIFT)
    assert (result.status, result.method[:6]) == ("passed", "replay")
    assert verify(text, DRIFT, ("(q, s, z) }", "(q, s) }")).status == "failed"


@pytest.mark.parametrize(
    ("choice", "wrong"),
    [
        ("i = ArgMax <axis = 1> (a)", "i = ArgMin <axis = 1> (a)"),
        ("v, i = TopK(a, k)", "v, i = TopK <largest = 0> (a, k)"),
        (
            "g = Greater(a, limit)  i = Cast <to = 7> (g)",
            "g = Less(a, limit)  i = Cast <to = 7> (g)",
        ),
        ("f = Floor(a)  i = Cast <to = 7> (f)", "f = Ceil(a)  i = Cast <to = 7> (f)"),
    ],
)
def test_a_near_tie_is_no_alarm_but_a_wrong_choice_is(verify, choice, wrong):
    text = f"""(float[1,3] x) => (float[1,K] y)
        <float[3] drift = {{1, 1, 1}}, int64[1] k = {{1}}, float limit = {{1.999999}}> {{
        a = Mul(x, drift)  {choice}  c = Cast <to = 1> (i)  y = Sin(c) }}"""
    tipped = "{1, 1, 1}", "{1, 1.00001, 1}"
    given = {"x": np.array([[1.999999, 1.999998, 0.5]])}
    result = verify(text, tipped, data=given)
    assert (result.status, result.method[:6]) == ("passed", "replay")
    assert verify(text, tipped, (choice, wrong), data=given).status == "failed"


def test_near_ties_among_boxes(verify):
    text = """(float[1,2,4] boxes, float[1,1,2] x) => (int64[K,3] y)
        <float[2] drift = {1, 1}, int64[1] most = {2}, float[1] overlap = {0.5}> {
        scores = Mul(x, drift)  y = NonMaxSuppression(boxes, scores, most, overlap) }"""
    boxes = np.array([[[0, 0, 1, 1], [0, 0, 1, 1.1]]])
    given, tipped = {"boxes": boxes, "x": np.array([[[0.9, 0.899999]]])}, ("1, 1}", "1, 1.00001}")
    assert verify(text, tipped, data=given).status == "passed"
    assert verify(text, tipped, ("{0.5}", "{0.99}"), data=given).status == "failed"


def test_an_exact_tie_must_be_broken_as_the_source_breaks_it(verify):
    text = "(float[4] x) => (int64[1] y) { a = Abs(x)  y = ArgMax(a) }"
    last = "ArgMax", "ArgMax <select_last_index = 1>"
    assert verify(text, last, data={"x": np.array([1.0, -2, 2, 0])}).status == "failed"


def test_a_tiny_error_that_tips_many_values_is_no_near_tie(verify):
    text = """(float[200] x) => (bool[200] y) <float zero = {0}, float tiny = {1e-9}> {
        r = Relu(x)  a = Max(r, zero)  y = Greater(a, zero) }"""
    assert "near ties" in verify(text, ("Max(r, zero)", "Max(r, tiny)")).message


def test_all_around_a_random_operator_is_compared_strictly(verify):
    result = verify(NOISY, RESEEDED)
    assert result.status == "passed"
    assert "random" in result.method
    for fault in (("{2.0}", "{2.02}"), ("{3.0}", "{3.03}")):
        assert verify(NOISY, RESEEDED, fault).status == "failed"


@pytest.mark.parametrize("wrong", ["scale = 1.5", "mean = 0.5"])
def test_a_wrong_distribution_fails(verify, wrong):
    assert "'noise'" in verify(NOISY, RESEEDED, ("scale = 1.0", wrong)).message


def test_draws_that_cannot_be_read_are_inconclusive(verify):
    result = verify(NOISY, RESEEDED, damage=lambda _, emitted: emitted.tensors.pop("noise"))
    assert result.status == "inconclusive"


def test_noise_that_the_data_turns_off_needs_no_replay(verify):
    text = """(float[9] x, float level) => (float[9] y) {
        noise = RandomNormalLike <seed = 1.0> (x)  n = Mul(noise, level)  y = Add(x, n) }"""
    result = verify(text, RESEEDED, data={"x": np.arange(9.0), "level": np.array(0.0)})
    assert (result.status, result.method) == ("passed", "direct")


def test_noise_before_a_choice_is_inconclusive_and_a_fault_there_fails(verify):
    text = """(float[8,50] x) => (y) <float fast = {100000}, float zero = {0}, float gain = {1}> {
        a = Mul(x, fast)  s = Sin(a)  g = Mul(s, gain)  up = Greater(g, zero)
        y = Where(up, g, x) }"""
    result = verify(text, ("100000", "100000.01"))  # the next float
    assert result.status == "inconclusive"
    assert "last bit" in result.message
    assert verify(text.replace("100000", "3"), ("{1}", "{1.01}")).status == "failed"


def test_a_few_draws_are_compared_with_many_of_the_sources(verify):
    few = NOISY.replace("40,50", "4,5")
    assert verify(few, RESEEDED).status == "passed"
    assert verify(few, RESEEDED, ("scale = 1.0", "scale = 30.0")).status == "failed"
