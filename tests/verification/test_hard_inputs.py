"""Each fault here leaves small normal inputs at two small sizes alone."""

import numpy as np
import pytest

from irconv import backends
from irconv.core.constraints import Condition, Constraints
from irconv.passes.enter.lift import lift
from irconv.verification import Settings, Verifier

ATTENTION = """(int64[N,T] ids, int64[N,T] mask) => (y)
    <float[3000,4] table, int64 pad = {77}, float low = {-1e9}, int64[1] one = {1}> {
    x = Gather(table, ids)  t = Transpose <perm = [0,2,1]> (x)  s = MatMul(x, t)
    is_pad = Equal(ids, pad)  given = Cast <to = 9> (mask)  off = Not(given)
    hidden = Or(is_pad, off)  row = Unsqueeze(hidden, one)  m = Where(row, low, s)
    p = Softmax(m)  y = MatMul(p, x) }"""
POSITIONS = """(float[N,T] x) => (y) <int64 zero = {0}, int64 one = {1}, int64 window = {700}> {
    s = Shape(x)  t = Gather(s, one)  r = Range(zero, t, one)  near = Min(r, window)
    f = Cast <to = 1> (near)  w = Sin(f)  y = Mul(x, w) }"""


def fails_for(purpose, result):
    return result.status == "failed" and purpose in result.message


def test_the_scale_grows_until_a_clip_is_reached(verify):
    text = """(float[N,50] x) => (y) <float k = {0.0005}, float low = {0}, float high = {6}> {
        a = Mul(x, k)  c = Clip(a, low, high)  y = Neg(c) }"""
    assert verify(text).status == "passed"
    assert fails_for("about 30,000", verify(text, ("Clip(a, low, high)", "Relu(a)")))
    assert "values of about 1,000" not in verify(text.replace("0.0005", "1")).aims


def test_the_scale_grows_until_the_input_shows_beside_the_biases(verify):
    text = (
        "(float[N,50] x) => (y) <float k = {1e-6}, float b = {1}> { a = Mul(x, k)  y = Add(a, b) }"
    )
    assert verify(text).status == "passed"
    assert fails_for("about 1,000", verify(text, ("1e-6", "-1e-6")))


def test_small_values_show_an_epsilon(verify):
    text = """(float[N,50] x) => (y) <float[50] g> {
        y = LayerNormalization <epsilon = 1e-5> (x, g) }"""
    assert fails_for("about 0.001", verify(text, ("1e-5", "1e-6")))


def test_an_input_meets_the_number_that_it_is_compared_with(verify):
    text = """(float[N,50] x) => (y) <float k = {0.3}> {
        g = Greater(x, k)  n = Neg(x)  y = Where(g, x, n) }"""
    assert verify(text).status == "passed"
    assert fails_for("0.3 among", verify(text, ("Greater", "GreaterOrEqual")))


def test_ids_meet_the_id_that_they_are_compared_with(verify):
    assert verify(ATTENTION).status == "passed"
    assert fails_for("77", verify(ATTENTION, ("Or(is_pad, off)", "Identity(off)")))


def test_padding_is_on_both_ends(verify):
    """A model that counts the mask takes padding to be on the right."""
    text = """(float[N,T] x, int64[N,T] mask) => (y) <int64 axis = {1}, int64[1] last = {1}> {
        kept = Cast <to = 9> (mask)  m = Cast <to = 1> (kept)  y = Mul(x, m) }"""
    counted = (
        "m = Cast <to = 1> (kept)",
        "r = CumSum <reverse = 1> (mask, axis)  b = Cast <to = 9> (r)  m = Cast <to = 1> (b)",
    )
    assert fails_for("padding on the left", verify(text, counted))


def test_a_row_is_masked_whole(verify):
    assert verify(ATTENTION, ("-1e9", "-1e30")).status == "passed"
    unmasked = "m = Where(row, low, s)", "d = Sub(s, far)  m = Where(row, d, s)"
    text = ATTENTION.replace("float low", "float far = {1000}, float low")
    assert fails_for("one row of a mask all false", verify(text, unmasked))


def test_integers_pass_what_a_float_holds(verify):
    text = "(int64[N,9] x) => (y) { y = Abs(x) }"
    through_float = "y = Abs(x)", "f = Cast <to = 1> (x)  a = Abs(f)  y = Cast <to = 7> (a)"
    assert fails_for("past 2**24", verify(text, through_float))


def test_an_integer_divisor_is_never_zero(verify):
    result = verify("(int32[N,9] x, int32[N,9] z) => (y) { y = Div(x, z) }")
    assert (result.status, result.notes) == ("passed", [])


def test_values_that_set_a_size_stay_small(verify):
    text = """(float[N,4] x) => (y) <float zero = {0}, float one = {1}> {
        a = Abs(x)  m = ReduceMax <keepdims = 0> (a)  n = Exp(m)  y = Range(zero, n, one) }"""
    result = verify(text)
    assert result.status == "passed"
    assert not any("about" in purpose for purpose in result.aims)


