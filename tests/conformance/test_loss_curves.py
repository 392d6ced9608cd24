"""Twenty steps of SGD on a trainable build give the source's loss curve, in each direction."""

import runpy

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from keras import layers
from torch import nn

import irconv

STEPS, BATCH, CLASSES, WORDS, LENGTH, WIDTH = 20, 16, 4, 12, 6, 16
RATE = 0.1


def images():
    """Channels last. A class is a pattern under noise."""
    rng = np.random.default_rng(0)
    labels = rng.integers(CLASSES, size=(STEPS, BATCH))
    patterns = rng.normal(size=(CLASSES, 1, 1, 3))
    return (patterns[labels] + rng.normal(size=(STEPS, BATCH, 8, 8, 3))).astype("f"), labels


def sentences():
    """The label of each word is the next one in the vocabulary. 0 pads."""
    ids = np.random.default_rng(0).integers(1, WORDS, size=(STEPS, BATCH, LENGTH))
    ids[:, ::2, -2:] = 0
    return ids, (ids + 1) % WORDS


def torch_cnn():
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.SiLU())

    stem = block(3, 8).requires_grad_(False)  # its BatchNorm still follows the batch
    return nn.Sequential(
        stem, block(8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, CLASSES)
    )


def keras_cnn():
    def block():
        return [layers.Conv2D(8, 3), layers.BatchNormalization(), layers.Activation("silu")]

    stem = keras.Sequential([keras.Input((8, 8, 3)), *block()], name="stem")
    stem.trainable = False  # its BatchNorm keeps its statistics
    x = keras.Input((8, 8, 3))
    y = stem(x)
    for layer in (*block(), layers.GlobalAveragePooling2D(), layers.Dense(CLASSES)):
        y = layer(y)
    return keras.Model(x, y)


class TorchTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH, padding_idx=0)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH) / 4)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.0, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.encoder(self.embed(ids) + self.positions, src_key_padding_mask=ids == 0)
        return self.head(x) / WIDTH**0.5


def keras_transformer():
    ids = keras.Input((LENGTH,), dtype="int64")
    x = layers.Embedding(WORDS, WIDTH)(ids)
    for _ in range(2):
        attended = layers.MultiHeadAttention(2, WIDTH // 2)(x, x, use_causal_mask=True)
        x = layers.LayerNormalization()(x + attended)
        x = layers.LayerNormalization()(x + layers.Dense(WIDTH)(layers.Dense(32, "gelu")(x)))
    return keras.Model(ids, layers.Dense(WORDS)(x))


def torch_curve(model, inputs, labels):
    optimiser, losses = torch.optim.SGD(model.train().parameters(), RATE), []
    for x, y in zip(map(torch.from_numpy, inputs), map(torch.from_numpy, labels), strict=True):
        optimiser.zero_grad()
        logits = model(x.movedim(-1, 1) if x.ndim == 4 else x)
        loss = F.cross_entropy(logits.flatten(0, -2), y.flatten())
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return np.array(losses)


def keras_curve(model, inputs, labels):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(RATE), loss, jit_compile=False)
    losses = []
    for x, y in zip(inputs, labels, strict=True):
        model.reset_metrics()
        losses.append(float(model.train_on_batch(x, y)))
    return np.array(losses)


def assert_same_curve(got, want):
    assert want[-3:].mean() < 0.8 * want[0], "the source does not learn, so this shows little"
    np.testing.assert_allclose(got, want, rtol=1e-3)


@pytest.mark.parametrize(
    ("make", "port", "data"),
    [(torch_cnn, "input:Nx3x8x8", images), (TorchTransformer, f"ids:Nx{LENGTH}:int64", sentences)],
)
def test_pytorch_to_keras(make, port, data, tmp_path):
    torch.manual_seed(0)
    source = make()
    irconv.build(source, "keras", tmp_path, inputs=[port], trainable=True)
    runpy.run_path(str(tmp_path / "model.py"))
    built = keras.saving.load_model(tmp_path / "model.keras")
    assert_same_curve(keras_curve(built, *data()), torch_curve(source, *data()))


@pytest.mark.parametrize(("make", "data"), [(keras_cnn, images), (keras_transformer, sentences)])
def test_keras_to_pytorch(make, data, tmp_path):
    keras.utils.set_random_seed(0)
    source = make()
    irconv.build(source, "torch", tmp_path, trainable=True)
    built = runpy.run_path(str(tmp_path / "model.py"))["load"]()
    assert_same_curve(torch_curve(built, *data()), keras_curve(source, *data()))
