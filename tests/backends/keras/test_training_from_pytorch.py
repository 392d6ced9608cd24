"""PyTorch models, built for Keras: ties, frozen parts and modes must train as in the source."""

import keras
import numpy as np
import pytest
import torch
from keras_training import Net, assert_trains_as_pytorch, built, size
from torch import nn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_a_language_model_with_a_tied_head(tmp_path):
    def forward(self, x):
        y = self.embed(x) + self.places[: x.shape[1]]
        y = self.attention(y, y, y, attn_mask=self.mask, need_weights=False)[0]
        return self.head(y) * self.scale

    source = Net(
        forward,
        embed=nn.Embedding(11, 4, padding_idx=0),
        places=nn.Parameter(torch.randn(9, 4)),
        attention=nn.MultiheadAttention(4, 2, batch_first=True),
        mask=nn.Buffer(torch.full((5, 5), -torch.inf).triu(1)),
        head=nn.Linear(4, 11),
        scale=nn.Parameter(torch.tensor(0.5)),
    )
    source.head.weight = source.embed.weight
    net, module = built(source, tmp_path, inputs=["x:Nx5:int64"])
    assert net.count_params() == size(source.state_dict().values()) - 11 * 4
    assert "layers.ReversibleEmbedding(11, 4" in (tmp_path / "out/model.py").read_text()
    assert_trains_as_pytorch(source, net, torch.tensor([[1, 2, 3, 0, 0], [4, 1, 9, 10, 0]]), True)

    new = module["build"]()  # it is causal too
    first, second = (np.asarray(new(np.array([[1, 2, 3, 4, last]]))) for last in (5, 6))
    assert np.isfinite(first).all()
    np.testing.assert_array_equal(first[:, :4], second[:, :4])
    assert (first[:, 4] != second[:, 4]).any()


def test_layers_that_are_frozen_in_part(tmp_path):
    steps = [nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.LayerNorm(3)]
    steps += [nn.BatchNorm1d(3, momentum=0.3), nn.Tanh(), nn.BatchNorm1d(3, affine=False)]
    source = nn.Sequential(*steps, nn.Linear(3, 2))
    for name in ("0.weight", "1.weight", "1.bias", "2.bias", "3.weight", "4.bias"):
        source.get_parameter(name).requires_grad_(False)
    net, _ = built(source, tmp_path, inputs=["input:Nx3"])
    assert_trains_as_pytorch(source, net, torch.randn(8, 3))
    means = [variable for variable in net.weights if variable.name == "moving_mean"]
    for mean, index in zip(means, (1, 4, 6), strict=True):
        np.testing.assert_allclose(mean, source[index].running_mean, atol=1e-5)


def test_code_for_training_shares_weights_with_the_rest(tmp_path):
    def forward(self, x):
        x = self.linear(x)
        return self.linear(x.tanh()) * self.gain if self.training else x + self.gain

    source = Net(forward, linear=nn.Linear(3, 3), gain=nn.Parameter(torch.rand(3)))
    net, module = built(source, tmp_path, inputs=["x:Nx3"])
    assert net.count_params() == module["load"]().count_params() == 15
    assert_trains_as_pytorch(source, net, torch.randn(4, 3), compiled=True)


def test_code_for_training_draws_anew_in_each_compiled_step(tmp_path):
    def forward(self, x):
        y = self.linear(x)
        return y * torch.rand_like(y).square() if self.training else y

    net, _ = built(Net(forward, linear=nn.Linear(3, 3)), tmp_path, inputs=["x:Nx3"])
    x = np.ones((4, 3), "float32")
    net.compile(keras.optimizers.SGD(0.0), "mse")
    assert len(set(net.fit(x, x, epochs=3, verbose=0).history["loss"])) == 3
    np.testing.assert_array_equal(net(x), net(x))
