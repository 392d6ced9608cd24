"""Loops, experts and the like, one of each kind. The sweeps have many more forms."""

import itertools

import helpers
import pytest
import torch
import torch.nn.functional as F
from pytorch_training import net
from safetensors.torch import load_file
from torch import nn

import irconv


def check(source, spec, inputs, folder, target="torch"):
    built = helpers.build(source.eval(), target, folder, inputs=[spec], verify=False)
    assert not built.report.conditions
    run = built.runner()
    for x in inputs:
        helpers.assert_close(run({"x": x.numpy()})[0][0], source(x).detach().numpy())


def recurrence(self, x):
    h, outputs = x.new_zeros(x.shape[0], 4), []
    for t in range(x.shape[1]):
        h = torch.tanh(x[:, t] + self.hidden(h))
        outputs.append(h)
    return torch.stack(outputs, 1)


def test_a_loop_over_the_length_stays_a_loop(tmp_path):
    inputs = torch.randn(1, 1, 4), torch.randn(3, 50, 4)
    check(net(recurrence, hidden=nn.Linear(4, 4)), "x:NxLx4", inputs, tmp_path)


def copied(self, x):
    table = torch.stack([self.token] * x.shape[0])
    return x + table + torch.cat(x.shape[1] * (x[:, :1], -x[:, -1:]), dim=-2)[:, 1::2]


def test_a_list_may_be_repeated_by_a_free_size(tmp_path):
    inputs = torch.randn(1, 1, 4), torch.randn(3, 5, 4)
    check(net(copied, token=nn.Parameter(torch.randn(1, 4))), "x:NxLx4", inputs, tmp_path)


def grouped(self, x):
    chosen, order = x.argmax(1).sort(stable=True)
    ends = F.one_hot(chosen, 4).sum(0).cumsum(0, dtype=torch.int32)
    return F.grouped_mm(x[order], self.experts.mT, offs=ends)


def test_experts_keep_their_weights_in_one_tensor(tmp_path):
    source = net(grouped, experts=nn.Parameter(torch.randn(4, 8, 4)))
    check(source, "x:Nx4", [torch.randn(1, 4), torch.randn(50, 4)], tmp_path)
    stored = load_file(next(tmp_path.rglob("weights.safetensors")))
    assert list(stored) == ["experts"] and torch.equal(stored["experts"], source.experts)


def counted_positions(self, x):
    table = self.table if x.shape[1] < 100 else torch.arange(x.shape[1] + 1).sin()
    return table[(x != 0).cumsum(1)]


def test_positions_that_count_tokens_may_outgrow_their_table(tmp_path):
    source = net(counted_positions, table=nn.Buffer(torch.arange(100).sin()))
    inputs = [torch.ones(1, length, dtype=torch.int64) for length in (3, 100, 700)]
    check(source, "x:NxL:int64", inputs, tmp_path, "onnx")


def viewed_heads(self, x):
    heads = x.view(x.shape[0], x.shape[1], -1, 4).transpose(1, 2)
    y = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).contiguous()
    return y.view(x.shape)


def test_the_result_of_attention_may_be_viewed(tmp_path):
    check(net(viewed_heads), "x:NxLx8", [torch.randn(3, 5, 8)], tmp_path, "onnx")


def test_a_loop_that_advances_an_iterator_is_refused(tmp_path):
    def forward(self, x):
        h, factors = x[:, 0], itertools.cycle([1.0] * 40 + [2.0])
        for t in range(x.shape[1]):
            h = h * next(factors) + x[:, t]
        return h

    with pytest.raises(irconv.UsageError, match="changes factors"):
        check(net(forward), "x:2xL", [], tmp_path)
