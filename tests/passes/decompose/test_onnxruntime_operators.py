import onnx
import pytest
from primitives import build, check, compare

from irconv.core.onnx_io import runtime

TOKENS = "float[N,M,8] x, float[N,M,8] skip, float[8] g, float[8] b"


def contributed(inputs, node, outputs="y", **options):
    check(f"({inputs}) => ({outputs}) {{ {node.replace('= ms.', '= com.microsoft.')} }}", **options)


@pytest.mark.parametrize(
    "node",
    [
        "ms.Gelu(x)",
        "ms.FastGelu(x, b)",
        "ms.BiasGelu(x, b)",
        "ms.QuickGelu(x)",
        "ms.SkipLayerNormalization(x, skip, g, b, g)",
        "ms.SkipSimplifiedLayerNormalization <epsilon=0.1> (x, skip, g, b)",
        "SimplifiedLayerNormalization(x, g)",
        "ms.FusedMatMul <alpha=0.5, transB=1> (x, skip)",
        "ms.FusedMatMul <transA=1, transBatchA=1, transBatchB=1> (x, skip)",
    ],
)
def test_fused(node):
    contributed(TOKENS, f"y = {node}", constant="g b")


def test_embedding():
    contributed(
        "int32[N,M] i, int32[N,M] mask, float[9,8] w, float[9,8] p, float[8] g, float[8] b",
        "y, n, sum = ms.EmbedLayerNormalization(i, mask, w, p, w, g, b, mask)",
        "y, n, sum",
        constant="w p g b",
        i=range(9),
        mask=range(2),
    )


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(
    ("shape", "mask"), [("N", [3, 5]), ("N,M", [1, 1, 0]), ("N,M,M", [1, 0, 1])]
)
def test_attention(causal, shape, mask):
    contributed(
        f"float[N,M,8] x, float[8,20] w, float[20] b, int32[{shape}] mask, float[1,2,M,M] bias",
        f"y = ms.Attention <num_heads=2, unidirectional={causal}, qkv_hidden_sizes=[8,8,4]> "
        '(x, w, b, mask, "", bias)',
        constant="w b",
        mask=mask,
    )


def test_attention_between_a_start_and_an_end():
    inputs = "float[2,M,8] x, float[8,24] w, float[24] b, int32[4] mask"
    contributed(inputs, "y = ms.Attention <num_heads=2> (x, w, b, mask)", mask=[4, 5, 1, 2])


def test_attention_with_a_past():
    contributed(
        "float[N,M,8] x, float[8,24] w, float[24] b, float[2,N,2,L,4] past",
        'y, present = ms.Attention <num_heads=2, unidirectional=1, scale=0.1> (x, w, b, "", past)',
        "y, present",
    )


@pytest.mark.parametrize(
    "rest", ["", ", b, mask", ', b, "", "", past, past'], ids=["plain", "masked", "past"]
)
@pytest.mark.parametrize("causal", [0, 1])
def test_multi_head_attention(rest, causal):
    outputs = "y, keys, values" if "past" in rest else "y"
    contributed(
        "float[N,M,8] q, float[N,M,8] k, float[24] b, int32[N,M] mask, float[N,2,L,4] past",
        f"{outputs} = ms.MultiHeadAttention <num_heads=2, unidirectional={causal}> (q, k, k{rest})",
        outputs,
        constant="b",
        mask=[1, 1, 0],
    )


def test_causal_attention_to_another_sequence():
    node = "y = ms.MultiHeadAttention <num_heads=2, unidirectional=1> (q, k, k)"
    contributed("float[N,L,8] q, float[N,M,8] k", node)
    contributed("float[N,1,8] q, float[N,M,8] k", node)


@pytest.mark.parametrize(
    "node",
    [
        "QLinearAdd(x, s, z, x, t, z, t, z)",
        "QLinearMul(x, s, z, x, s, z, t, z)",
        "QLinearSigmoid(x, t, z, s, z)",
        "QLinearLeakyRelu <alpha=0.2> (x, s, z, t, z)",
        "QLinearGlobalAveragePool <channels_last=1> (x, s, z, t, z)",
        "QLinearAveragePool <kernel_shape=[2,2]> (x, s, z, t, z)",
        "QLinearConcat <axis=1> (t, z, x, s, z, x, t, z)",
        "QLinearSoftmax <opset=13> (x, t, z, s, z)",
        "MatMulIntegerToFloat(x, w, s, t, z, z, b)",
        "DynamicQuantizeMatMul(real, w, s, z, b)",
        "QGemm <transB=1, alpha=0.5> (w, s, z, w, s, z, c, t, z)",
        "QGemm <transA=1> (w, s, z, w, s, z)",
    ],
)
def test_quantised(node):
    inputs = """uint8[N,2,M,4] x, float[N,4] real, uint8[4,3] w, float[3] b, int32[4] c, float s,
        float t, uint8 z"""
    given = {"s": 0.01, "t": 0.023, "z": 100, "c": range(999)}
    contributed(inputs, f"y = ms.{node}", constant="s t z b c", levels=1, **given)


@pytest.mark.parametrize("zeros", ["", ", z"])
def test_packed_weights(zeros):
    contributed(
        "float[N,M,40] x, uint8[5,3,8] w, float[5,3] s, uint8[5,2] z",
        f"y = ms.MatMulNBits <K=40, N=5, bits=4, block_size=16> (x, w, s{zeros})",
        constant="w s z",
    )


def test_what_the_optimiser_writes(tmp_path):
    chain = " ".join(f"c{i} = Conv(r{i}, w) r{i + 1} = Tanh(c{i})" for i in range(40))
    source = build(
        f"""(float[N,2,M,L] r0, float[2,2,1,1] w, float[3,2] v, float[3] b) => (y) {{
            {chain}
            pooled = GlobalAveragePool(r40)
            flat = Flatten(pooled)
            dense = Gemm <transB=1> (flat, v, b)
            y = LeakyRelu <alpha=0.3> (dense)
        }}""",
        "w v b",
        w=[0.9, 0.2, -0.1, 1.0],
    )
    options = runtime.onnxruntime.SessionOptions()
    options.graph_optimization_level = (
        runtime.onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    )
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    runtime.onnxruntime.InferenceSession(source.SerializeToString(), options)
    fused = onnx.load(tmp_path / "fused.onnx")
    assert {"FusedConv", "FusedGemm"} <= {node.op_type for node in fused.graph.node}
    compare(fused)
