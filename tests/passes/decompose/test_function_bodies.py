"""Operators that ONNX defines by other operators must keep their sizes free too."""

import pytest
from primitives import check


@pytest.mark.parametrize(
    ("inputs", "node"),
    [
        ("float[N,4,L,8] q, float[N,2,M,8] k", "Attention <is_causal=1> (q, k, k)"),
        (
            "float[N,L,8] q, float[N,M,8] k, float[L,M] m",
            "Attention <q_num_heads=2, kv_num_heads=2> (q, k, k, m)",
        ),
        ("float[N,2,M,8] x, float[9,4] c, int64[N,M] i", "RotaryEmbedding(x, c, c, i)"),
        ("float[N,M,8] x, float[8] s", "RMSNormalization(x, s)"),
        ("float[N,3,M] x, int64[N,M] i", "SoftmaxCrossEntropyLoss(x, i)"),
        ("float[N,3] x, int64[N] i", "NegativeLogLikelihoodLoss <ignore_index=1> (x, i)"),
        ("float[N,M] x, int64[2] size", "CenterCropPad(x, size)"),
        ("float[2,2,3] x, int64[4] size", "AffineGrid(x, size)"),
        ("int64 size", "HannWindow(size)"),
    ],
)
def test_free_sizes(inputs, node):
    check(f"({inputs}) => (y) {{ y = {node} }}", opset=23, i=range(3), size=[2, 6])
