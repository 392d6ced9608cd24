"""TorchScript sources: exact like any module, or with their control flow, or refused."""

import io

import helpers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import irconv

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


def reloaded(script):
    torch.jit.save(script, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def assert_same(built, script, *feeds):
    run = built.runner()
    for x in feeds:
        expected = script(x)
        expected = [expected] if torch.is_tensor(expected) else expected
        for got, want in zip(run({"x": x.numpy()})[0], expected, strict=True):
            helpers.assert_close(got, want.detach().numpy())


class Hard(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.ReLU(inplace=True))

    def forward(self, x):
        y = self.stem(x)
        rows = y.view(x.size(0), x.size(2) * 2, -1)
        resized = F.interpolate(y, size=(14, 41)), F.interpolate(x, scale_factor=1.7)
        return F.logsigmoid(x * 100), torch.atan2(x * 0, x), rows / 3, resized[0], resized[1]


@pytest.mark.parametrize("form", ["traced", "scripted"])
def test_a_script_is_exact_at_other_sizes(form, tmp_path):
    net, example = Hard().eval(), torch.randn(2, 1, 9, 9)
    script = reloaded(
        torch.jit.script(net) if form == "scripted" else torch.jit.trace(net, example)
    )
    built = helpers.build(script, "torch", tmp_path, inputs=["x:Nx1xHxW"], trainable=True)
    assert_same(built, script, torch.randn(1, 1, 52, 98), torch.randn(3, 1, 30, 1))
    assert "F.logsigmoid(" in built.source and "self.stem = " in built.source


def test_a_scripted_recurrent_layer_keeps_its_weights(tmp_path):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.RNN(3, 4, batch_first=True)

        def forward(self, x):
            return F.logsigmoid(self.rnn(x)[0])

    script = reloaded(torch.jit.script(Recurrent().eval()))
    built = helpers.build(script, "torch", tmp_path, inputs=["x:Nx5x3"], trainable=True)
    assert_same(built, script, torch.randn(1, 5, 3), torch.randn(3, 5, 3))
    assert "self.rnn = nn.RNN(" in built.source


def test_a_branch_on_a_free_size_keeps_both_sides(tmp_path):
    class BySize(nn.Module):
        def forward(self, x):
            return x.sin() if x.size(0) > 3000 else x.cos()

    script = torch.jit.script(BySize())
    built = helpers.build(script, "onnx", tmp_path, inputs=["x:N"])
    assert_same(built, script, torch.randn(2), torch.randn(3001))


def test_control_flow_with_an_inexact_operator_is_refused(tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            return F.logsigmoid(x) if x.sum() > 0 else x % 0.1

    with pytest.raises(irconv.SourceError, match=r"(?s)branches.*log_sigmoid, aten::remainder"):
        helpers.build(torch.jit.script(Branching()), "onnx", tmp_path, inputs=["x:Nx3"])


def test_control_flow_may_divide_integers(tmp_path):
    class Halving(nn.Module):
        def forward(self, x):
            while x.max() > 9:
                x = x // 7
            return x

    script = torch.jit.script(Halving())
    built = helpers.build(script, "onnx", tmp_path, inputs=["x:N:int64"])
    x = np.array([2**53 + 1, -(2**53) - 3, -1])
    assert_same(built, script, torch.from_numpy(x))


def test_a_loop_too_long_to_unroll_is_kept(tmp_path):
    class Iterated(nn.Module):
        def forward(self, x):
            for _ in range(100):
                x = 0.99 * x + 0.01
            return x

    script = reloaded(torch.jit.script(Iterated()))
    built = helpers.build(script, "onnx", tmp_path, inputs=["x:Nx3"])
    assert_same(built, script, torch.randn(4, 3))
