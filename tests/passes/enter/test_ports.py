"""--input, --output-tensor, --fix and --rename, and what the report says of the ports."""

import numpy as np
import pytest
from helpers import run
from onnx_sources import CNN, assert_same_numbers, built_model, model_of

import irconv

TWO = """(float[N,3] "a:0", float[N,3] b, float keep) => (float[N,3] y) {
    d = Sub("a:0", b)  e = Relu(d)  y = Mul(e, keep) }"""


def ports(text, folder, **options):
    report = irconv.build(model_of(text), "onnx", folder / "built", **options)
    assert report.verification.status == "passed"
    return [[(port.name, port.shape) for port in side] for side in (report.inputs, report.outputs)]


def test_inputs_take_the_given_order_and_shapes(tmp_path):
    inputs, outputs = ports(TWO, tmp_path, inputs=["b:Bx3", "a:0:B,3:float32"], fix={"keep": "0.5"})
    assert inputs == [("b", ("B", 3)), ("a:0", ("B", 3))]
    assert outputs == [("y", ("B", 3))]
    a, b = np.float32([[3, 1, 5]]), np.float32([[1, 2, 1]])
    (y,) = run(built_model(tmp_path / "built/model.onnx", tmp_path / "again"), {"a:0": a, "b": b})
    np.testing.assert_array_equal(y, [[1, 0, 2]])


def test_fixed_sizes_can_be_freed(tmp_path):
    inputs, _ = ports(CNN, tmp_path, inputs=["x:1x3xHx?"])
    assert inputs == [("x", (1, 3, "H", "d3"))]


def test_cutting_at_both_ends(tmp_path):
    built = built_model(model_of(CNN), tmp_path, inputs=["c"], output_tensors=["f", "r"])
    middle = (
        "(float[N,4,6,6] c) => (f, r) { r = Relu(c)  p = GlobalAveragePool(r)  f = Flatten(p) }"
    )
    assert_same_numbers(model_of(middle), built)


def test_cutting_drops_what_is_not_needed(tmp_path):
    text = "(float[2] x, float[2] label) => (loss) { y = Neg(x)  loss = own.Loss(y, label) }"
    assert ports(text, tmp_path, output_tensors=["y"]) == [[("x", (2,))], [("y", (2,))]]


def test_cutting_after_an_unknown_operator(tmp_path):
    text = "(float[2] x) => (y) { t = own.Decode(x)  y = Neg(t) }"
    with pytest.raises(irconv.UsageError, match="dtype of the input 't'"):
        ports(text, tmp_path, inputs=["t"])
    assert ports(text, tmp_path, inputs=["t:5:float32"]) == [[("t", (5,))], [("y", (5,))]]


def test_cutting_at_one_output_of_a_node(tmp_path):
    text = "(float[4] x) => (y) { a, b = Split(x)  y = Sub(a, b) }"
    built = built_model(model_of(text), tmp_path, inputs=["x", "a"])
    (y,) = run(built, {"x": np.float32([1, 2, 3, 4]), "a": np.float32([10, 20])})
    np.testing.assert_array_equal(y, [7, 16])


def test_an_input_of_unknown_rank_needs_a_shape(tmp_path):
    text = "(float[] x) => (y) { y = Neg(x) }"
    with pytest.raises(irconv.UsageError, match="--input x:"):
        ports(text, tmp_path)
    assert ports(text, tmp_path, inputs=["x:scalar"]) == [[("x", ())], [("y", ())]]


def test_an_output_listed_twice(tmp_path):
    _, outputs = ports("(float[2] x) => (y, y) { y = Neg(x) }", tmp_path)
    assert [shape for _, shape in outputs] == [(2,), (2,)]


def test_renaming_may_swap_names_and_take_an_inner_one(tmp_path):
    renamed = {"a:0": "b", "b": "a", "y": "d"}
    built = built_model(model_of(TWO), tmp_path, rename=renamed, fix={"keep": 1})
    (d,) = run(built, {"b": np.float32([[3, 1, 5]]), "a": np.float32([[1, 2, 1]])})
    np.testing.assert_array_equal(d, [[2, 0, 4]])
    assert built.graph.output[0].name == "d"


def test_a_declared_size_names_what_inference_cannot(tmp_path):
    text = "(float[N,3] x) => (int64[2,found] y) { r = Relu(x)  y = NonZero(r) }"
    assert ports(text, tmp_path)[1] == [("y", (2, "found"))]


def test_a_declared_rank_serves_where_inference_has_none(tmp_path):
    text = """(float[3,2] x, int64[K] s) => (float[rows,columns] y) { y = Reshape(x, s) }"""
    report = irconv.build(model_of(text), "onnx", tmp_path / "built", verify=False)
    assert report.outputs[0].shape == ("rows", "columns")


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (TWO, {"inputs": ["kep"]}, "no tensor 'kep'. Nearest: 'keep'"),
        (TWO, {"output_tensors": ["ghost"]}, "no tensor 'ghost'"),
        (TWO, {"inputs": ["b"]}, "also depend on 'a:0', 'keep'"),
        (TWO, {"inputs": ["b", "b"]}, "more than once"),
        (TWO, {"inputs": ["b:2x3x4"]}, "got 3 axes, expected 2"),
        (TWO, {"inputs": ["b:2x3.5"]}, "neither a number nor a word"),
        (TWO, {"inputs": ["b:2x3:real"]}, "not a dtype"),
        (TWO, {"inputs": ["b:2x3:int64"]}, "got int64, expected float32"),
        (TWO, {"fix": {"keep": "much"}}, "not a number"),
        (TWO, {"fix": {"b": [1, 2]}}, "does not fit"),
        ("(int64 n) => (y) { y = Neg(n) }", {"fix": {"n": 1.5}}, "int64"),
        (TWO, {"rename": {"y": "b"}}, "2 ports the name 'b'"),
        (TWO, {"rename": {"e": "f"}}, "no input or output 'e'"),
        (CNN, {"inputs": ["x:1x5x8x8"]}, "does not take this --input.*Conv"),
    ],
)
def test_options_that_do_not_fit(text, options, words, tmp_path):
    with pytest.raises(irconv.UsageError, match=words):
        built_model(model_of(text), tmp_path, **options)
