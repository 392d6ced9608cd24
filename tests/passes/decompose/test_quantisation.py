import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from primitives import build, check, legalised

from irconv.core import provenance
from irconv.core.errors import UnsupportedError


@pytest.mark.parametrize("element", ["int8", "uint8", "int16", "uint16", "int4", "uint4"])
@pytest.mark.parametrize(
    ("shape", "form"), [("", ""), ("[4]", ", axis=1"), ("[3,2]", ", block_size=2")]
)
def test_quantize_and_back(element, shape, form):
    form = f"<{form[2:]}>" if form else ""
    check(
        f"""(float[3,4] x, float{shape} s, {element}{shape} z) => (y) {{
            q = QuantizeLinear {form} (x, s, z)
            y = DequantizeLinear {form} (q, s, z)
        }}""",
        "s z",
        x=[0.25, 0.75, -1.25, 1e5, -1e5],
        s=[0.5, 0.1, 0.03],
        z=range(5),
    )


def test_weights_fold_and_keep_their_origin():
    model = check(
        """(float[N,40] x, int4[40,30] w, float[3,30] s) => (y) {
            real = DequantizeLinear <axis=0, block_size=16> (w, s)
            y = MatMul(x, real)
        }""",
        "w s",
        w=range(-8, 8),
    )
    [weight] = model.graph.initializers.values()
    assert provenance.weight_origin(weight).name == "w"


@pytest.mark.parametrize("x", [None, [0.0], [1.0, 2.0]])
def test_dynamic_quantize(x):
    check("(float[N,M] x) => (y, s, z) { y, s, z = DynamicQuantizeLinear(x) }", x=x)


@pytest.mark.parametrize("depth", [16, 1001, 9001])
@pytest.mark.parametrize("constant", ["", "w z"])
def test_integer_products_are_exact(depth, constant):
    text = f"(uint8[N,{depth}] x, uint8[{depth},3] w, uint8 a, uint8[3] z) => (y)"
    large = range(240, 256)
    check(text + "{ y = MatMulInteger(x, w, a, z) }", constant, x=large, w=large, a=2, z=range(4))


def test_quantised_convolution():
    check(
        """(uint8[N,4,M,L] x, float a, uint8 p, uint8[6,2,3,3] w, float[6] b, uint8 q, float c,
            uint8 r, int32[6] bias) => (y, sums) {
            y = QLinearConv <group=2, pads=[1,1,0,2]> (x, a, p, w, b, q, c, r, bias)
            sums = ConvInteger <group=2, pads=[1,1,0,2]> (x, w, p, q)
        }""",
        "a p w b q c r bias",
        **{"a": 0.02, "b": [0.01, 0.03], "c": 0.1, "p": 120, "q": 130, "bias": range(-900, 900)},
    )


def test_quantised_product():
    check(
        """(uint8[N,M,8] x, float a, uint8 p, uint8[8,3] w, float[3] b, uint8[3] q, float c,
            uint8 r) => (y) { y = QLinearMatMul(x, a, p, w, b, q, c, r) }""",
        "w b q",
        **{"a": 0.02, "b": [0.01, 0.03], "c": 0.1},
    )


def test_quantising_to_small_floats_is_refused():
    model = build("(float[N] x, float s) => (y) { y = QuantizeLinear <output_dtype=17> (x, s) }")
    with pytest.raises(UnsupportedError, match="floats of 8 bits"):
        legalised(model)


@pytest.mark.parametrize(
    ("name", "length"),
    [
        *[("q4_0", 18), ("q4_1", 20), ("q5_0", 22), ("q5_1", 24)],
        *[("q8_0", 34), ("q8_1", 36), ("iq4_nl", 18), ("mxfp4", 17)],
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_packed_blocks(name, length):
    node = f'y = DequantizePacked <format="gguf:{name}", shape=[4,64]> (x)'
    source = build(f"(uint8[{8 * length}] x) => (y) {{ {node} }}", opset=29)
    octets = np.random.default_rng(0).integers(0, 256, 8 * length).astype(np.uint8)
    constant = build(f"(uint8[{8 * length}] x) => (y) {{ {node} }}", "x", opset=29, x=octets)
    [folded] = legalised(constant).graph.initializers.values()
    [wanted] = ReferenceEvaluator(source).run(None, {"x": octets})
    np.testing.assert_allclose(folded.const_value.numpy(), wanted, rtol=1e-6)
