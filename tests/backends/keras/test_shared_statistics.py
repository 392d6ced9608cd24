"""A BatchNorm that a PyTorch source calls twice, built for Keras."""

import runpy

import numpy as np
import torch
from pytorch_training import net
from torch import nn

import irconv


def test_the_calls_update_the_statistics_in_the_order_of_the_source(tmp_path):
    def forward(self, x):
        first, second = self.tower(x), self.tower(x * 3 + 1)
        return second.sin().tanh().exp() - first  # Keras would start with the longer way

    tower = nn.Sequential(nn.BatchNorm1d(4, momentum=0.5), nn.ReLU(), nn.BatchNorm1d(4))
    source, x = net(forward, tower=tower), torch.randn(6, 4)
    irconv.build(source, "keras", tmp_path, inputs=["x:Nx4"], trainable=True, verify=False)
    built = runpy.run_path(str(tmp_path / "model.py"))["load"]()
    built(x.numpy(), training=True)
    source(x)
    for index in (0, 2):
        got = built.get_layer(f"tower_{index}").moving_mean
        np.testing.assert_allclose(got, tower[index].running_mean, atol=1e-5)
    assert (tmp_path / "model.py").read_text().count("(after(") == 1