def test_a_length_passes_each_window(verify):
    result = verify(POSITIONS)
    assert result.status == "passed"
    assert {1, 702, 1056} <= {run["x"][1] for run in result.input_shapes}
    assert verify(POSITIONS, ("Min(r, window)", "Identity(r)")).status == "failed"


@pytest.mark.parametrize(
    "weights",
    [
        "d = Sub(r, window)  far = GreaterOrEqual(d, zero)  near = Not(far)",
        "d = Div(r, window)  near = Equal(d, zero)",
        "near = Less(r, window)",
    ],
)
def test_a_length_goes_well_past_a_long_window(verify, weights):
    text = f"""(float[N,T] x) => (y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64 window = {{4096}}, int64[1] last = {{1}}> {{
        s = Shape(x)  t = Gather(s, one)  r = Range(zero, t, one)  {weights}
        w = Cast <to = 1> (near)  a = Abs(x)  m = Mul(a, w)  y = ReduceSum(m, last) }}"""
    assert verify(text).status == "passed"
    assert verify(text, ("4096", "99999")).status == "failed"


@pytest.mark.parametrize("bounds", ["zero, end", "start, endless"])
def test_a_length_passes_a_cut(verify, bounds):
    text = f"""(float[N,T] x) => (y) <int64[1] zero = {{0}}, int64[1] one = {{1}},
        int64[1] start = {{-2048}}, int64[1] end = {{2048}}, int64[1] endless = {{99999}}> {{
        rows = Slice(x, zero, endless)  s = Slice(rows, {bounds}, one)  y = Neg(s) }}"""
    assert verify(text).status == "passed"
    assert verify(text, ("2048", "9999")).status == "failed"


def test_a_length_reaches_the_end_of_a_table(verify):
    text = """(float[N,T] x) => (y) <float[200] table, int64[1] zero = {0}> {
        length = Shape <start = 1> (x)  p = Slice(table, zero, length)  y = Add(x, p) }"""
    assert max(run["x"][1] for run in verify(text).input_shapes) == 200


def test_a_batch_of_one_is_run(verify):
    text = """(float[N,1,5] x) => (y) <int64[1] one = {1}> { s = Squeeze(x, one)  y = Neg(s) }"""
    assert fails_for("a batch of 1", verify(text, ("Squeeze(x, one)", "Squeeze(x)")))


def test_large_sizes_are_kept_to_what_attention_can_bear(verify):
    text = """(float[N,4,H,W] x) => (y) <int64[3] flat = {0, 0, -1}> {
        f = Reshape(x, flat)  t = Transpose <perm = [0,2,1]> (f)  s = MatMul(t, f)
        y = ReduceMean(s) }"""
    assert max(h * w for _, _, h, w in (run["x"] for run in verify(text).input_shapes)) < 10000
    assert [1, 4, 480, 640] in (
        run["x"] for run in verify(text.replace("MatMul(t, f)", "Neg(t)")).input_shapes
    )


def test_sizes_that_add_up_are_found(verify):
    text = """(float[N,L] new, float[N,P] past, float[N,T] mask) => (y) {
        all = Concat <axis = 1> (past, new)  y = Mul(all, mask) }"""
    result = verify(text)
    first = {name: shape[1] for name, shape in result.input_shapes[0].items()}
    assert first["new"] != first["past"] and first["new"] + first["past"] == first["mask"]
    assert verify(text, ("(past, new)", "(new, past)")).status == "failed"


def test_sizes_stay_inside_conditions_and_on_both_sides_of_branches(tidied, tmp_path):
    model = tidied("(float[N,L] x) => (y) { y = Neg(x) }")
    Constraints([Condition.parse("L % 10 == 0")], [Condition.parse("L > 3000")]).attach(model)
    with Verifier(target := backends.target("onnx"), Settings()) as verifier:
        verifier.set_reference(model)
        result = verifier.check_files(tmp_path, target.emit(lift(model), tmp_path, "test"))
    lengths = {run["x"][1] for run in result.input_shapes}
    assert result.status == "passed"
    assert {10, 3010} <= lengths and not any(length % 10 for length in lengths)


@pytest.mark.parametrize(
    "body",
    [
        "r = Relu(x)  y = Mul(r, zero)",
        "s = Sin(x)  y = Slice(s, none, none, last)",
        "r = Relu(x)  n = IsNaN(r)  y = Not(n)",
        "s = Sin(x)  u = Unsqueeze(s, last)  i = ArgMax <axis = 1> (u)  y = Abs(i)",
        "m = Mul(x, zero)  g = Greater(m, zero)  c = Cast <to = 7> (g)  y = Abs(c)",
        "a = Abs(x)  f = Less(a, endless)  g = And(f, f)  y = Or(g, f)",
    ],
)
def test_an_output_that_is_rightly_constant_or_empty_passes(verify, body):
    text = f"""(float[N,9] x) => (y) <float zero = {{0}}, int64[1] none = {{0}},
        float endless = {{inf}}, int64[1] last = {{1}}> {{ {body} }}"""
    result = verify(text)
    assert (result.status, result.notes) == ("passed", [])


