"""Graphs that almost fit an idiom, and names that the generated source uses itself."""

import pytest
from helpers import check

WRAPPED = "(uint8[N,4] x) => (int32[N,4] y) <int32 k = {7}, int32 m = {100000007}> { %s }"
BYTES = {"x": [[200, 131, 255, 3]]}
CASES = {
    "a cast that wraps": (
        WRAPPED % "a = Cast <to = 3> (x)  b = Cast <to = 6> (a)  y = Div(b, k)",
        BYTES,
    ),
    "a product that wraps": (
        WRAPPED % "a = Cast <to = 6> (x)  b = Mul(a, m)  y = Div(b, k)",
        BYTES,
    ),
    "a clip without a top": (
        """(float[N,4] x) => (y) <float s = {0.1}, float z = {1}, float low = {0},
        float high = {3.4028235e38}> {
        a = Div(x, s)  r = Round(a)  b = Add(r, z)  y = Clip(b, low, high) }""",
        {},
    ),
    "negative zeros": (
        """(float[N,4] x) => (y, z) <float s = {10}, float low = {-5}, float high = {5},
        float zero = {-0.0}> { a = Div(x, s)  b = Round(a)  c = Clip(b, low, high)
        y = Reciprocal(c)  n = Shape(x)  e = Expand(zero, n)  z = Div(x, e) }""",
        {},
    ),
    "negative rows of a weight": (
        """(int64[4] i) => (y) <float[5,3] "table.weight", int64[1] last = {-1}> {
        u = Unsqueeze(i, last)  y = GatherND("table.weight", u) }""",
        {"i": [-1, 0, -5, 2]},
    ),
    "a crop that leaves nothing": (
        """(float[N,2,H,W] x) => (y) <float[2,2,1,1] w, int64[1] start = {8},
        int64[1] end = {9223372036854775807}, int64[1] axis = {2}> {
        a = Conv(x, w)  t = Slice(a, start, end, axis)  y = Concat <axis = 2> (a, t) }""",
        {},
    ),
}


@pytest.mark.parametrize("target", ["torch", "keras"])
@pytest.mark.parametrize("name", CASES)
def test_a_near_miss_keeps_its_result(name, target, tmp_path):
    text, given = CASES[name]
    check(text, target, tmp_path, feeds=[given])


@pytest.mark.parametrize("target", ["torch", "keras"])
@pytest.mark.parametrize(
    "names", [("mask_2d", "bias_2d", "i"), ("first_pass", "second_pass", "layer")]
)
def test_inputs_around_a_loop_of_blocks_may_have_any_name(names, target, tmp_path):
    def block(n):
        steps = [
            ("fc1/MatMul", f"a{n} = MatMul(h{n}, w{n})"),
            ("Tanh", f"b{n} = Tanh(a{n})"),
            ("Mul", f"c{n} = Mul(b{n}, {names[n % 2]})"),
            ("fc2/MatMul", f"d{n} = MatMul(c{n}, u{n})"),
            ("Sin", f"e{n} = Sin(d{n})"),
            ("Add", f"h{n + 1} = Add(e{n}, h{n})"),
        ]
        return " ".join(f'["/layers.{n}/{node}"] {step}' for node, step in steps)

    inputs = ", ".join(f"float[N,8] {name}" for name in ("h0", *names))
    weights = ", ".join(f"float[8,8] w{n}, float[8,8] u{n}" for n in range(4))
    body = " ".join(map(block, range(4)))
    text = f"({inputs}) => (y) <{weights}> {{ {body} y = Mul(h4, {names[2]}) }}"
    assert " for " in check(text, target, tmp_path).source
