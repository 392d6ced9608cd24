"""The generated source of typical models, so that a change shows what it does to them.

`make snapshots` writes the files anew. Read their diff before you commit it.
"""

import os
from pathlib import Path

import keras
import pytest
import pytorch_networks as networks
import torch
import torch.nn.functional as F
from helpers import build, parse
from keras import layers
from onnx_sources import CNN, model_of
from torch import nn


class DecoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.RMSNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (2, 4)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


def decoder():
    return nn.Sequential(nn.Embedding(20, 8), DecoderLayer(), DecoderLayer(), nn.Linear(8, 20))


def unet():
    def block(x, filters):
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding="same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        return x

    image = keras.Input((None, None, 1), name="image")
    skip = block(image, 4)
    low = block(layers.MaxPooling2D()(skip), 8)
    joined = layers.Concatenate()([layers.Conv2DTranspose(4, 2, 2)(low), skip])
    return keras.Model(image, layers.Conv2D(2, 1, name="mask")(block(joined, 4)), name="unet")


def text_classifier():
    ids = keras.Input((None,), dtype="int32", name="ids")
    x = layers.Bidirectional(layers.LSTM(4, return_sequences=True))(layers.Embedding(20, 8)(ids))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    pooled = layers.GlobalAveragePooling1D()(x)
    return keras.Model(ids, layers.Dense(3, "softmax", name="topic")(pooled), name="classifier")


def fine_tuning():
    steps = [layers.SeparableConv2D(4, 3), layers.BatchNormalization(), layers.ReLU(6)]
    base = keras.Sequential([keras.Input((8, 8, 3)), *steps], name="base")
    base.trainable = False
    head = [layers.SpatialDropout2D(0.2), layers.Flatten(), layers.Dense(2, name="head")]
    return keras.Sequential([keras.Input((8, 8, 3), name="image"), base, *head], name="tuned")


def loop():
    return parse("""(float[N,4] x, int64 count) => (y) <float[4,4] w, bool go = {1}> {
        y = Loop(count, go, x) <body = step (int64 i, bool on, float[N,4] h) => (still, next) {
            still = Identity(on)  mixed = MatMul(h, w)  next = Tanh(mixed) }> }""")


def upsampler():
    return parse("""(float[N,3,H,W] x) => (y)
        <float[4,3,3,3] w, float[12,4,3,3] v, float[4] scales = {1, 1, 2, 2}> {
        a = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)  b = LeakyRelu(a)
        c = Resize<mode = "linear">(b, , scales)  d = Conv<pads = [1, 1, 1, 1]>(c, v)
        y = DepthToSpace<blocksize = 2>(d) }""")


IMAGES, IDS = {"inputs": ["x:Nx3x16x16"]}, {"inputs": ["ids:Nx6:int64"]}
TRAINABLE = {"trainable": True}
CASES = {  # a function that makes the source, the options, and the targets
    "resnet": (networks.ResNet, IMAGES, ["torch", "keras"]),
    "resnet_trainable": (networks.ResNet, IMAGES | TRAINABLE, ["torch"]),
    "encoder": (networks.Encoder, IDS, ["keras"]),
    "encoder_trainable": (networks.Encoder, IDS | TRAINABLE, ["torch"]),
    "siamese": (networks.Siamese, IMAGES, ["torch"]),
    "recurrent": (networks.Stock, {"inputs": ["x:Nx5x8"]}, ["torch"]),
    "decoder": (decoder, {"inputs": ["input:NxL:int64"]}, ["torch", "keras"]),
    "unet": (unet, {}, ["torch", "keras"]),
    "text_classifier": (text_classifier, {}, ["torch", "keras"]),
    "fine_tuning": (fine_tuning, TRAINABLE, ["torch", "keras"]),
    "loop": (loop, {}, ["torch", "keras"]),
    "upsampler": (upsampler, {}, ["torch", "keras"]),
    "cnn": (lambda: model_of(CNN), {}, ["gluon"]),
}


@pytest.mark.parametrize(
    ("name", "target"), [(name, target) for name, case in CASES.items() for target in case[2]]
)
def test_the_source_is_as_it_was(name, target, tmp_path):
    keras.utils.clear_session(free_memory=False)  # layers are numbered from 0 again
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    make, options, _ = CASES[name]
    source = make()
    source = networks.seeded(source) if isinstance(source, nn.Module) else source
    text = build(source, target, tmp_path, **options).source
    snapshot = Path(__file__).with_name(f"{name}.{target}.txt")
    if os.environ.get("IRCONV_WRITE_SNAPSHOTS"):
        snapshot.write_text(text)
    assert text == snapshot.read_text(), "run `make snapshots` if this change is intended"
