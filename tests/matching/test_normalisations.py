"""Transfers into weight normalisation and Keras's Normalization."""

import keras
import numpy as np
import pytest
import torch
from keras import layers
from torch import nn

import irconv

MEAN, DEVIATION = np.float32([0.5, -1, 2]), np.float32([0.2, 3, 1.5])
X = np.random.default_rng(0).normal(size=(2, 3, 6)).astype("f")


@pytest.mark.parametrize("normalise", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_normalisation_is_filled(normalise, tmp_path):
    def make(wrap):
        last = wrap(nn.ConvTranspose1d(4, 2, 2), dim=None)
        return nn.Sequential(wrap(nn.Conv1d(3, 4, 3)), nn.Tanh(), last)

    source, mine = make(lambda layer, **_: layer), make(normalise)
    with torch.no_grad():
        source[0].weight[1] = 0  # a pruned filter has no direction
    keys = list(mine.state_dict())
    report = irconv.transfer(source, mine, tmp_path / "w.pt", inputs=["input:Nx3x6"])
    fresh = make(normalise)
    fresh.load_state_dict(torch.load(tmp_path / "w.pt"))
    for model in (mine, fresh):
        torch.testing.assert_close(model(torch.from_numpy(X)), source(torch.from_numpy(X)))
    assert list(mine.state_dict()) == keys and "0.weight" in report.notes[0]


class Standardised(nn.Module):
    def __init__(self, folded):
        super().__init__()
        self.mean, self.std = (nn.Buffer(torch.from_numpy(x)[:, None]) for x in (MEAN, DEVIATION))
        self.conv, self.folded = nn.Conv1d(3, 4, 3), folded

    def forward(self, x):
        if self.folded:
            return self.conv(x * (1 / self.std) + (-self.mean / self.std))
        return self.conv((x - self.mean) / self.std)


def with_normalization():
    return keras.Sequential([keras.Input((6, 3)), layers.Normalization(), layers.Conv1D(4, 3)])


@pytest.mark.parametrize("folded", [False, True])
def test_normalization_gets_the_statistics(folded):
    source, mine = Standardised(folded), with_normalization()
    irconv.transfer(source, mine, inputs=["x:Nx3x6"])
    mean, variance, _ = mine.layers[0].get_weights()
    np.testing.assert_allclose([mean, variance], [MEAN, DEVIATION**2], rtol=1e-5)
    want = source(torch.from_numpy(X)).detach().numpy()
    np.testing.assert_allclose(np.swapaxes(mine(X.swapaxes(1, 2)), 1, 2), want, atol=1e-5)


def test_an_adapted_normalization_is_a_source():
    source, mine = with_normalization(), with_normalization()
    source.layers[0].adapt(X.swapaxes(1, 2) * DEVIATION + MEAN)
    irconv.transfer(source, mine)
    np.testing.assert_allclose(
        mine.layers[0].get_weights()[:2], source.layers[0].get_weights()[:2], 1e-5
    )
    module = Standardised(False)
    irconv.transfer(source, module)
    np.testing.assert_allclose(module.std[:, 0] ** 2, source.layers[0].get_weights()[1], 1e-5)
