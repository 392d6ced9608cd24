"""Sums of millions of terms hold the tolerance, against numpy in float64."""

import os

import numpy as np
import pytest
from helpers import build, parse

TARGETS = ["torch", "keras", "tf", "tflite", "gluon"]
VOLUME, AXES = (1, 2, 160, 160, 160), (2, 3, 4)
CONSTANTS = """int64[3] axes = {2,3,4}, float[2] one = {1,1}, float[2] zero = {0,0},
    float tiny = {1e-5}, int64[2] rows = {-1,2}, int64[1] first = {0},
    float[2,1,1,1,1] w = {1,1}"""


def standardised(x, axes=AXES):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


CASES = {
    "instance_norm": ("y = InstanceNormalization(c, one, zero)", standardised),
    "group_norm": (
        "y = GroupNormalization <num_groups = 1> (c, one, zero)",
        lambda x: standardised(x, (1, *AXES)),
    ),
    "spelled_norm": (
        """m = ReduceMean(c, axes)  d = Sub(c, m)  s = Mul(d, d)  v = ReduceMean(s, axes)
        e = Add(v, tiny)  r = Sqrt(e)  y = Div(d, r)""",
        standardised,
    ),
    "pool": ("y = GlobalAveragePool(c)", lambda x: x.mean(AXES, keepdims=True)),
    "sum_of_rows": (
        "r = Reshape(x, rows)  y = ReduceSum(r, first)",
        lambda x: x.reshape(-1, 2).sum(0, keepdims=True),
    ),
}


@pytest.mark.parametrize("shape", ["1,2,160,160,160", "1,2,D,H,W"], ids=["fixed", "free"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", TARGETS)
def test_a_long_sum(target, name, shape, tmp_path):
    if target == "gluon" and not os.environ.get("IRCONV_MXNET_PYTHON"):
        pytest.skip("IRCONV_MXNET_PYTHON is not set")
    body, reference = CASES[name]
    # The convolution changes no value, and gives the data the target's layout.
    text = f"(float[{shape}] x) => (y) <{CONSTANTS}> {{ c = Conv <group = 2> (x, w)  {body} }}"
    x = np.maximum(np.random.default_rng(0).standard_normal(VOLUME, np.float32), 0) + 0.3
    (got,), _ = build(parse(text), target, tmp_path).runner()({"x": x})
    want = reference(x.astype(np.float64))
    assert np.abs(got - want).max() / np.abs(want).max() < 1e-3
