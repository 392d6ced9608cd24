"""Transfers between Keras and PyTorch. The frameworks themselves judge the result."""

import keras
import numpy as np
import pytest
import safetensors.torch
import torch
import transfer_models as models
from helpers import assert_close
from keras import layers
from torch import nn
from torch.nn import functional as F
from transfer_models import outputs, trained

from irconv import VerificationError, transfer

RNG = np.random.default_rng(3)
IMAGE = RNG.normal(size=(3, 10, 8, 3)).astype(np.float32)
PAIRS = {
    "cnn": (models.keras_cnn, models.TorchCnn, "image:Nx3x10x8", IMAGE),
    "recurrent": (
        models.keras_recurrent,
        models.TorchRecurrent,
        "tokens:3x7:int64",
        RNG.integers(20, size=(3, 7)),
    ),
    "transformer": (
        models.keras_transformer,
        models.TorchTransformer,
        "x:3x6x8",
        RNG.normal(size=(3, 6, 8)).astype(np.float32),
    ),
}


def assert_equal_models(in_keras, in_torch, x):
    first = x.transpose(0, 3, 1, 2).copy() if x.ndim == 4 else x
    assert_close(outputs(in_keras, x), outputs(in_torch, first))


def rows(report):
    return {row.weight: (row.sources, row.how) for row in report.weights}


@pytest.mark.parametrize("name", PAIRS)
def test_keras_into_pytorch(name, tmp_path):
    make_keras, make_torch, _, x = PAIRS[name]
    source, file = trained(make_keras()), tmp_path / "state.pt"
    report = transfer(source, f"transfer_models:{make_torch.__name__}", file)
    (fresh := make_torch()).load_state_dict(torch.load(file))
    assert_equal_models(source, fresh, x)
    assert not report.unmatched
    assert set(rows(report)) == {key for key in fresh.state_dict() if "num_batches" not in key}
    if name == "transformer":
        kernels = [f"attention/{role}/kernel" for role in ("query", "key", "value")]
        assert rows(report)["block.self_attn.in_proj_weight"] == (kernels, "joined")
    if name == "recurrent":
        assert not fresh.lstm.bias_hh_l1_reverse.any()
        assert rows(report)["lstm.bias_hh_l0"][0] == []


@pytest.mark.parametrize("name", PAIRS)
def test_pytorch_into_keras(name, tmp_path):
    make_keras, make_torch, port, x = PAIRS[name]
    source, file = trained(make_torch()), tmp_path / "net.weights.h5"
    report = transfer(source, f"transfer_models:{make_keras.__name__}", file, inputs=[port])
    (fresh := make_keras()).load_weights(file)
    assert_equal_models(fresh, source, x)
    assert not (report.unmatched or report.notes)
    if name == "recurrent":
        biases = ["lstm.bias_ih_l1_reverse", "lstm.bias_hh_l1_reverse"]
        assert (biases, "summed") in rows(report).values()


class SimpleRecurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 3)
        self.rnn = nn.RNN(12, 4, num_layers=2, bidirectional=True)

    def forward(self, image):
        return self.rnn(self.conv(image).permute(2, 0, 1, 3).flatten(2))[0].transpose(0, 1)


def test_a_feature_map_read_as_a_sequence_by_a_plain_rnn():
    both_ways = (layers.Bidirectional(layers.SimpleRNN(4, return_sequences=True)) for _ in "12")
    start = [keras.Input((10, 8, 3)), layers.Conv2D(2, 3), layers.Reshape((8, 12))]
    source = trained(keras.Sequential([*start, *both_ways]))
    transfer(source, live := SimpleRecurrent())
    assert_equal_models(source, live, IMAGE)


class Decoder(nn.Module):
    """Its embedding is also its head. It reads 6 of its 9 positions, and has a class token."""

    def __init__(self, fused):
        super().__init__()
        self.words, self.places = nn.Embedding(11, 4), nn.Embedding(9, 4)
        self.token = nn.Parameter(torch.zeros(1, 1, 4))
        self.project = nn.ModuleList(nn.Linear(4, size) for size in ([12] if fused else [4] * 3))
        self.head = nn.Linear(4, 11, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids):
        x = torch.cat([self.token.expand(len(ids), -1, -1), self.words(ids)], 1)
        x = x + self.places(torch.arange(6))
        if len(self.project) == 1:
            q, k, v = self.project[0](x).split(4, -1)
            return self.head((q @ k.mT / 2).softmax(-1) @ v)
        v, k, q = (layer(x).unsqueeze(1) for layer in self.project)
        return self.head(F.scaled_dot_product_attention(q, k, v).squeeze(1))


def test_tied_weights_stay_tied_and_a_table_is_filled_past_the_rows_read(tmp_path):
    source, live, file = trained(Decoder(True)), Decoder(False), tmp_path / "w.safetensors"
    transfer(source, live, file, inputs=["ids:2x5:int64"])
    assert live.head.weight is live.words.weight
    (fresh := Decoder(False)).load_state_dict(safetensors.torch.load_file(file))
    for model in (live, fresh):
        assert torch.equal(model.places.weight, source.places.weight)
        assert torch.equal(model.token, source.token)
        assert torch.equal(model.project[2].weight, source.project[0].weight[:4])


def test_a_port_that_does_not_run_names_the_layer():
    with pytest.raises(VerificationError, match=r"does not run .*\(2, 3, 10, 8\): in flat_norm, "):
        transfer(models.keras_cnn(), models.TorchCnn(pads=(0, 0, 0, 0)))


def test_a_wrong_port_in_pytorch_is_told_its_changes_and_left_as_it_was():
    live = models.TorchCnn(eps=1e-5, pads=(1, 0, 1, 0))
    before = {key: item.clone() for key, item in live.state_dict().items()}
    with pytest.raises(VerificationError) as caught:
        transfer(trained(models.keras_cnn()), live)
    assert "stem: got padding 1 before and 0 after" in str(caught.value)
    assert "nn.ZeroPad2d((0, 1, 0, 1))" in str(caught.value)
    assert "norm, flat_norm: got epsilon 1e-05, expected 0.001. Set eps=0.001." in str(caught.value)
    assert live.training
    assert all(torch.equal(item, before[key]) for key, item in live.state_dict().items())
