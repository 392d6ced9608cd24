"""A plain loop is written in place, and its block stays one class."""

import pytest
import torch
from helpers import check
from pytorch_code import check as check_module
from pytorch_code import normal
from torch import nn

LOOP = """(float[N,4] x, float[N,4] z, int64 count) => (u, v, all) <bool go = {{1}},
    float[4,4] w, float bound = {{3}}> {{
    r = MatMul(z, w)
    u, v, all = Loop(count, go, x, z) <body = b (int64 i, bool on, float[N,4] p, float[N,4] q)
        => (bool next, float[N,4] p2, float[N,4] q2, float[N,4] seen) {{ {} }}> }}"""
STEPS = {
    "swapped": "next = Identity(on)  p2 = Identity(q)  q2 = Identity(p)  seen = Identity(p)",
    "later read": "next = Identity(on)  p2 = Add(p, q)  q2 = Mul(p, p2)  seen = Sub(q, p2)",
    "captured": "next = Identity(on)  a = Relu(r)  p2 = Add(a, x)  q2 = Sub(q, r)  seen = Neg(p)",
    "counter": """next = Identity(on)  f = Cast <to = 1> (i)  p2 = Mul(p, f)  q2 = Where(on, q, p)
        seen = Add(q, f)""",
    "wrapping": """next = Identity(on)  k = Cast <to = 6> (i)
        big = Constant <value = int32 {1103515245}> ()
        m = Mul(k, big)  f = Cast <to = 1> (m)  p2 = Add(p, f)  q2 = Neg(q)  seen = Neg(p2)""",
    "stopping": """f = Cast <to = 1> (i)  next = Less(f, bound)  p2 = MatMul(p, w)  q2 = Tanh(p2)
        seen = Add(p2, q)""",
}


@pytest.mark.parametrize("target", ["torch", "torchscript"])
@pytest.mark.parametrize("step", STEPS)
def test_a_step_reads_the_state_of_the_step_before(step, target, tmp_path):
    built = check(LOOP.format(STEPS[step]), target, tmp_path, [{"count": 1}, {"count": 7}])
    assert target != "torch" or "def step" not in built.source


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.out = nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        gates, state, states = self.gate(self.norm(x)).sigmoid(), x.new_zeros(x.shape[0], 4), []
        for t in range(x.shape[1]):
            state = gates[:, t] * state + x[:, t]
            states.append(state)
        return x + self.out(torch.stack(states, 1))


def test_layers_that_loop_share_one_class(tmp_path):
    net = nn.Sequential(*(Recurrence() for _ in range(4)))
    source = check_module(
        net, "input:NxLx4", [(normal(2, 1, 4),), (normal(3, 9, 4),)], tmp_path
    ).source
    assert source.count("for i in range(x.shape[1]):") == 1


@pytest.mark.parametrize("target", ["torch", "torchscript"])
def test_a_loop_without_a_count_and_with_a_state_that_nothing_reads(target, tmp_path):
    text = """(float[4] x) => (y) <bool go = {1}, float bound = {50}, float one = {1}> {
        y, idle = Loop(, go, x, x) <body = b (int64 i, bool on, float[4] p, float[4] q)
            => (bool next, float[4] p2, float[4] q2) { a = Abs(p)  p2 = Add(a, one)  q2 = Neg(p)
            total = ReduceSum <keepdims = 0> (p2)  next = Less(total, bound) }> }"""
    check(text, target, tmp_path)


def test_a_counter_of_zero_in_a_shape_copies_the_axis(tmp_path):
    text = """(float[2,6] x) => (y) <int64 count = {3}, int64[1] at = {0}, int64[1] rest = {-1}> {
        y = Loop(count, , x) <body = b (int64 i, bool on, float[2,6] p)
            => (bool next, float[2,6] q) {
            next = Identity(on)  rows = Unsqueeze(i, at)  shape = Concat <axis = 0> (rows, rest)
            r = Reshape(p, shape)  s = Softmax(r)  own = Shape(p)  q = Reshape(s, own) }> }"""
    check(text, "torch", tmp_path)


def test_a_loop_without_a_count_starts_from_a_constant(tmp_path):
    text = """(float[4] x) => (y) <bool go = {1}, float bound = {50}, float[4] val_1 = {1,5,2,7}> {
        y = Loop(, go, val_1) <body = b (int64 i, bool on, float[4] p) => (bool next, float[4] q) {
            a = Exp(x)  q = Add(p, a)  total = ReduceSum <keepdims = 0> (q)
            next = Less(total, bound) }> }"""
    check(text, "torch", tmp_path)
