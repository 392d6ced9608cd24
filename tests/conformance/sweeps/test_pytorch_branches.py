"""Branches on a tensor's values, and writes to weights."""

import pytest
import torch
import torch.nn.functional as F
from pytorch_code import check, normal
from pytorch_training import net
from torch import nn

import irconv

FEEDS = [
    (normal(rows, 4, scale=scale) + shift,)
    for rows, scale, shift in [(2, 0.1, 0), (3, 100, 0), (1, 1, -9), (5, 1, 9), (2, 0.1, -1)]
]


def rescaled(self, x):
    y = self.a(x)
    if y.abs().max() > 5:
        y = y / y.abs().max()
    return self.b(y).relu() + x


def one_after_another(self, x):
    for layer in (self.a, self.b):
        x = layer(x) * torch.tensor([1.0, 2, 3, 4])
        if x.abs().max() > 3:
            x = x.clamp(-3, 2)
    return x.sin()


def nested(self, x):
    if x.mean() > 1:
        return self.a(x), x
    if (x < -5).any() and not torch.allclose(x, x * 0):
        return self.b(x), x * 2
    return x.exp(), x


def on_a_number(self, x):
    return self.a(x) if x.max().item() > 2.5 else self.b(x)


def in_place(self, x):
    if x.sum() > 0:
        x.mul_(2)
        x[:, 0] = 1
    return self.a(x)


def guarding_an_empty_tensor(self, x):
    large = x[x > 5]
    return x - large.max() if large.numel() > 0 else x


def with_other_shapes(self, x):
    return self.a(x)[:, :2] if x.sum() > 0 else self.b(x)


def with_a_flag_for_later(self, x):
    factor = 2 if (is_large := x.max() > 2) else 3
    y = self.a(x) * factor
    return y + 1 if is_large else y


def with_checks(self, x):
    assert torch.isfinite(x).all(), "bad input"
    y = self.a(x)
    if torch.isnan(y).any():
        raise ValueError("bad weights")
    return y


@pytest.mark.parametrize("target", ["torch", "keras"])
@pytest.mark.parametrize(
    "forward",
    [
        *(rescaled, one_after_another, nested, on_a_number, in_place),
        *(guarding_an_empty_tensor, with_other_shapes, with_a_flag_for_later),
    ],
)
def test_both_sides_are_in_the_build(forward, target, tmp_path):
    check(net(forward), "x:Nx4", FEEDS, tmp_path, target, verify=target == "torch")


@pytest.mark.parametrize(
    ("forward", "count"), [(rescaled, 1), (one_after_another, 2), (with_checks, 0)]
)
def test_the_sides_join_again(forward, count, tmp_path):
    operators = check(net(forward), "x:Nx4", FEEDS, tmp_path, "onnx").operators()
    assert operators["If"] == count


def looping(self, x):
    while x.abs().max() > 1:
        x = x / 2
    return x


def converting(self, x):
    return x * 2 if float(x.sum()) > 0 else x


def with_other_ranks(self, x):
    return x if x.sum() > 0 else x[0]


@pytest.mark.parametrize(
    ("forward", "cause"),
    [(looping, "loops on"), (converting, "Python numbers"), (with_other_ranks, "different kinds")],
)
def test_what_is_not_simple_is_refused_with_its_line(forward, cause, tmp_path):
    with pytest.raises(irconv.SourceError, match=cause) as caught:
        check(net(forward), "x:Nx4", [], tmp_path)
    assert f"test_pytorch_branches.py:{forward.__code__.co_firstlineno + 1}" in str(caught.value)


def test_a_size_that_matters_in_a_rare_branch_needs_an_assumption(tmp_path):
    def forward(self, x):
        return x * (2 if x.shape[0] > 4 else 3) if x.max() > 1000 else x

    with pytest.raises(irconv.UsageError, match="N <= 4"):
        check(net(forward), "x:Nx4", [], tmp_path)


def test_a_branch_trains(tmp_path):
    def forward(self, x):
        y = self.drop(self.norm(self.a(x)))
        return self.b(y / y.abs().max() if y.abs().max() > 5 else y)

    parts = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4)}
    source = net(forward, **parts, drop=nn.Dropout(0.25))
    built = check(source, "x:Nx4", FEEDS, tmp_path, trainable=True, verify=True)
    assert "nn.Dropout(0.25)" in built.source and "nn.BatchNorm1d(4)" in built.source


def test_training_layers_in_a_branch(tmp_path):
    def forward(self, x):
        return self.drop(self.norm(x)) if x.max() > 1 else x.detach() * x

    source = net(forward, norm=nn.BatchNorm1d(4), drop=nn.Dropout(0.25))
    built = check(source, "x:Nx4", FEEDS, tmp_path, trainable=True, verify=True)
    assert "self.drop(self.norm(x))" in built.source and "x.detach()" in built.source


def masked(self, x):
    self.a.weight.data *= self.keep
    return self.a(x)


def masked_twice(self, x):
    for _ in range(2):
        with torch.no_grad():
            self.a.weight.mul_(self.keep)
        x = self.a(x)
    return x


def renormed(self, x):
    self.a.weight.data = torch.renorm(self.a.weight.data, 2, 0, 0.25)
    return self.a(x)


def in_a_buffer(self, x):
    self.keep[0] = 0.5
    return x @ self.keep


def only_recording(self, x):
    self.keep += x.mean()
    return self.a(x)


def as_scratch(self, x):
    self.keep.copy_(x[:1].expand(4, 4))
    return x @ self.keep


def decaying(self, x):
    self.a.weight.data *= 0.999999
    return self.a(x)


def learning(self, x):
    self.a.weight.data = torch.maximum(self.a.weight.data, x.max() - 1000)
    return self.a(x)


def masked_afterwards(self, x):
    y = self.a(x)
    self.a.weight.data *= self.keep
    return y


def with_mask(forward):
    return net(forward, a=nn.Linear(4, 4), keep=nn.Buffer(torch.ones(4, 4).tril()))


@pytest.mark.parametrize(
    "forward", [masked, masked_twice, renormed, in_a_buffer, only_recording, as_scratch]
)
def test_harmless_writes(forward, tmp_path):
    before = (source := with_mask(forward)).a.weight.clone()
    check(source, "x:Nx4", FEEDS, tmp_path, verify=forward is masked)
    assert torch.equal(source.a.weight, before)


@pytest.mark.parametrize("forward", [decaying, learning, masked_afterwards])
def test_writes_that_change_later_results_are_refused(forward, tmp_path):
    with pytest.raises(irconv.SourceError, match=r"writes to a\.weight"):
        check(with_mask(forward), "x:Nx4", [], tmp_path)


def test_an_embedding_may_bound_its_rows(tmp_path):
    source = net(lambda self, x: self.table(x), table=nn.Embedding(5, 4, max_norm=1.0))
    check(source, "x:N:int64", [(torch.tensor([1, 4, 1]),)], tmp_path)


def test_new_data_for_an_activation(tmp_path):
    def forward(self, x):
        y = self.a(x)
        y.data = y.data.sign()
        return F.linear(y, self.b.weight)

    check(net(forward), "x:Nx4", FEEDS, tmp_path)
