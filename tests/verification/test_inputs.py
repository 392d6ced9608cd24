"""Inputs that the source accepts and that leave a fault nowhere to hide."""

import numpy as np
import pytest

from irconv.core.constraints import Constraints
from irconv.core.errors import UsageError
from irconv.core.ports import Labels
from irconv.verification.inputs import data, roles

IMAGE = """(float[N,2,H,W] x) => (float[N,2,H,W] y) <float[2,2,1,1] w> {
    c = Conv(x, w)  y = Neg(c) }"""
TEXT = """(int64[N,T] ids, int64[N,T] mask, int64[N,T] types) => (float[N,T] y)
    <float[11] words, float[2] kinds, float one = {1}, float large = {-10000}> {
    a = Gather(words, ids)  b = Gather(kinds, types)  e = Add(a, b)
    m = Cast <to = 1> (mask)  off = Sub(one, m)  bias = Mul(off, large)  s = Add(e, bias)
    p = Softmax(s)  y = Mul(p, e) }"""
RESHAPE = """(float[2,6] x, int64[2] size) => (float[A,B] y) {
    r = Reshape(x, size)  y = Neg(r) }"""


def shapes(result, name="x"):
    """Of the ordinary runs."""
    runs = zip(result.input_shapes, result.aims, strict=True)
    return [
        run[name] for run, purpose in runs if purpose in ("ordinary values", "the values of --data")
    ]


def test_free_sizes_run_twice_and_unequal(verify):
    first, second = shapes(verify(IMAGE))
    assert all(first[axis] != second[axis] for axis in (0, 2, 3))
    assert all(h != w for _, _, h, w in (first, second))
    assert verify(IMAGE, ("Neg(c)", "Transpose <perm = [0,1,3,2]> (c)")).status == "failed"
    assert verify(IMAGE, ("[N,2,H,W] x", "[2,2,H,W] x")).status == "failed"


def test_sizes_that_a_stride_must_divide_are_found(verify):
    text = """(float[N,1,H,W] x) => (float[N,1,H,W] y) <float[4] up = {1,1,32,32}> {
        p = MaxPool <kernel_shape = [32,32], strides = [32,32]> (x)
        u = Resize(p, "", up)  y = Add(x, u) }"""
    result = verify(text)
    assert (result.status, result.notes, len(shapes(result))) == ("passed", [], 2)
    assert all(h != w for _, _, h, w in shapes(result))


def test_a_size_that_is_free_only_in_name_is_found_and_noted(verify):
    text = """(float[N,1,H,W] x) => (float[N,3] y) <float[784,3] m> {
        f = Flatten(x)  y = MatMul(f, m) }"""
    result = verify(text)
    assert (result.status, shapes(result)) == ("passed", [[2, 1, 28, 28], [3, 1, 28, 28]])
    assert "H=28, W=28" in result.notes[0]


def test_a_sequence_stays_within_the_table_of_positions(verify):
    text = """(float[N,T] x) => (float[N,T] y) <float[16] table, int64[1] zero = {0}> {
        length = Shape <start = 1> (x)  p = Slice(table, zero, length)  y = Add(x, p) }"""
    result = verify(text)
    assert result.status == "passed"
    assert len({length for _, length in shapes(result)}) == 2


def test_sizes_of_different_names_may_have_to_be_equal(verify):
    result = verify("(float[A,B] x, float[C,D] z) => (float[A,B] y) { y = Add(x, z) }")
    assert (result.status, result.notes) == ("passed", [])


def test_tokens_masks_and_types(verify):
    assert verify(TEXT).status == "passed"
    assert verify(TEXT, ("Add(e, bias)", "Identity(e)")).status == "failed"
    assert verify(TEXT, ("Add(a, b)", "Identity(a)")).status == "failed"
    clipped = "a = Gather(words, ids)", "i = Min(ids, nine)  a = Gather(words, i)"
    assert verify(TEXT, clipped, ("<float[11]", "<int64 nine = {9}, float[11]")).status == "failed"


def test_lengths_are_guessed(verify):
    text = """(float[5,3,2] x, int32[3] lens) => (float[5,1,3,4] y) <float[1,4,2] w, float[1,4,4] r>
        { y = RNN <hidden_size = 4> (x, w, r, "", lens) }"""
    assert verify(text).status == "passed"
    assert verify(text, (', "", lens', "")).status == "failed"


