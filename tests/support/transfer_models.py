"""Pairs of models for `transfer`: each as one would write it in Keras, and in PyTorch."""

import keras
import numpy as np
import torch
from keras import layers
from torch import nn
from torch.nn import functional as F


def trained(model, seed=0):
    """Seeded weights, none at its initial value."""
    rng = np.random.default_rng(seed)

    def draw(name, shape):
        scale = 0.3 if len(shape) < 2 else 1.2 / np.prod(shape) ** 0.25
        values = rng.normal(size=shape) * scale
        is_gain = len(shape) == 1 and name.endswith(("gamma", "weight", "var", "variance"))
        return np.asarray(1 + np.abs(values) if is_gain else values, np.float32)

    if isinstance(model, keras.Model):
        model.set_weights([draw(item.name, tuple(item.shape)) for item in model.weights])
        return model
    for name, item in model.state_dict().items():
        if item.is_floating_point():
            item.copy_(torch.from_numpy(draw(name, tuple(item.shape))))
    return model.eval()


def outputs(model, *arrays):
    if isinstance(model, keras.Model):
        return np.asarray(model(list(arrays) if arrays[1:] else arrays[0]))
    with torch.no_grad():
        return model.eval()(*map(torch.from_numpy, arrays)).numpy()


def keras_recurrent():
    tokens = keras.Input((7,), dtype="int32", name="tokens")
    x = layers.Embedding(20, 5, name="embed")(tokens)
    for name in ("lower", "upper"):
        x = layers.Bidirectional(layers.LSTM(4, return_sequences=True), name=name)(x)
    x = layers.GRU(8, return_sequences=True, name="gru")(x)
    return keras.Model(tokens, layers.Dense(3, name="head")(layers.GRU(8, name="last")(x)))


class TorchRecurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 3)
        self.gru = nn.GRU(8, 8, num_layers=2, batch_first=True)
        self.lstm = nn.LSTM(5, 4, num_layers=2, bidirectional=True, batch_first=True)
        self.embed = nn.Embedding(20, 5)

    def forward(self, tokens):
        _, last = self.gru(self.lstm(self.embed(tokens))[0])
        return self.head(last[-1])


def keras_transformer(heads=2):
    x = start = keras.Input((6, 8), name="x")
    y = layers.MultiHeadAttention(heads, 8 // heads, name="attention")(x, x)
    x = layers.LayerNormalization(epsilon=1e-5, name="first_norm")(x + y)
    y = layers.Dense(8, name="narrow")(layers.Dense(24, activation="gelu", name="widen")(x))
    x = layers.LayerNormalization(epsilon=1e-5, name="second_norm")(y + x)
    return keras.Model(start, x)


class TorchTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(8, 2, 24, activation="gelu", batch_first=True)

    def forward(self, x):
        return self.block(x)


def keras_cnn():
    x = image = keras.Input((10, 8, 3), name="image")
    x = layers.Conv2D(4, 3, strides=2, padding="same", use_bias=False, name="stem")(x)
    x = layers.ReLU()(layers.BatchNormalization(name="norm")(x))
    x = layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2, name="depthwise")(x)
    gate = layers.Dense(8, activation="sigmoid", name="gate")(layers.GlobalAveragePooling2D()(x))
    x = layers.Reshape((1, 1, 8))(gate) * x
    x = layers.Conv2DTranspose(2, 2, strides=2, name="up")(x)
    x = layers.BatchNormalization(name="flat_norm")(layers.Flatten()(x))
    return keras.Model(image, layers.Dense(5, name="head")(layers.Dropout(0.5)(x)))


class TorchCnn(nn.Module):
    def __init__(self, eps=1e-3, pads=(0, 1, 0, 1)):
        super().__init__()
        self.pads = pads
        self.head = nn.Linear(160, 5)
        self.flat_norm = nn.BatchNorm1d(160, eps)
        self.up = nn.ConvTranspose2d(8, 2, 2, stride=2)
        self.gate = nn.Conv2d(8, 8, 1)
        self.depthwise = nn.Conv2d(4, 8, 3, padding=1, groups=4)
        self.norm = nn.BatchNorm2d(4, eps)
        self.stem = nn.Conv2d(3, 4, 3, stride=2, bias=False)

    def forward(self, image):
        x = self.depthwise(self.norm(self.stem(F.pad(image, self.pads))).relu())
        x = self.up(x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid())
        return self.head(self.flat_norm(x.reshape(x.shape[0], -1)))
