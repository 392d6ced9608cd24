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


def test_an_item_is_compared_as_python_compares_it(tmp_path):
    def forward(self, x):
        top = x.max().item()  # float32 rounds 0.1 up, and 0.7 down
        return x * 2 if top > 0.1 and not 0.7 <= top else -x  # noqa: SIM300

    feeds = [(torch.full((2, 4), value),) for value in (0.05, 0.1, 0.7, 0.8)]
    check(net(forward), "x:2x4", feeds, tmp_path, verify=False)


def test_skipped_code_that_needs_rows_stays_a_branch(tmp_path):
    def forward(self, x):
        y = x.new_zeros(2, 4)
        for i in range(2):
            rows = x[x[:, i] >= x[:, i + 2]]
            if rows.shape[0] == 0:
                continue
            y[i] = rows.amax(0)
        return y

    feeds = [(normal(16, 4),), (torch.tensor([0.0, 4, 2, 3]).repeat(16, 1),)]
    check(net(forward), "x:Nx4", feeds, tmp_path, verify=False)


def test_a_quantised_layer_keeps_its_settings_and_its_hooks(tmp_path):
    source = net(lambda self, x: self.a(x) / self.a.out_features, a=nn.Linear(4, 3))
    source = torch.ao.quantization.quantize_dynamic(source)
    source.a.register_forward_hook(lambda layer, inputs, y: y * 1.5)
    check(source, "x:Nx4", [(normal(5, 4),)], tmp_path, verify=False)


def test_a_layer_may_be_cast_to_the_dtype_that_it_has(tmp_path):
    def forward(self, x):
        self.a = self.a.to(x.dtype)
        return self.a(x)

    check(net(forward, a=nn.Linear(4, 3)), "x:Nx4", [(normal(5, 4),)], tmp_path, verify=False)
