"""Trainable Keras builds, and `fit` on them against training in the source's framework."""

import runpy

import keras
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import irconv

RATE = 0.05


def built(source, folder, **options):
    """The saved model, and what `model.py` defines."""
    irconv.build(
        source,
        "keras",
        folder / "out",
        trainable=True,
        **{"verify": False, "io_layout": "keep"} | options,
    )
    module = runpy.run_path(str(folder / "out/model.py"))
    return keras.saving.load_model(folder / "out/model.keras"), module


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def randomised(model):
    for seed, variable in enumerate(model.weights):
        values = normal(*variable.shape, seed=seed) / 2
        variable.assign(np.abs(values) + 0.5 if "variance" in variable.name else values)
    return model


def size(variables):
    return sum(int(np.prod(variable.shape)) for variable in variables)


def assert_trains_as_keras(source, net, x, compiled=False):
    """Equal counts, equal losses in three steps, and equal results after them."""
    assert net.count_params() == source.count_params()
    assert size(net.trainable_weights) == size(source.trainable_weights)
    y, results = normal(*source(x).shape, seed=1), []
    for model in (source, net):
        model.compile(
            keras.optimizers.SGD(RATE), "mse", run_eagerly=not (compiled and model is net)
        )
        results.append(model.fit(x, y, epochs=3, shuffle=False, verbose=0).history["loss"])
    np.testing.assert_allclose(results[1], results[0], rtol=1e-4)
    np.testing.assert_allclose(net(x), source(x), rtol=1e-4, atol=1e-4)


def chain(shape, *steps):
    return randomised(keras.Sequential([keras.Input(shape), *steps]))


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def assert_trains_as_pytorch(source, net, x, compiled=False):
    """Three steps of SGD give equal losses."""
    parameters = [item for item in source.parameters() if item.requires_grad]
    y = torch.randn_like(source.eval()(x))
    np.testing.assert_allclose(net(x.numpy()), source(x).detach(), rtol=1e-4, atol=1e-4)
    optimiser, losses = torch.optim.SGD(parameters, RATE), []
    for _ in range(3):
        optimiser.zero_grad()
        loss = F.mse_loss(source.train()(x), y)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    net.compile(keras.optimizers.SGD(RATE), "mse", run_eagerly=not compiled)
    history = net.fit(x.numpy(), y.numpy(), epochs=3, shuffle=False, verbose=0).history
    np.testing.assert_allclose(history["loss"], losses, rtol=1e-4)
    assert size(net.trainable_weights) == size(parameters)
