import numpy as np
import pytest
from helpers import build, check, parse

from irconv.backends.runners import model_file

TOWERS = """(float[N,2,5,5] left, float[N,2,5,5] right) => (float[N,3] y)
    <float[3,2,3,3] kernel, float[3] gain, float[3] shift, float[3] mean, float[3] var,
     float[3,1,1] layer_scale, float[54,3] dense, float rate = {0.25}> {
    a = Conv(left, kernel)  b = Conv(right, kernel)
    n = BatchNormalization <epsilon = 0.01, momentum = 0.8> (a, gain, shift, mean, var)
    e = Exp(layer_scale)  m = Mul(b, e)  j = Concat <axis = 1> (n, m)  f = Flatten(j)
    d = Dropout(f, rate)  y = MatMul(d, dense) }"""
TRAINED = 3 * 2 * 3 * 3 + 3 + 3 + 3 + 54 * 3


def test_pytorch_keeps_every_weight_once_with_its_settings(tmp_path):
    import torch

    net = model_file.run(check(TOWERS, "torch", tmp_path, trainable=True).folder).load().train()
    assert sum(p.numel() for p in net.parameters()) == TRAINED
    assert (net.norm.eps, net.norm.momentum, net.dropout.p) == pytest.approx((0.01, 0.2, 0.25))
    net(torch.randn(4, 2, 5, 5), torch.randn(4, 2, 5, 5)).square().sum().backward()
    assert all(p.grad.abs().sum() > 0 for p in net.parameters())


def test_keras_keeps_every_weight_once_with_its_settings(tmp_path):
    import keras

    built = check(TOWERS, "keras", tmp_path, trainable=True)
    net = keras.saving.load_model(built.folder / "model.keras")
    assert sum(np.prod(w.shape) for w in net.trainable_weights) == TRAINED
    (norm,), (dropout,) = (
        [x for x in net.layers if isinstance(x, kind)]
        for kind in (keras.layers.BatchNormalization, keras.layers.Dropout)
    )
    assert (norm.epsilon, norm.momentum, dropout.rate) == pytest.approx((0.01, 0.8, 0.25))
    assert "transpose" not in built.source


def test_onnx_keeps_them_only_when_asked(tmp_path):
    kept = check(TOWERS, "onnx", tmp_path, trainable=True).operators()
    assert kept["BatchNormalization"] == kept["Dropout"] == kept["Exp"] == 1
    assert not {"BatchNormalization", "Dropout", "Exp"} & set(
        check(TOWERS, "onnx", tmp_path).operators()
    )


def test_an_embedding_tied_to_the_head_stays_tied(tmp_path):
    model = parse("""(int64[N] ids) => (float[N,6] y) <float[6,4] table> {
        e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t) }""")
    built = check(model, "torch", tmp_path, feeds=[{"ids": [0, 5, -1]}], trainable=True)
    assert len(list(model_file.run(built.folder).load().parameters())) == 1


def test_an_instance_norm_between_reshapes_keeps_its_fresh_weights(tmp_path):
    text = """(float[N,4,3,3] x) => (float[] y) <float[2] gain = {1, 1}, float[2] shift = {0, 0},
        int64[3] split = {0, 2, 18}, int64[4] back = {0, 4, 3, 3}> {
        s = Reshape(x, split)  n = InstanceNormalization(s, gain, shift)  y = Reshape(n, back) }"""
    built = check(text, "torch", tmp_path, trainable=True)
    assert len(list(model_file.run(built.folder).load().parameters())) == 2


def test_a_single_trained_number_follows_a_checkpoint(tmp_path):
    import torch

    class Learned(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.low, self.top, self.floor, self.heat = (
                torch.nn.Parameter(torch.tensor(number)) for number in (0.0, 6.0, 0.5, 0.1)
            )

        def forward(self, x):
            bounded = x.clamp(self.low, self.top) + torch.maximum(x, self.floor)
            return torch.cat([bounded.flatten(), self.heat.exp().unsqueeze(0)])

    source, x = Learned().eval(), torch.linspace(-9, 9, 12).reshape(3, 4)
    built = build(source, "torch", tmp_path, trainable=True, inputs=["x:3x4"])
    with torch.no_grad():
        for parameter in source.parameters():
            parameter += 1
    net = model_file.run(built.folder).Model()
    net.load_state_dict(source.state_dict())
    torch.testing.assert_close(net(x), source(x))
