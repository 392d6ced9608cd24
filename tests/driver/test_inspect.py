"""`inspect`, against counts worked out from the layers' sizes and against real builds."""

import json

import onnx
import pytest
from helpers import build, parse

import irconv
from irconv import inspect
from irconv.cli import findings

CNN = """(float[N,3,H,W] x) => (y) <float[8,3,3,3] w, float[8] b, float[8,5] d,
    int64[2] s = {0,8}> {
    c = Conv <pads = [1,1,1,1], strides = [2,2]> (x, w, b)  r = Relu(c)  g = GlobalAveragePool(r)
    f = Reshape(g, s)  m = MatMul(f, d)  y = Relu(m) }"""


def test_ports_operators_parameters_and_flops(capsys):
    found = inspect(parse(CNN))
    assert [port.shape for port in found.inputs + found.outputs] == [("N", 3, "H", "W"), ("N", 5)]
    assert next(iter(found.operators.items())) == ("Relu", 2) and len(found.operators) == 5
    assert (found.parameters, found.parameter_bytes) == (216 + 8 + 40, 4 * 264)
    assert found.flops_at == {"N": 1, "H": 256, "W": 256}
    assert found.flops == 2 * (128 * 128 * 216 + 40)
    assert inspect(parse(CNN), inputs=["x:2x3x8x6"]).flops == 2 * 2 * (4 * 3 * 216 + 40)
    assert (found.unsupported, found.likely) == (None, None)
    assert json.loads(json.dumps(found.to_json())) == found.to_json()
    findings.inspection(found)
    assert "7.078 M at N=1, H=256, W=256" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("inputs", "node", "products"),
    [
        ("float[1,4,5,5] x, float[4,3,2,2] w", "ConvTranspose <group = 2> (x, w)", 100 * 12),
        ("float[1,4,5] x, float[6,2,3] w", "Conv <group = 2> (x, w)", 6 * 3 * 2 * 3),
        ("float[3,2] x, float[3,4] w", "Gemm <transA = 1> (x, w)", 24),
        ("float[7,2,3] x, float[3,4] w", 'Einsum <equation = "...i,ij->...j"> (x, w)', 168),
        (
            "float[5,2,3] x, float[1,12,3] w, float[1,12,4] r",
            "GRU <hidden_size = 4> (x, w, r)",
            840,
        ),
        ("float[1,2,5,4] q, float[1,2,7,4] k, float[1,2,7,3] v", "Attention(q, k, v)", 70 * 7),
    ],
)
def test_flops_of_each_kind_of_product(inputs, node, products):
    assert inspect(parse(f"({inputs}) => (y) {{ y = {node} }}", opset=23)).flops == 2 * products


def test_the_dearer_branch_counts_and_a_loop_is_said_not_to():
    text = """(float[2,2] x, bool c, int64 n) => (y, z) {
        y = If(c) <then_branch = g () => (a) { m = MatMul(x, x)  a = MatMul(m, x) },
            else_branch = h () => (b) { b = MatMul(x, x) }>
        z = Loop(n, c, x) <body = l (int64 i, bool go, float[2,2] s) => (bool on, float[2,2] t) {
            on = Identity(go)  t = MatMul(s, s) }> }"""
    found = inspect(parse(text))
    assert (found.flops, found.flops_uncounted) == (32, 1)


def test_all_that_a_target_cannot_take_is_listed_as_a_build_would(tmp_path):
    model = parse("""(float[4] x, string[2] s) => (a, b, c, t) {
        a = acme.Frobnicate(x)  b = ReduceL2(x)
        c = acme.Frobnicate(b)  t = StringConcat(s, s) }""")
    found = {item.problem: item.nodes for item in inspect(model, "torch").unsupported}
    assert found == {"acme.Frobnicate": ["a", "c"], "StringConcat": ["t"]}
    with pytest.raises(irconv.UnsupportedError) as refusal:
        build(model, "torch", tmp_path)
    assert all(problem in str(refusal.value) for problem in found)
    assert inspect(parse(CNN), "torch").unsupported == inspect(model, "npy").unsupported == []


def test_a_refusal_of_the_whole_model_is_listed_too():
    model = parse("(float x) => (y) { y = Relu(x) }")
    (obstacle,) = inspect(model, "gluon").unsupported
    assert "no scalars" in obstacle.problem


def test_a_training_checkpoint_gets_its_likely_ports(tmp_path):
    import tensorflow as tf
    from tensorflow_sources import checkpoint, dense, placeholder

    def training():
        hidden = tf.nn.dropout(dense(placeholder()), rate=1 - placeholder("keep", ()))
        logits = tf.identity(dense(hidden, "top", 2), "logits")
        loss = tf.nn.softmax_cross_entropy_with_logits(placeholder("labels", (None, 2)), logits)
        tf.compat.v1.train.AdamOptimizer().minimize(tf.reduce_mean(loss))

    found = inspect(path := checkpoint(tmp_path, training))
    assert found.likely.flags() == [
        "--input",
        "x",
        "--output-tensor",
        "logits",
        "--fix",
        "keep=1.0",
    ]
    assert found.outputs[0].shape == ("N", 2)
    with pytest.raises(irconv.UsageError, match="Nearest: 'logits'"):
        inspect(path, output_tensors=["logitz"])


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(irconv.UsageError, match="--target takes"):
        inspect(parse(CNN), "caffe")
    (tmp_path / "cut.onnx").write_bytes(onnx.ModelProto.SerializeToString(parse(CNN))[:300])
    with pytest.raises(irconv.SourceError, match="truncated"):
        inspect(tmp_path / "cut.onnx")


def test_repeated_blocks_are_found_with_their_parameters(capsys):
    weights = ", ".join(f"float[2,2,1,1] {side}{i}" for i in range(4) for side in "vw")
    body = "".join(
        f"a{i} = Conv(t{i}, v{i})  r{i} = Relu(a{i})  b{i} = Conv(r{i}, w{i}) "
        f"s{i} = Add(t{i}, b{i})  t{i + 1} = Tanh(s{i}) "
        for i in range(4)
    )
    found = inspect(parse(f"(float[N,2,4,4] t0) => (t4) <{weights}> {{ {body} }}"))
    assert [(part.nodes, part.parameters) for part in found.blocks] == [(5, 8)] * 4
    findings.inspection(found)
    assert f"4 {found.blocks[0].kind}, 32 parameters" in capsys.readouterr().out
