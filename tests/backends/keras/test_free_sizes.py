"""Where a step needs a free size, it is a stock layer or one custom layer with a telling name."""

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, build, check, feed_for, parse, run
from pytorch_code import normal
from torch import nn


class Hourglass(nn.Module):
    def __init__(self, grow):
        super().__init__()
        self.downs = nn.ModuleList(nn.Conv2d(2, 2, 3, 2, 1) for _ in range(2))
        self.ups = nn.ModuleList(nn.Conv2d(4, 2, 1) for _ in range(2))
        self.grow = grow

    def forward(self, x):
        skips = []
        for down in self.downs:
            skips.append(x)
            x = down(x)
        for up, skip in zip(self.ups, skips[::-1], strict=True):
            x = up(torch.cat([self.grow(x, *skip.shape[2:]), skip], 1))
        return x


def nearest(x, height, width):
    return F.interpolate(x, size=(height, width))


def padded(mode):
    def grow(x, height, width):
        return F.pad(x, (1, width - x.shape[3] - 1, height - x.shape[2], 0), mode)

    return grow


def compared(source, sizes, folder, **options):
    built = build(source.eval(), "keras", folder, inputs=["x:Nx2xHxW"], **options)
    run = built.runner()
    for size in sizes:
        x = normal(2, 2, *size)
        np.testing.assert_allclose(run({"x": x.numpy()})[0][0], source(x).detach(), atol=1e-5)
    return built


def test_resizing_to_each_skip_is_one_class(tmp_path):
    built = compared(Hourglass(nearest), [(9, 14), (45, 70)], tmp_path, verify=True)
    assert built.report.custom_layers == ["ResizeLike"]


def test_an_assumption_leaves_stock_layers(tmp_path):
    assumed = ["H % 4 == 0", "W % 4 == 0"]
    built = compared(Hourglass(nearest), [(8, 12)], tmp_path, assume=assumed)
    assert built.source.count("UpSampling2D") == 2
    assert "Computed" not in built.source


@pytest.mark.parametrize("mode", ["constant", "replicate"])
def test_padding_to_each_skip(mode, tmp_path):
    built = compared(Hourglass(padded(mode)), [(9, 14), (5, 2)], tmp_path)
    assert {name.rstrip("2") for name in built.report.custom_layers} == {"PadLike"}


@pytest.mark.parametrize("size", ["9, 9", "H, W"])
def test_slices_of_a_feature_map_are_a_cropping_layer(size, tmp_path):
    text = f"""(float[N, 2, {size}] x) => (float[N, 2, ?, ?] y)
    <float[2, 2, 1, 1] w, int64[1] one = {{1}}, int64[1] end = {{-2}}, int64[1] rows = {{2}},
     int64[1] columns = {{3}}, int64[1] far = {{9223372036854775807}}> {{
        a = Conv(x, w)
        b = Slice(a, one, end, rows)
        y = Slice(b, one, far, columns)
    }}"""
    assert "Cropping2D(((1, 2), (1, 0))" in check(text, "keras", tmp_path).source


def test_pointwise_convolutions_stay_convolutions(tmp_path):
    steps = " ".join(f"c{i} = Conv(r{i}, w{i}) r{i + 1} = Relu(c{i})" for i in range(16))
    weights = ", ".join(f"float[2, 2, 1, 1] w{i}" for i in range(16))
    text = f"(float[N, 2, 3, 3] r0) => (float[N, 2, 3, 3] r16) <{weights}> {{ {steps} }}"
    built = check(text, "keras", tmp_path)
    layers = keras.saving.load_model(built.folder / "model.keras").layers
    assert [type(layer).__name__ for layer in layers].count("Conv2D") == 16


def test_an_input_that_is_checked_twice_beside_a_custom_layer(tmp_path):
    text = """(float[N,2,H,W] x, float[A,2] a, float[B,2] b) => (y, z) <float[2,2,1,1] w> {
        c = Conv <strides = [2, 2]> (x, w)  s = Shape(x)  y = Resize <mode = "linear"> (c, , , s)
        z = Add(a, b) }"""
    model = parse(text)
    built = build(model, "keras", tmp_path, assume=["N == A", "N == B"])
    feed = feed_for(model)
    for got, want in zip(built.runner()(feed)[0], run(model, feed), strict=True):
        assert_close(got, want)