def test_a_comparison_of_no_numbers_does_not_pass(verify):
    text = "(float[N,4] x) => (y) { y = Relu(x) }"
    assert verify(text, ("Relu", "Tanh"), data={"x": np.zeros((0, 4))}).status == "inconclusive"
    chosen = """(float[N,4] x) => (y) <float two = {2}> {
        s = Sin(x)  g = Greater(s, two)  i = NonZero(g)  y = Neg(i) }"""
    assert verify(chosen).status == "inconclusive"


def test_hard_inputs_at_which_onnx_defines_nothing_raise_no_alarm(verify):
    text = """(float[N,50] x) => (y) { e = Exp(x)  y = Cast <to = 6> (e) }"""
    assert verify(text, target="torch").status == "passed"


def test_integers_are_not_made_to_overflow(verify):
    text = "(int64[N,9] x) => (y) <int64[1] last = {1}> { y = ReduceProd(x, last) }"
    assert verify(text, target="torch").status == "passed"


SIX = "float low = {0}, float high = {6}"
HIDING = {
    "a cast that overflows": "m = Mul(x, high)  k = Mul(m, high)  z = Cast <to = 2> (k)",
    "NaN before a Relu": "l = Log(x)  r = Relu(l)  g = Greater(x, low)  z = Where(g, r, low)",
    "an output that overflows": "m = Mul(x, high)  z = Exp(m)",
    "16-bit floats": "z = Cast <to = 10> (x)",
}


@pytest.mark.parametrize("beside", HIDING)
def test_trouble_in_one_output_does_not_excuse_another(verify, beside):
    text = f"""(float[N,9] x) => (y, z) <{SIX}, float less = {{0.6}}> {{
        a = Mul(x, less)  c = Clip(a, low, high)  y = Neg(c)  {HIDING[beside]} }}"""
    assert verify(text, target="torch").status == "passed"
    assert verify(text, ("Clip(a, low, high)", "Relu(a)")).status == "failed"


def test_the_first_axis_may_be_time(verify):
    text = """(float[L,1,8] x) => (y) <int64[1] zero = {0}, int64[1] end = {9999}> {
        y = Slice(x, zero, end) }"""
    assert verify(text, ("9999", "100")).status == "failed"
    assert verify(text.replace("L,1,8", "L,N,8"), ("9999", "50")).status == "failed"


@pytest.mark.parametrize("condition", ["Greater(t, five)", "Greater(least, zero)"])
def test_both_branches_of_an_if_are_run(verify, condition):
    text = f"""(float[2,8] x, float t) => (y) <float five = {{5}}, float zero = {{0}}> {{
        least = ReduceMin <keepdims = 0> (x)  go = {condition}  y = If(go) <
        then_branch = a () => (s) {{ s = Sin(x) }},
        else_branch = b () => (c) {{ c = Cos(x) }} > }}"""
    assert verify(text).notes == []
    assert verify(text, ("Sin", "Neg")).status == "failed"


def test_the_state_of_a_counted_loop_is_scaled(verify):
    text = f"""(float[2,8] x) => (y) <{SIX}, int64 trips = {{2}}> {{ y = Loop(trips, "", x) <
        body = g (int64 i, bool c, float[2,8] h) => (bool d, float[2,8] n) {{
        d = Identity(c)  n = Clip(h, low, high) }} > }}"""
    assert verify(text, ("Clip(h, low, high)", "Relu(h)")).status == "failed"


@pytest.mark.parametrize(
    ("dtype", "right", "wrong"),
    [
        ("int64", "y = OneHot(x, five, pair)", "a = Abs(x)  y = OneHot(a, five, pair)"),
        ("int64", "y = Neg(x)", "d = Cast <to = 11> (x)  n = Neg(d)  y = Cast <to = 7> (n)"),
        ("float", "y = Round(x)", "a = Add(x, half)  y = Floor(a)"),
    ],
)
def test_an_operator_meets_its_own_corners(verify, dtype, right, wrong):
    text = f"""({dtype}[N,9] x) => (y)
        <int64 five = {{5}}, float[2] pair = {{0, 1}}, float half = {{0.5}}> {{ {right} }}"""
    assert verify(text).status == "passed"
    assert verify(text, (right, wrong)).status == "failed"


def test_files_that_raise_on_hard_values_fail(verify):
    text = """(float[N,9] x) => (y) <float[8] ones = {1,1,1,1,1,1,1,1}> { y = Neg(x) }"""
    lookup = "i = Cast <to = 7> (x)  k = Gather(ones, i)  n = Neg(x)  y = Mul(n, k)"
    assert "fails where the source runs" in verify(text, ("y = Neg(x)", lookup)).message
