"""PyTorch's exporters merge equal weights. A trainable build has them apart again."""

import copy
import importlib.util

import pytest
import torch
from pytorch_training import net, trained
from torch import nn

import irconv


def _exported(source, x, folder, dynamo):
    torch.onnx.export(source.eval(), (x,), folder / "net.onnx", dynamo=dynamo, verbose=False)
    irconv.build(folder / "net.onnx", "torch", folder / "out", trainable=True, verify=False)
    place = importlib.util.spec_from_file_location("model", folder / "out" / "model.py")
    place.loader.exec_module(code := importlib.util.module_from_spec(place))
    return code.load()


def _forward(self, x):
    x = self.norm(self.first(self.batch(self.dense(x))).tanh())
    return self.last(self.norm(self.dense(x).sin()))


@pytest.mark.parametrize("dynamo", [False, True])
def test_equal_weights_train_apart_and_shared_ones_together(dynamo, tmp_path):
    source = net(
        _forward,
        batch=nn.BatchNorm1d(4),
        **{name: nn.LayerNorm(4) for name in ("first", "norm", "last")},
        dense=nn.Sequential(nn.Linear(4, 4), nn.Tanh()),
    )
    x = torch.randn(5, 4)
    y, slopes, *_ = trained(_exported(source, x, tmp_path, dynamo), x)
    want, own, *_ = trained(source, x)
    torch.testing.assert_close(y, want)
    torch.testing.assert_close(slopes, own, rtol=1e-4, atol=1e-5)


def test_a_copied_layer_trains_apart_although_its_weight_lost_its_name(tmp_path):
    dense, x = nn.Linear(4, 4), torch.randn(2, 3, 4)
    source = net(
        lambda self, x: self.two(self.one(self.two(self.one(x).tanh()).sin()).tanh()),
        one=dense,
        two=copy.deepcopy(dense),
    )
    got = trained(_exported(source, x, tmp_path, dynamo=False), x)[1]
    torch.testing.assert_close(got, trained(source, x)[1], rtol=1e-4, atol=1e-5)
