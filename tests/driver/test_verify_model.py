"""`verify` on a second model: its ports, its layout, and what is no fault."""

import numpy as np
import pytest
from debug_sources import change_constant, channels_last, cnn, mismatch, renamed, transformer
from helpers import parse

import irconv
from irconv.api import verify


@pytest.mark.parametrize("network", [cnn, transformer])
def test_another_make_of_the_same_model_passes(network, tmp_path):
    assert verify(network(), channels_last(network(), tmp_path)).max_error < 1e-4


def test_pytorch_against_a_port_to_keras_that_flattens_in_the_wrong_order():
    import keras
    import torch
    from keras import layers
    from torch import nn

    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU(), nn.Flatten(), nn.Linear(27, 4), nn.Tanh())
    kernel, bias, matrix, offset = (weight.detach().numpy() for weight in net.parameters())
    port = keras.Sequential(
        [
            keras.Input((3, 3, 3)),  # a cube, so that no shape tells the layout
            layers.Conv2D(3, 1, activation="relu"),
            layers.Flatten(),
            layers.Dense(4, activation="tanh", name="head"),
        ]
    )
    port.set_weights([kernel.transpose(2, 3, 1, 0), bias, matrix.T, offset])
    found = mismatch(net, port, inputs=["input:Nx3x3x3"]).divergence
    assert found.operator == "Gemm" and "head" in found.counterpart

    reordered = matrix.reshape(4, 3, 3, 3).transpose(2, 3, 1, 0).reshape(27, 4)
    port.set_weights([kernel.transpose(2, 3, 1, 0), bias, reordered, offset])
    result = verify(net, port, inputs=["input:Nx3x3x3"])
    assert (result.framework, result.inputs[0].perm) == ("torch", (0, 2, 3, 1))


def test_a_different_spelling_before_the_fault_is_not_blamed():
    form = """(float[N,16] x) => (y)
        <float[16,16] w, float[16,16] v, float a = {{{}}}, float b = {{{}}}>
        {{ h = MatMul(x, w)  p = Mul(h, a)  q = Mul(p, b)  r = Relu(q)  y = MatMul(r, v) }}"""
    other = parse(form.format(1.2, 5))
    assert verify(parse(form.format(1, 6)), other).status == "passed"
    change_constant(other, "v", lambda v: np.negative(v[0], out=v[0]))
    assert mismatch(parse(form.format(1, 6)), other).first_divergence == "y"


def test_an_error_that_starts_within_the_tolerance_is_followed_back():
    form = """(float[N,16] x) => (y) <float a = {{{}}}, float b = {{100}}>
        {{ n = Neg(x)  p = Mul(n, a)  q = Mul(p, b)  y = Sin(q) }}"""
    report = mismatch(parse(form.format(0.1)), renamed(parse(form.format(0.10005))))
    assert report.first_divergence == "p"
    assert "exceeds the tolerance at 'y'" in report.message


def test_an_error_behind_a_saturated_output_fails():
    form = "(float[N,16] x) => (y) <float a = {{{}}}> {{ logits = Mul(x, a)  y = ArgMax(logits) }}"
    found = mismatch(parse(form.format(1)), renamed(parse(form.format(2))))
    assert found.first_divergence == "logits"


def test_a_fault_after_a_quantiser_is_not_put_down_to_its_rounding():
    form = """(float[8,512] x) => (y) <float a = {{{}}}, float s = {{0.02}}, int8 z = {{0}}> {{
        p = Mul(x, a)  q = QuantizeLinear(p, s, z)  d = DequantizeLinear(q, s, z)  y = {}(d) }}"""
    source = parse(form.format(1, "Sin"))
    assert verify(source, parse(form.format(1.00003, "Sin"))).method.startswith("replay")
    assert mismatch(source, parse(form.format(1.00003, "Cos"))).first_divergence == "y"


def test_ports_are_paired_by_name_then_by_shape():
    body = "{ f = Cast <to = 1> (b)  s = Add(a, f)  d = Sub(a, f) }"
    source = parse(f"(float[N,2] a, int64[N,2] b) => (s, d) {body}")
    body = body.replace("(a", "(x").replace("(b", "(i")
    result = verify(source, parse(f"(int32[1,2] i, float[1,2] x) => (d, s) {body}"))
    assert [(port.source_name, port.name) for port in result.inputs] == [("a", "x"), ("b", "i")]
    assert any("N=1" in note for note in result.notes)


def test_both_models_are_cut_where_both_have_the_tensor():
    other = cnn(1)
    change_constant(other, "head_w", lambda w: w.fill(0))
    assert verify(cnn(1), other, output_tensors=["sum0"]).status == "passed"
    options = {"output_tensors": ["sum0"], "other_output_tensors": ["other_sum0"]}
    assert verify(cnn(1), renamed(other), **options).status == "passed"


def test_models_that_cannot_be_compared(tmp_path):
    with pytest.raises(irconv.UsageError, match=r"(?s)inputs.*'image'.*'ids'"):
        verify(cnn(1), transformer(1))
    with pytest.raises(irconv.SourceError, match=r"other model.*absent\.onnx"):
        verify(cnn(1), tmp_path / "absent.onnx")
    unknown = parse("(float[N,3,8,8] x) => (float[N,5] y) { y = acme.Net(x) }")
    assert "other model cannot be loaded" in mismatch(cnn(1), unknown).message


def test_an_output_that_only_the_other_has_is_noted():
    source = parse("(float[4] x) => (y) { y = Neg(x) }")
    report = irconv.verify(source, parse("(float[4] x) => (y, z) { y = Neg(x)  z = Abs(x) }"))
    assert report.notes == ["Not compared, as only the other model returns them: 'z'."]


def test_the_advice_names_no_flag_that_verify_lacks():
    model = parse("(string[2] x) => (y) { y = Identity(x) }")
    with pytest.raises(irconv.VerificationError, match=r"with --data FILE\.npz\.$"):
        irconv.verify(model, model)
