"""Trainable Keras builds of layers that take long to train or to verify."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from keras import constraints, layers, regularizers
from keras_training import (
    Net,
    assert_trains_as_keras,
    assert_trains_as_pytorch,
    built,
    chain,
    normal,
    size,
)
from torch import nn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_recurrent_layers_keep_their_weights_and_penalties(tmp_path):
    penalties = {
        "kernel_constraint": constraints.MaxNorm(0.5, axis=1),
        "recurrent_regularizer": regularizers.OrthogonalRegularizer(0.1),
        "bias_regularizer": "l2",
        "return_sequences": True,
    }
    frozen = layers.GRU(2, return_sequences=True, go_backwards=True, trainable=False)
    source = chain(
        (None, 3),
        layers.Bidirectional(layers.LSTM(2, **penalties)),
        layers.Bidirectional(layers.GRU(2, **penalties), backward_layer=frozen),
        layers.SimpleRNN(2, activation="relu", return_sequences=True),
        layers.GRU(2, recurrent_activation="hard_sigmoid", reset_after=False, **penalties),
    )
    net, _ = built(source, tmp_path)
    for got, want in zip(net.get_weights(), source.get_weights(), strict=True):
        np.testing.assert_array_equal(got, want)
    assert_trains_as_keras(source, net, normal(4, 3, 3))


@pytest.mark.parametrize("frozen", ["bias_hh_l0", "weight_ih_l0"])
def test_a_recurrent_layer_that_is_frozen_in_part(frozen, tmp_path):
    rnn = (nn.LSTM if "bias" in frozen else nn.GRU)(3, 2, batch_first=True)
    source = Net(lambda self, x: self.rnn(x)[0], rnn=rnn)
    rnn.get_parameter(frozen).requires_grad_(False)
    net, _ = built(source, tmp_path, inputs=["x:Nx3x3"])
    assert_trains_as_pytorch(source, net, torch.randn(4, 3, 3), compiled=True)


def test_one_weight_in_layers_that_differ(tmp_path):
    def forward(self, x):
        x = self.norm(self.grouped(x)).tanh()
        x = F.conv2d(x, self.grouped.weight, padding=2, dilation=2, groups=2)
        x = F.conv_transpose2d(self.conv(x), self.conv.weight, stride=2).mean((2, 3))
        x = self.second(self.first(self.norm_1d(x)).tanh())
        x = F.linear(self.encode(x).tanh(), self.encode.weight.t())
        return F.layer_norm(x, (4,), self.norm.weight, self.first.bias)

    source = Net(
        forward,
        grouped=nn.Conv2d(4, 4, 3, groups=2),
        norm=nn.BatchNorm2d(4),
        norm_1d=nn.BatchNorm1d(4),
        conv=nn.Conv2d(4, 3, 2, stride=2),
        first=nn.Linear(4, 4),
        second=nn.Linear(4, 4),
        encode=nn.Linear(4, 3),
    )
    source.second.weight, source.norm_1d.bias = source.first.weight, source.norm.bias
    net, _ = built(source, tmp_path, inputs=["x:Nx4x6x6"])
    assert net.count_params() == size(source.parameters()) + 4 * 4
    assert_trains_as_pytorch(source, net, torch.randn(8, 4, 6, 6))


CONVOLUTIONS = {
    "grouped and dilated": lambda: [
        nn.Conv2d(4, 4, 3, padding=1, groups=2),
        nn.Conv2d(4, 8, 3, padding=2, dilation=2, groups=4),
        nn.Conv2d(8, 4, 2, stride=2, dilation=2),
    ],
    "depthwise": lambda: [
        nn.Conv2d(4, 4, 3, stride=(1, 2), groups=4),
        nn.Conv2d(4, 4, 2, groups=4, bias=False).requires_grad_(False),
        nn.Conv2d(4, 2, 1),
    ],
    "transposed": lambda: [
        nn.ConvTranspose2d(4, 4, 3, stride=2, padding=1, output_padding=1, groups=2),
        nn.ConvTranspose2d(4, 4, 2, dilation=2, groups=4),
        nn.ConvTranspose2d(4, 2, 3, stride=2, padding=2, dilation=2),
    ],
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_each_kernel_of_a_convolution_stays_one_variable(name, tmp_path):
    source = nn.Sequential(*CONVOLUTIONS[name]())
    net, _ = built(source, tmp_path, inputs=["input:Nx4x6x6"], verify=True)
    assert net.count_params() == size(source.parameters())
    assert len(net.weights) == len(list(source.parameters()))
    assert_trains_as_pytorch(source, net, torch.randn(3, 4, 6, 6), compiled=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(4), nn.Linear(4, 8), nn.Linear(8, 4)
        self.slope, self.scale = nn.PReLU(), nn.Parameter(torch.rand(4))

    def forward(self, x):
        return x + self.scale * self.down(self.slope(self.up(self.norm(x))))


def test_blocks_that_are_frozen_or_tied(tmp_path):
    blocks = nn.Sequential(*(Block() for _ in range(7)))
    blocks[0].requires_grad_(False)
    blocks[5].norm.weight, blocks[6].slope.weight = blocks[6].scale, blocks[5].slope.weight
    source = Net(lambda self, x: self.blocks(x), blocks=blocks)
    net, module = built(source, tmp_path, inputs=["x:Nx4"])
    assert net.count_params() == size(source.parameters())
    assert "def block(" in (tmp_path / "out/model.py").read_text()
    assert np.isfinite(module["build"]()(normal(2, 4))).all()
    assert_trains_as_pytorch(source, net, torch.randn(5, 4))
