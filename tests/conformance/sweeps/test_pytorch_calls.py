"""Nested ports and `--data` through the whole of each command."""

import pytest
import torch
from torch import nn

import irconv

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

A, B = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))


def net(forward, **parts):
    module = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(module, name, part)
    return module.eval()


class Memory:
    def __init__(self, x):
        self.last = x + 1


def test_transfer_calls_both_models_alike():
    def forward(self, batch, gain, mode=None):
        y = self.a(batch.x if mode == "plain" else -batch.x) * gain.exp()
        return {"memory": Memory(y), "aux": y.sum(), "logits": y - batch.rest[0]}

    source, into = (net(forward, a=nn.Linear(3, 3)) for _ in range(2))
    data, fix = {"batch": {"x": A, "rest": [B]}}, {"mode": "plain", "gain": 0.5}
    irconv.transfer(source, into=into, data=data, fix=fix, output_tensors=["logits"])
    torch.testing.assert_close(into.state_dict(), source.state_dict())


def test_a_trainable_build_is_checked_on_its_chosen_outputs(tmp_path):
    def forward(self, batch):
        y = self.drop(self.a(batch["x"]))
        return {"aux": y.sum() if self.training else None, "logits": y, "memory": Memory(y)}

    source = net(forward, a=nn.Linear(3, 2), drop=nn.Dropout(0.5))
    options = {"inputs": ["batch.x:Nx3"], "output_tensors": ["logits"], "trainable": True}
    report = irconv.build(source, target="torch", output=tmp_path / "built", **options)
    assert [port.name for port in report.outputs] == ["logits"]
    assert report.verification.framework == "torch"
    assert report.verification.training.weights == 2
    assert irconv.verify(source, tmp_path / "built").training.weights == 2
