"""Packed sequences, in the ways that models use them."""

import pytest
import torch
from pytorch_code import check, normal
from pytorch_training import net
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import irconv

INPUTS = "x:NxTx3 lengths:N:int64"
ORDERED = [(normal(3, 6, 3), torch.tensor([5, 4, 1])), (normal(1, 2, 3), torch.tensor([2]))]
MIXED = [*ORDERED, (normal(4, 7, 3), torch.tensor([2, 7, 1, 4]))]


def pack(x, lengths):
    return pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)


def whole(self, x, lengths):
    steps, last = self.rnn(pack(x, lengths.cpu()))
    return pad_packed_sequence(steps, True, total_length=x.shape[1])[0], last


def up_to_the_longest(self, x, lengths):
    steps, counts = pad_packed_sequence(self.rnn(pack(x, lengths))[0], True, -1.5)
    return steps.tanh(), steps.sum(1) / counts[:, None], steps[:, -1]


def sorted_by_hand(self, x, lengths):
    lengths, order = lengths.sort(descending=True)
    packed = pack_padded_sequence(x[order], lengths.cpu().numpy(), batch_first=True)
    return pad_packed_sequence(self.rnn(packed)[0], True)[0][order.argsort()]


def with_a_start(self, x, lengths):
    start = x[:, 0, :1].expand(4, -1, 4).contiguous()
    return self.rnn(pack(x, lengths.tolist()), start)[1]


def with_changed_data(self, x, lengths):
    packed = pack(x, lengths)
    steps = self.rnn(PackedSequence(packed.data - packed.data.mean(0), *packed[1:]))[0]
    steps.data.relu_()
    return pad_packed_sequence(steps, True, total_length=9)[0], steps.data.sum(0), steps.batch_sizes


def joined_with_its_input(self, x, lengths):
    return torch.cat([x, pad_packed_sequence(self.rnn(pack(x, lengths))[0], True)[0]], 2)


def deep(kind, **options):
    return kind(3, 4, 2, batch_first=True, bidirectional=True, **options)


@pytest.mark.parametrize("target", ["torch", "keras"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_each_layer_with_its_last_states(kind, target, tmp_path):
    built = check(net(whole, rnn=deep(kind)), INPUTS, MIXED, tmp_path, target, verify=True)
    assert "sort(" not in built.source and "topk" not in built.source


@pytest.mark.parametrize("target", ["torch", "keras"])
@pytest.mark.parametrize(
    "forward", [up_to_the_longest, sorted_by_hand, with_a_start, with_changed_data]
)
def test_other_uses(forward, target, tmp_path):
    source = net(forward, rnn=deep(nn.GRU))
    check(source, INPUTS, MIXED, tmp_path, target, verify=target == "torch")


def test_the_longest_sequence_may_have_to_fill_the_axis(tmp_path):
    source = net(joined_with_its_input, rnn=deep(nn.GRU))
    check(source, INPUTS, MIXED[1:], tmp_path, verify=True)


def test_sorted_lengths_with_time_first(tmp_path):
    def forward(self, x, lengths):
        return self.second(self.first(pack_padded_sequence(x, lengths))[0])[1][-1]

    source = net(forward, first=nn.LSTM(3, 4, bias=False), second=nn.RNN(4, 2, 1, "relu"))
    feeds = [(x.transpose(0, 1).contiguous(), lengths) for x, lengths in ORDERED]
    check(source, "x:TxNx3 lengths:N:int64", feeds, tmp_path, verify=True)


def test_a_build_imports_again(tmp_path):
    built = check(net(whole, rnn=deep(nn.LSTM)), INPUTS, [], tmp_path)
    scope = {"__file__": str(built.folder / "model.py"), "__name__": "model"}
    exec(built.source, scope)
    check(scope["load"](), INPUTS, MIXED, tmp_path / "again", "onnx", verify=True)


def test_training_keeps_the_dropout_between_layers(tmp_path):
    source = net(whole, rnn=deep(nn.LSTM, dropout=0.25))
    built = check(source, INPUTS, MIXED, tmp_path, trainable=True, verify=True)
    assert "dropout=0.25" in built.source


def test_a_projection_is_refused(tmp_path):
    with pytest.raises(irconv.SourceError, match="proj_size"):
        check(net(whole, rnn=deep(nn.LSTM, proj_size=2)), INPUTS, [], tmp_path)


def test_a_plain_rnn_keeps_its_length_free(tmp_path):
    source = net(lambda self, x: self.rnn(x), rnn=deep(nn.RNN))
    check(source, "x:NxTx3", [feed[:1] for feed in MIXED], tmp_path)


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = deep(nn.GRU)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.rnn(packed)[0], True, -1.0)[0]


def test_a_script_is_refused(tmp_path):
    with pytest.raises(irconv.SourceError, match="packed sequences"):
        check(torch.jit.script(Scripted()), INPUTS, MIXED, tmp_path)
