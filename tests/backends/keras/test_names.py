"""Layers' names never meet those that Keras makes up."""

import pytest
from helpers import check

CLASHES = {
    "conv": """(float[1,3,8,8] x, float[1] gain) => (float[1,4,4,4] y)
        <float[4,3,3,3] w, float[4,4,3,3] v> {
        t = Conv(x, w)  s = Mul(v, gain)  y = Conv(t, s) }""",
    "conv_transpose": """(float[1,3,4,4] conv_transpose, float[3,2,2,2] w) => (float[1,2,5,5] y)
        { y = ConvTranspose(conv_transpose, w) }""",
    "layer_normalization": """(float[N,3] x) => (float[N,3] layer_normalization)
        <int64[1] three = {3}> { ones = ConstantOfShape <value = float[1] {1}> (three)
        t = LayerNormalization(x, ones)  layer_normalization = Neg(t) }""",
    "if": """(float[N,3] x, bool if_1, bool flag) => (float[N,3] y) {
        t = If(if_1) <then_branch = a () => (float[N,3] p) { p = Neg(x) },
                      else_branch = b () => (float[N,3] q) { q = Abs(x) }>
        y = If(flag) <then_branch = c () => (float[N,3] r) { r = Sin(t) },
                      else_branch = d () => (float[N,3] s) { s = Cos(t) }> }""",
}


@pytest.mark.parametrize("name", CLASHES)
def test_a_name_gives_way_to_an_unnamed_layer_of_that_class(name, tmp_path):
    assert "_layer" in check(CLASHES[name], "keras", tmp_path).source
