"""What a mismatch says, in words and in fields."""

import numpy as np
import onnx
import pytest
from helpers import parse

import irconv
from irconv.verification.metrics import difference

SINE = "(float[2,3] x) => (y) { y = Sin(x) }"


def test_wrong_values_are_given_with_their_place():
    want = np.array([[1, -8.55814, 11.4]], np.float32)
    got = np.array([[1, -13.5667, 11.4]], np.float32)
    problem = "relative error 0.44 (tolerance 0.001); at [0, 1] got -13.57, expected -8.558"
    assert difference(got, want, 1e-3)[1] == problem


def test_close_values_get_enough_digits_to_differ():
    problem = difference(np.array([1.00002]), np.array([1.00001]), 1e-6)[1]
    assert problem.endswith("got 1.00002, expected 1.00001")


@pytest.mark.parametrize(
    ("operator", "differs_in", "words"),
    [
        ("Cos(x)", "values", "relative error"),
        ("Transpose(x)", "shape", "got shape (3, 2), expected (2, 3)"),
        ("Cast<to=11>(x)", "dtype", "got dtype float64, expected float32"),
    ],
)
def test_a_comparison_records_what_differs(verify, operator, differs_in, words):
    (item,) = verify(SINE, ("Sin(x)", operator)).tensors
    assert item.differs_in == differs_in and words in item.problem


def test_only_a_build_mentions_no_verify(tmp_path):
    model = parse("(float[3] x) => (y) { z = Sub(x, x)  y = Div(z, z) }")
    onnx.save(model, path := tmp_path / "nan.onnx")
    with pytest.raises(irconv.VerificationError, match=r"(?s)only NaN.*--no-verify"):
        irconv.build(path, "onnx", tmp_path / "built")
    with pytest.raises(irconv.VerificationError, match="only NaN") as caught:
        irconv.verify(path, path)
    assert "--no-verify" not in str(caught.value)
