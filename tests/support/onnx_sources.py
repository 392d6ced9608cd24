"""Small ONNX sources of any opset, built to the `onnx` target."""

import numpy as np
import onnx
from helpers import feed_for, parse, run

import irconv

CNN = """(float[N,3,8,8] x) => (float[N,5] y) <float[4,3,3,3] w, float[4,5] m> {
    c = Conv(x, w)  r = Relu(c)  p = GlobalAveragePool(r)  f = Flatten(p)  y = MatMul(f, m) }"""


def model_of(text, opset=17):
    return parse(text.replace("<>", ""), opset, positive=True)


def built_model(source, folder, **options):
    irconv.build(source, "onnx", folder / "built", verify=False, **options)
    return onnx.load(folder / "built/model.onnx")


def assert_same_numbers(source, built):
    feed = feed_for(source, {})
    for got, want in zip(run(built, feed), run(source, feed), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)
