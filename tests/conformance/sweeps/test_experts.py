"""Mixtures of experts, in the forms that people write, at free batch and length."""

import helpers
import pytest
import torch
import torch.nn.functional as F
from pytorch_training import net
from safetensors.torch import load_file
from torch import nn

import irconv

EXPERTS = 5


def route(self, x):
    tokens = x.flatten(0, 1)
    shares, chosen = self.gate(tokens).softmax(-1).topk(2)
    return tokens, shares, chosen, torch.zeros_like(tokens)


def grouped(self, x):
    tokens, shares, chosen, y = route(self, x)
    order = chosen.flatten().argsort()
    ends = F.one_hot(chosen.flatten(), EXPERTS).sum(0).cumsum(0, dtype=torch.int32)
    rows = F.grouped_mm(tokens[order // 2], self.stack.mT, offs=ends)
    return y.index_add(0, order // 2, rows * shares.flatten()[order, None])


def split_by_counts(self, x):
    tokens, shares, chosen, y = route(self, x)
    order = chosen.flatten().argsort()
    parts = tokens[order // 2].split(F.one_hot(chosen.flatten(), EXPERTS).sum(0).tolist())
    rows = torch.cat([F.linear(part, self.stack[i]) for i, part in enumerate(parts)])
    return y.index_add(0, order // 2, rows * shares.flatten()[order, None])


def every_expert(self, x):
    tokens, shares, chosen, y = route(self, x)
    for index, expert in enumerate(self.experts):
        rows, ranks = torch.where(chosen == index)
        y.index_add_(0, rows, expert(tokens[rows]) * shares[rows, ranks, None])
    return y


def skips_the_idle(self, x):
    tokens, shares, chosen, y = route(self, x)
    for index, expert in enumerate(self.experts):
        rows, ranks = torch.where(chosen == index)
        if rows.numel() == 0:
            continue
        y[rows] += expert(tokens[rows]) * shares[rows, ranks, None]
    return y


def depends_on_who_is_idle(self, x):
    tokens, _, chosen, y = route(self, x)
    for index, expert in enumerate(self.experts):
        if (chosen == index).any():
            y += expert(tokens)
    return y


def only_the_hit(self, x):
    tokens, shares, chosen, y = route(self, x)
    masks = F.one_hot(chosen, EXPERTS).permute(2, 1, 0)
    for index in (masks.sum((1, 2)) > 0).nonzero():
        index = index[0]
        ranks, rows = torch.where(masks[index])
        y.index_add_(0, rows, self.experts[index](tokens[rows]) * shares[rows, ranks, None])
        y.mul_(0.5)
    return y


def model(forward):
    experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(EXPERTS))
    stack = nn.Parameter(torch.randn(EXPERTS, 4, 4))
    return net(forward, gate=nn.Linear(4, EXPERTS), experts=experts, stack=stack).eval()


STACKED = [grouped, split_by_counts]
LOOPS = [every_expert, skips_the_idle, depends_on_who_is_idle, only_the_hit]


@pytest.mark.parametrize(
    ("forward", "target"),
    [
        *((forward, "torch") for forward in STACKED + LOOPS),
        *((grouped, target) for target in ("keras", "onnx", "torchscript")),
        (only_the_hit, "keras"),
    ],
)
def test_experts_are_right_however_the_tokens_spread(tmp_path, forward, target):
    source = model(forward)
    built = helpers.build(source, target, tmp_path, inputs=["x:NxLx4"], verify=False)
    run = built.runner()
    for x in torch.randn(1, 1, 4), 3 * torch.randn(3, 17, 4), torch.ones(2, 9, 4):
        helpers.assert_close(run({"x": x.numpy()})[0][0], source(x).detach().numpy())
    if forward in STACKED and target == "torch":
        stored = load_file(next(tmp_path.rglob("weights.safetensors")))
        assert sorted(stored) == ["gate.bias", "gate.weight", "stack"]
        assert torch.equal(stored["stack"], source.stack)


def counts_the_hit(self, x):
    tokens, _, chosen, y = route(self, x)
    count = 0
    for index in F.one_hot(chosen, EXPERTS).sum((0, 1)).nonzero():
        y += self.experts[index](tokens)
        count += 1
    return y / count


def keeps_the_last_hit(self, x):
    tokens, _, chosen, y = route(self, x)
    for index in F.one_hot(chosen, EXPERTS).sum((0, 1)).nonzero():
        y = self.experts[index](tokens)
    return y


@pytest.mark.parametrize("forward", [counts_the_hit, keeps_the_last_hit])
def test_a_skipped_expert_must_leave_no_variable_behind(tmp_path, forward):
    with pytest.raises(irconv.SourceError):
        helpers.build(model(forward), "onnx", tmp_path, inputs=["x:NxLx4"], verify=False)
