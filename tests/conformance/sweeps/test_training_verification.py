"""The check of training raises no false alarm, in any Keras and on models that magnify rounding."""

import os
import subprocess
import sys

import keras
import pytest
import tf_keras
import torch
from torch import nn

import irconv


def _compared(source, target, folder, **options):
    result = irconv.build(source, target, folder / "built", trainable=True, **options).verification
    assert result.training.compared, (result.training.reason, result.notes)
    return result.training


@pytest.fixture(params=[keras, tf_keras], ids=["keras 3", "keras 2"])
def k(request):
    request.param.utils.set_random_seed(0)
    return request.param


def test_noise_of_every_kind(k, tmp_path):
    layers = k.layers
    noise = [layers.SpatialDropout1D(0.3), layers.GaussianNoise(0.2), layers.GaussianDropout(0.2)]
    noise += [layers.AlphaDropout(0.1), layers.Dropout(0.4, noise_shape=(None, 1, 1))]
    source = k.Sequential([k.Input((6, 4)), layers.Dense(4), *noise, layers.Dense(2)])
    assert _compared(source, "torch", tmp_path).weights == 4


@pytest.mark.parametrize(("target", "dropped"), [("keras", []), ("torch", ["cell", "dense"])])
def test_recurrent_dropout_and_penalties(k, tmp_path, target, dropped):
    penalties = {"kernel_regularizer": "l2", "activity_regularizer": "l1"}
    source = k.Sequential(
        [
            k.Input((3, 4)),
            k.layers.LSTM(3, dropout=0.2, recurrent_dropout=0.3, name="cell"),
            k.layers.Dense(3, kernel_constraint="non_neg", name="dense", **penalties),
        ]
    )
    assert _compared(source, target, tmp_path, drop_training=dropped).weights == 5


def test_the_layers_inside_a_dropped_one_still_train(k, tmp_path):
    class Penalised(k.layers.Layer):
        def __init__(self):
            super().__init__(name="own")
            self.dense, self.drop = k.layers.Dense(4), k.layers.Dropout(0.3)

        def call(self, x, training=None):
            y = self.drop(self.dense(x), training=training)
            self.add_loss(y[0, 0] * y[0, 0])
            return y

    source = k.Sequential([k.Input((4,)), Penalised()])
    assert _compared(source, "torch", tmp_path, drop_training=["own"]).weights == 2


def test_flips_in_a_deep_network(tmp_path):
    keras.utils.set_random_seed(0)
    source = keras.applications.MobileNetV2((64, 64, 3), alpha=0.35, weights=None, classes=10)
    assert _compared(source, "torch", tmp_path).weights == len(source.trainable_weights)


class Jumbled(nn.Module):
    """An unread dropout, a mask that is no dropout, and a uniform draw, all of one size."""

    def __init__(self):
        super().__init__()
        self.a, self.drop = nn.Linear(4, 4), nn.Dropout(0.2)

    def forward(self, x):
        self.drop(y := self.a(x))
        if self.training:
            mask = torch.bernoulli(torch.full_like(y, 0.3))
            y = torch.where(mask > 0, y.sin(), y) + torch.rand_like(y)
        return y


@pytest.mark.parametrize("target", ["torch", "keras", "torchscript"])
def test_general_random_code(tmp_path, target):
    assert _compared(Jumbled(), target, tmp_path, inputs=["x:Nx4"]).weights == 2


def test_half_precision(tmp_path):
    keras.utils.set_random_seed(0)
    half = {"dtype": "mixed_float16"}
    dense = [keras.layers.Dense(16, "relu", **half), keras.layers.Dropout(0.2, **half)]
    norm = [keras.layers.Dense(8, **half), keras.layers.BatchNormalization(**half)]
    source = keras.Sequential([keras.Input((4,)), *dense, *norm])
    assert _compared(source, "keras", tmp_path).weights == 6


_ON_ANOTHER_BACK_END = """
import keras, irconv
from keras import layers
parts = [layers.Dense(4, kernel_regularizer="l2"), layers.BatchNormalization(), layers.Dropout(0.2)]
source = keras.Sequential([keras.Input((4,)), *parts, layers.GaussianNoise(0.1), layers.Dense(2)])
print(irconv.build(source, "keras", "built", trainable=True).verification.training)
"""


@pytest.mark.parametrize("back_end", ["jax", "torch"])
def test_other_back_ends_of_keras(tmp_path, back_end):
    command = [sys.executable, "-c", _ON_ANOTHER_BACK_END]
    environment = os.environ | {"KERAS_BACKEND": back_end}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "compared=True, reason=None, weights=6" in done.stdout, done.stderr[-2000:]
