"""PyTorch and Keras models in 16 bits, and `--precision` on them, against their own frameworks."""

import copy

import keras
import numpy as np
import pytest
import torch
from helpers import build
from torch import nn

from irconv.backends.runners import model_file

TEXT = ["ids:NxL:int64", "mask:NxL:int64"]


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.norm = nn.Embedding(80, 16), nn.LayerNorm(16)
        self.mix, self.head = nn.Linear(16, 16), nn.Linear(16, 80, bias=False)
        self.head.weight = self.embedding.weight
        self.rates = nn.Buffer(0.7 ** torch.arange(16.0), persistent=False)

    def forward(self, ids, mask):
        x = self.embedding(ids)
        angles = torch.arange(ids.shape[1]).float()[:, None] * self.rates.float()
        q = self.mix(self.norm(x)) * angles.cos().to(x.dtype)
        bias = (1 - mask[:, None].to(x.dtype)) * torch.finfo(x.dtype).min
        return self.head(x + (q @ q.transpose(1, 2) * 0.3 + bias).softmax(-1) @ x)


class SpelledOut(nn.Module):
    """Its code names the dtype."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4, dtype=torch.bfloat16)

    def forward(self, x):
        return self.linear(x.bfloat16()) * 0.3 + torch.ones(4, dtype=torch.bfloat16)


def keras_model(policy):
    keras.utils.set_random_seed(0)
    x = keras.Input((6, 3), dtype="float32" if "mixed" in policy else policy)
    y = keras.layers.Rescaling(255 / 254, dtype=policy)(x)
    y = keras.layers.Conv1D(8, 3, dtype=policy)(y)
    y = keras.layers.GRU(8, recurrent_initializer="he_normal", dtype=policy)(y)
    return keras.Model(x, keras.layers.Dense(5, dtype=policy)(y))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("target", ["torch", "keras", "onnx"])
def test_a_module_keeps_its_dtype(tmp_path, dtype, target):
    report = build(Decoder().to(dtype), target, tmp_path, inputs=TEXT, verify=True).report
    assert f"torch.{report.outputs[0].dtype}" == str(dtype)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_narrowed_module_counts_far_and_keeps_its_tie(tmp_path, precision):
    source = Decoder()
    built = build(source, "torch", tmp_path, inputs=TEXT, precision=precision, verify=True)
    net, ids = model_file.run(built.folder).load(), torch.randint(50, (1, 3000))
    assert {str(x.dtype) for x in net.parameters()} == {f"torch.{precision}"}
    assert len(list(net.parameters())) == len(list(source.parameters()))
    got, want = (model(ids, torch.ones_like(ids)).float() for model in (net, source))
    assert (got - want).norm() < 0.02 * want.norm()


def test_a_widened_module_is_the_module_in_float32(tmp_path):
    source, x = SpelledOut(), torch.randn(3, 4)
    built = build(source, "torch", tmp_path, inputs=["x:Nx4"], precision="float32", verify=True)
    want = copy.deepcopy(source.linear).float()(x) * 0.3 + 1
    torch.testing.assert_close(model_file.run(built.folder).load()(x), want)
    assert source.linear.weight.dtype == torch.bfloat16


def test_a_program_is_widened_in_its_graph(tmp_path):
    source, x = nn.Linear(4, 4, dtype=torch.bfloat16), torch.randn(3, 4)
    program = torch.export.export(source, (x.bfloat16(),))
    built = build(program, "torch", tmp_path, precision="float32", verify=True)
    torch.testing.assert_close(model_file.run(built.folder).load()(x), source.float()(x))


@pytest.mark.parametrize("policy", ["bfloat16", "mixed_bfloat16", "mixed_float16"])
def test_a_keras_policy_keeps_its_dtype(tmp_path, policy):
    report = build(keras_model(policy), "keras", tmp_path, verify=True).report
    assert report.outputs[0].dtype == policy.removeprefix("mixed_")


@pytest.mark.parametrize("policy", ["bfloat16", "mixed_bfloat16"])
def test_a_widened_keras_model_is_the_model_under_float32(tmp_path, policy):
    source, wide = keras_model(policy), keras_model("float32")
    wide.set_weights([np.float32(x) for x in source.get_weights()])
    built = build(source, "onnx", tmp_path, precision="float32", verify=True)
    x = np.random.default_rng(0).normal(size=(2, 6, 3)).astype(np.float32)
    (y,), _ = built.runner()({built.report.inputs[0].source_name: x})
    np.testing.assert_allclose(y, wide(x), atol=1e-5)
