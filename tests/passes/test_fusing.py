import pytest
from helpers import check

STATISTICS = "float[4] gain, float[4] shift, float[4] mean, float[4] var"
NORM = "BatchNormalization <epsilon = 0.03> (c, gain, shift, mean, var)"


def fused(body, weights, folder, x="N,4,H,W"):
    built = check(f"(float[{x}] x) => (float[] y) <{weights}> {{ {body} }}", "onnx", folder)
    return [node.op_type for node in built.graph.node]


@pytest.mark.parametrize(
    ("layer", "weights", "x", "left"),
    [
        ("Conv(x, w)", "float[4,4,3,3] w", "N,4,H,W", "Conv"),
        ("Conv <group = 2> (x, w, b)", "float[4,2,3] w, float[4] b", "N,4,L", "Conv"),
        ("ConvTranspose(x, w)", "float[4,4,2,2] w", "N,4,H,W", "ConvTranspose"),
        ("ConvTranspose <group = 2> (x, w)", "float[6,2,2,2] w", "N,6,H,W", "ConvTranspose"),
        ("MatMul(x, w)", "float[4,4] w", "N,4", "Gemm"),
    ],
)
def test_batch_norm_folds_into_the_layer_before(tmp_path, layer, weights, x, left):
    assert fused(f"c = {layer}  y = {NORM}", f"{weights}, {STATISTICS}", tmp_path, x) == [left]


def test_batch_norm_over_tokens_is_not_one_over_features(tmp_path):
    body, weights = f"c = MatMul(x, w)  y = {NORM}", f"float[4,4] w, {STATISTICS}"
    assert fused(body, weights, tmp_path, "N,4,4") == ["MatMul", "BatchNormalization"]


def test_a_result_that_another_node_reads_is_not_folded_into(tmp_path):
    body = f"c = Conv(x, w)  n = {NORM}  y = Add(n, c)"
    assert "BatchNormalization" in fused(body, f"float[4,4,1,1] w, {STATISTICS}", tmp_path)


@pytest.mark.parametrize(("shape", "left"), [("0,4,-1", []), ("0,2,-1", ["Add"])])
def test_a_bias_folds_across_a_reshape_that_keeps_the_channels(tmp_path, shape, left):
    weights = f"float[4,4,1,2] w, float[{shape[2]},1] b, int64[3] shape = {{{shape}}}"
    found = fused("c = Conv(x, w)  r = Reshape(c, shape)  y = Add(r, b)", weights, tmp_path)
    assert found == ["Conv", "Reshape", *left]


def test_only_per_channel_constants_fold(tmp_path):
    body = "c = Conv(x, w)  a = Mul(k, c)  b = Sub(a, k)  d = Div(b, k)  y = Mul(d, columns)"
    weights = "float[4,4,1,1] w, float[4,1,1] k, float[4] columns"
    assert fused(body, weights, tmp_path, "N,4,4,4") == ["Conv", "Mul"]


@pytest.mark.parametrize(
    ("before", "fill", "reader", "stays"),
    [
        ("Neg", 0, "Conv <pads = [1,0,0,1]> (p, w)", False),
        ("Neg", 1, "Conv(p, w)", True),
        ("Neg", 0, "AveragePool <kernel_shape = [3,3]> (p)", False),
        ("Neg", 0, "AveragePool <kernel_shape = [3,3], pads = [1,1,1,1]> (p)", True),
        ("Relu", 0, "MaxPool <kernel_shape = [3,3]> (p)", False),
        ("Neg", 0, "MaxPool <kernel_shape = [3,3]> (p)", True),
        ("Relu", 0, "MaxPool <kernel_shape = [1,1]> (p)", True),
    ],
)
def test_a_pad_fuses_only_where_it_is_the_readers_own_padding(
    tmp_path, before, fill, reader, stays
):
    weights = f"float[2,4,3,3] w, int64[8] pads = {{0,0,1,0, 0,0,1,2}}, float fill = {{{fill}}}"
    found = fused(f"a = {before}(x)  p = Pad(a, pads, fill)  y = {reader}", weights, tmp_path)
    assert ("Pad" in found) == stays


NUMBERS = """float zero = {0}, float half = {0.5}, float one = {1}, float three = {3},
    float six = {6}, float root = {1.4142135}"""


@pytest.mark.parametrize(
    ("body", "call"),
    [
        ("s = Sigmoid(x)  y = Mul(s, x)", "F.silu(x)"),
        (
            "a = Add(x, three)  c = Clip(a, zero, six)  m = Mul(x, c)  y = Div(m, six)",
            "F.hardswish(x)",
        ),
        (
            "d = Div(x, root)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, half)",
            "F.gelu(x)",
        ),
        ("r = Relu(x)  y = Min(r, six)", "F.relu6(x)"),
        (
            "d = Div(x, three)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, half)",
            "torch.erf(",
        ),
    ],
)
def test_spelled_out_activations_are_recognised(tmp_path, body, call):
    text = f"(float[N,9] x) => (float[N,9] y) <{NUMBERS}> {{ {body} }}"
    assert call in check(text, "torch", tmp_path).source


def test_more_folds_than_python_can_nest_calls(tmp_path):
    steps = "  ".join(f"c{i + 1} = Mul(c{i}, k)" for i in range(600))
    body = f"c0 = Conv(x, w)  {steps}  y = Relu(c600)"
    assert fused(body, "float[40,4,3,3] w, float k = {1.001}", tmp_path) == ["Conv", "Relu"]