@pytest.mark.parametrize("operator", ["Sin", "Cos"])
def test_a_flag_is_tried_both_ways(verify, operator):
    text = """(float[4] x, bool flag) => (float[4] y) { y = If(flag) <
        then_branch = a () => (float[4] s) { s = Sin(x) },
        else_branch = b () => (float[4] c) { c = Cos(x) } > }"""
    assert verify(text).status == "passed"
    assert verify(text, (operator, "Neg")).status == "failed"


def test_a_shape_is_asked_for(verify):
    result = verify(RESHAPE)
    assert result.status == "inconclusive"
    assert "'size'" in result.message and "--data" in result.message
    given = {"x": np.arange(12.0).reshape(2, 6), "size": np.array([3, 4])}
    assert verify(RESHAPE, data=given).status == "passed"
    assert verify(RESHAPE, ("Neg", "Abs"), data=given).status == "failed"
    assert verify(RESHAPE, data=given | {"size": np.array([5, 5])}).status == "inconclusive"


def test_an_integer_that_picks_a_branch_is_asked_for(verify):
    text = """(float[4] x, int64 rate) => (float[4] y) <int64 wide = {16000}> {
        is_wide = Equal(rate, wide)  y = If(is_wide) <
        then_branch = a () => (float[4] s) { s = Sin(x) },
        else_branch = b () => (float[4] c) { c = Cos(x) } > }"""
    assert "'rate'" in verify(text).message


@pytest.mark.parametrize("operator", ["Log", "Sqrt", "Acos", "Acosh"])
def test_inputs_stay_within_a_domain(verify, operator):
    text = f"(float[50] x) => (float[1] y) {{ a = {operator}(x)  y = ReduceSum(a) }}"
    assert verify(text).status == "passed"
    assert verify(text, ("ReduceSum", "ReduceMean")).status == "failed"


def test_nothing_but_nan_is_inconclusive(verify):
    result = verify("(float[5000] x) => (y) { a = Exp(x)  b = Neg(a)  y = Sqrt(b) }")
    assert result.status == "inconclusive"
    assert "NaN" in result.message


def test_a_constant_output_is_woken_or_inconclusive(verify):
    text = """(float[50] x) => (float[50] y) <float k = {100}> {
        d = Sub(x, k)  r = Relu(d)  y = Sqrt(r) }"""
    assert verify(text).status == "passed"
    assert verify(text, ("Sqrt", "Neg")).status == "failed"
    assert verify(text.replace("100", "1e6")).status == "inconclusive"
    assert verify("(float[2,3] x) => (int64[2] y) { y = Shape(x) }").status == "passed"


def test_data_is_used_and_then_stretched_to_a_second_size(verify):
    given = {"x": np.random.default_rng(0).normal(size=(1, 2, 4, 6))}
    result = verify(IMAGE, data=given)
    assert (result.status, result.data, shapes(result)[0]) == ("passed", "given", [1, 2, 4, 6])
    assert verify(IMAGE, ("[N,2,H,W] x", "[N,2,4,W] x"), data=given).status == "failed"


X, SIZE = np.zeros((2, 6), np.float32), np.array([3, 4])


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": X}, "lacks 'size'"),
        ({"x": X, "size": SIZE, "extra": X}, "holds 'extra'"),
        ({"x": X.T, "size": SIZE}, r"shape \(6, 2\)"),
        ({"x": X, "size": SIZE / 2}, "dtype float64"),
        ({"x": X + np.float64(1e300), "size": SIZE}, "do not fit"),
        ({"x": np.array([{}]), "size": SIZE}, "pickled"),
    ],
)
def test_data_that_does_not_fit(verify, arrays, words):
    with pytest.raises(UsageError, match=words):
        verify(RESHAPE, data=arrays)


def test_data_that_is_no_npz(verify, tmp_path):
    np.save(tmp_path / "x.npy", X)
    with pytest.raises(UsageError, match=r"not an \.npz"):
        verify(RESHAPE, data=tmp_path / "x.npy")
    with pytest.raises(UsageError, match="cannot be read"):
        verify(RESHAPE, data=tmp_path / "absent.npz")


@pytest.mark.parametrize("name", ["x", "pixels"])
def test_data_goes_by_either_name_of_a_renamed_input(tidied, tmp_path, name):
    Labels.of(model := tidied(RESHAPE)).inputs[0].name = "pixels"
    np.savez(tmp_path / "data.npz", size=SIZE, **{name: X})
    feed, _ = data.read(tmp_path / "data.npz", roles.describe(model), Constraints())
    assert [array.shape for array in feed] == [(2, 6), (2,)]
