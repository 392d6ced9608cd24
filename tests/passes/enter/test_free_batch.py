"""A graph that was exported for one batch size takes any other, or the build is refused."""

import numpy as np
import pytest
from helpers import assert_close, build, parse, run

import irconv

# Each output comes from another way in which exporters bake the batch in.
BAKED = """(float[1,3,4,4] x) => (float[1,5] flat, float[1,3,8,8] large, float[1,4,16] tokens,
                                float[3,1,16] heads, float[1,1,2] state, float[2] fixed)
    <float[48,5] w, float[1,1,16] token, float[1,8,16] wi, float[1,8,2] wh, float[1,1,2] h,
     float[2] anchors, int64[2] row = {1, -1}, int64[4] sizes = {1, 3, 8, 8},
     int64[3] rows = {1, 3, 16}, int64[3] split = {3, 2, 8}, int64[2] merged = {3, 16},
     int64[3] back = {3, 1, 16}> {
    r = Reshape(x, row)  flat = MatMul(r, w)
    large = Resize(x, , , sizes)
    t = Reshape(x, rows)  tokens = Concat <axis = 1> (token, t)
    steps = Transpose <perm = [1, 0, 2]> (t)  s = Reshape(steps, split)  p = Softmax(s)
    m = Reshape(p, merged)  n = Tanh(m)  heads = Reshape(n, back)
    all, state = LSTM <hidden_size = 2> (steps, wi, wh, , , h, h)
    fixed = Neg(anchors) }"""


def test_each_sample_gets_its_own_result(tmp_path):
    model, x = parse(BAKED), np.random.default_rng(0).normal(size=(5, 3, 4, 4)).astype("f")
    built = build(model, "torch", tmp_path, inputs=["x:Nx3x4x4"])
    singles = [run(model, {"x": image[None]}) for image in x]
    *got, fixed = built.runner()({"x": x})[0]
    for index, axis in enumerate((0, 0, 0, 1, 1)):
        assert_close(got[index], np.concatenate([ys[index] for ys in singles], axis))
    assert_close(fixed, singles[0][-1])
    assert built.report.outputs[0].shape == ("N", 5)


def test_a_batch_of_two_becomes_another_number(tmp_path):
    text = """(float[2,3,4] x) => (float[2,12] y) <int64[2] rows = {2, -1}> {
        r = Reshape(x, rows)  y = Softmax <axis = 1> (r) }"""
    model, x = parse(text, opset=11), np.random.default_rng(0).normal(size=(6, 3, 4)).astype("f")
    (got,), _ = build(model, "onnx", tmp_path, inputs=["x:6x3x4"]).runner()({"x": x})
    assert_close(got, np.concatenate([run(model, {"x": pair})[0] for pair in np.split(x, 3)]))


def test_a_graph_that_would_mix_the_samples_is_refused(tmp_path):
    text = "(float[1,4] x) => (float[1,4] y) { top = ReduceMax(x)  y = Div(x, top) }"
    with pytest.raises(irconv.UsageError, match="'y' is not each sample's own result"):
        build(parse(text), "onnx", tmp_path, inputs=["x:Nx4"])


def test_samples_that_mix_only_beside_a_loud_one_are_refused(tmp_path):
    text = """(float[1,9] x) => (float[1,9] y) <float span = {80}> {
        top = ReduceMax(x)  floor = Sub(top, span)  y = Max(x, floor) }"""
    with pytest.raises(irconv.UsageError, match="'y' depends on the other samples"):
        build(parse(text), "onnx", tmp_path, inputs=["x:Nx9"])


def test_a_long_first_axis_need_not_be_a_batch(tmp_path):
    text = "(float[{0},4] x) => (float[{0},4] y) {{ y = Softmax <axis = 0> (x) }}"
    built = build(parse(text.format(9)), "onnx", tmp_path, inputs=["x:Tx4"])
    feed = {"x": np.random.default_rng(0).normal(size=(5, 4)).astype("f")}
    assert_close(built.runner()(feed)[0][0], run(parse(text.format("T")), feed)[0])


def test_a_keras_model_for_one_image_takes_a_batch(tmp_path):
    import keras

    image = keras.Input((2, 3), batch_size=1, name="x")
    model = keras.Model(image, keras.layers.Dense(2)(keras.ops.reshape(image, (1, -1))))
    x = np.random.default_rng(0).normal(size=(4, 2, 3)).astype("f")
    (got,), _ = build(model, "onnx", tmp_path, inputs=["x:Nx2x3"]).runner()({"x": x})
    assert_close(got, np.concatenate([model(sample[None]) for sample in x]))
