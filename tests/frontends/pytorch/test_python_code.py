"""One model for each kind of code that `torch.export` cannot trace. The sweeps have many more."""

import pytest
import torch
from pytorch_code import check, normal
from pytorch_training import net
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(3, 4, bidirectional=True)

    def forward(self, x, lengths):
        steps, last = self.rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(steps)[0], last


def test_packed_sequences(tmp_path):
    feeds = [(normal(6, 3, 3), torch.tensor([2, 5, 4]))]
    check(Packing(), "x:TxNx3 lengths:N:int64", feeds, tmp_path, "onnx")


def test_a_branch_on_values_becomes_one_if(tmp_path):
    def forward(self, x):
        y = self.a(x)
        if y.abs().max() > 5:
            y = y / y.abs().max()
        return self.b(y)

    feeds = [(normal(2, 4),), (normal(3, 4, scale=100),)]
    assert check(net(forward), "x:Nx4", feeds, tmp_path, "onnx").operators()["If"] == 1


def test_a_weight_that_is_masked_in_place(tmp_path):
    def forward(self, x):
        self.a.weight.data *= self.keep
        return self.a(x)

    source = net(forward, a=nn.Linear(4, 4), keep=nn.Buffer(torch.ones(4, 4).tril()))
    check(source, "x:2x4", [(normal(2, 4),)], tmp_path, "onnx")


def test_a_spectrum_and_back(tmp_path):
    def forward(self, x):
        z = torch.stft(x, 16, 8, window=self.window, return_complex=True)
        return torch.istft(z * z.abs().sigmoid(), 16, 8, window=self.window)

    source = net(forward, window=nn.Buffer(torch.hann_window(16)))
    check(source, "x:1x64", [(normal(1, 64),)], tmp_path, "onnx")


@pytest.mark.filterwarnings("ignore")
def test_a_dynamically_quantised_layer(tmp_path):
    source = torch.ao.quantization.quantize_dynamic(net(lambda self, x: self.a(x)))
    check(source, "x:Nx4", [(normal(3, 4),)], tmp_path, "onnx")
