"""Runs the recipes of docs/sources.md as the page gives them, on small models."""

import json
import re
import runpy
import shlex
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from typer.testing import CliRunner

import irconv
from irconv.cli.commands import app

v1 = tf.compat.v1
PAGE = (Path(__file__).parents[1] / "docs/sources.md").read_text()
SHELL = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.S)).replace("\\\n", "")
COMMANDS = [shlex.split(line) for line in SHELL.splitlines()]
VIEWS = ["l_cc", "r_cc", "l_mlo", "r_mlo"]
NET = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, 2, bias=False), nn.BatchNorm2d(4), nn.ReLU())
        self.largest, self.mean = nn.AdaptiveMaxPool2d(1), nn.AdaptiveAvgPool2d(1)
        self.head = nn.Sequential(
            nn.Flatten(), nn.BatchNorm1d(8), nn.Dropout(0.25), nn.Linear(8, classes)
        )

    def forward(self, x):
        x = self.body(x)
        return self.head(torch.cat([self.largest(x), self.mean(x)], 1))
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)  # a command sets its own
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def net():
    Path("net.py").write_text(NET)
    net = runpy.run_path("net.py")["Net"](5)
    net(torch.randn(4, 3, 8, 8))  # moves BatchNorm's statistics
    torch.save({"model": net.state_dict(), "epoch": 1}, "net.pt")
    return net


def run_recipe(folder):
    """Run the page's command that writes the folder, and give its report."""
    (words,) = [words for words in COMMANDS if words[words.index("-o") + 1] == folder]
    result = CliRunner().invoke(app, words[1:])
    assert result.exit_code == 0, result.output
    report = json.loads(Path(folder, "report.json").read_text())
    assert report["verification"]["status"] == "passed"
    assert report["verification"]["framework"] or report["target"] == "npy"
    return report


def save_checkpoint(prefix, build):
    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)
        scores = build()
        labels = v1.placeholder(tf.float32, scores.shape, "labels")
        loss = tf.reduce_mean(tf.square(scores - labels))
        v1.train.MomentumOptimizer(0.1, 0.9).minimize(loss, v1.train.get_or_create_global_step())
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, prefix)


def layer_kinds(folder):
    return [
        type(layer).__name__ for layer in keras.saving.load_model(f"{folder}/model.keras").layers
    ]


def test_the_page_has_no_command_that_is_not_run():
    here = Path(__file__).read_text()
    assert all(f'run_recipe("{words[words.index("-o") + 1]}")' in here for words in COMMANDS)


def test_keras_2_to_pytorch_and_torchscript():
    layers = tf_keras.layers
    model = tf_keras.Sequential(
        [
            tf_keras.Input((8, 8, 1)),
            layers.Conv2D(4, 3, strides=2, padding="same"),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.UpSampling2D(),
            layers.Conv2D(1, 3, padding="same"),
        ]
    )
    model.save("deeppet.h5")
    run_recipe("deeppet")
    assert "nn.BatchNorm2d" in Path("deeppet/model.py").read_text()
    run_recipe("deeppet_cpp")
    x = torch.randn(2, 1, 8, 8)
    got = torch.jit.load("deeppet_cpp/model.pt")(x).detach().permute(0, 2, 3, 1)
    np.testing.assert_allclose(got, model(x.permute(0, 2, 3, 1).numpy()), atol=1e-5)


def test_a_training_checkpoint_to_npy_and_keras():
    def build():
        x = v1.placeholder(tf.float32, (None, 9, 9, 3), "image")
        kernel = v1.get_variable("aspp/depthwise_weights", (3, 3, 3, 1))
        x = v1.nn.depthwise_conv2d(x, kernel, [1] * 4, "SAME", rate=[2, 2])
        settings = [
            v1.get_variable(f"aspp/BatchNorm/{name}", initializer=tf.ones(3), trainable=index < 2)
            for index, name in enumerate(["gamma", "beta", "moving_mean", "moving_variance"])
        ]
        x = tf.nn.relu(v1.nn.fused_batch_norm(x, *settings, is_training=False)[0])
        return tf.nn.conv2d(
            x, v1.get_variable("head/weights", (1, 1, 3, 2)), 1, "SAME", name="logits"
        )

    save_checkpoint("deeplab/model.ckpt", build)
    run_recipe("deeplab_weights")
    assert len(list(Path("deeplab_weights/weights").iterdir())) == 6
    stored = tf.train.load_variable("deeplab/model.ckpt", "head/weights")
    np.testing.assert_array_equal(np.load("deeplab_weights/weights/head.weights.npy"), stored)
    run_recipe("deeplab_keras")
    assert {"DepthwiseConv2D", "BatchNormalization", "Conv2D"} <= set(layer_kinds("deeplab_keras"))


def test_pytorch_to_channels_last_keras(net):
    assert run_recipe("net_keras")["inputs"][0]["shape"] == ["N", 64, 64, 3]
    (code,) = re.findall(r"```python\n(irconv\.build.*?)```", PAGE, re.S)
    exec(code, {"irconv": irconv, "net": net})
    assert layer_kinds("live_keras") == layer_kinds("net_keras")
    assert net.training


def test_pytorch_to_a_frozen_graph(net):
    assert run_recipe("net_frozen")["inputs"][0]["shape"] == ["N", 64, 64, 3]
    graph = v1.GraphDef.FromString(Path("net_frozen/model.pb").read_bytes())
    assert {"image", "output"} <= {node.name for node in graph.node}
    assert "Transpose" not in {node.op for node in graph.node}


def test_four_views_to_pytorch():
    def build():
        keep, noise = (v1.placeholder(tf.float32, (), name) for name in ("keep_prob", "noise_std"))
        towers = []
        for view in VIEWS:
            x = v1.placeholder(tf.float32, (None, 8, 8, 1), view)
            x += tf.random.normal(tf.shape(x), stddev=noise)
            with v1.variable_scope(view[2:], reuse=v1.AUTO_REUSE):
                x = tf.nn.conv2d(x, v1.get_variable("weights", (3, 3, 1, 2)), 1, "VALID")
            towers.append(tf.reduce_mean(tf.nn.relu(x), (1, 2)))
        x = v1.nn.dropout(tf.concat(towers, 1), keep_prob=keep)
        return tf.nn.softmax(x @ v1.get_variable("head/weights", (8, 3)), name="probabilities")

    save_checkpoint("views/model.ckpt", build)
    assert [port["name"] for port in run_recipe("views_torch")["inputs"]] == VIEWS
    net = runpy.run_path("views_torch/model.py")["load"]()
    assert sum(weight.numel() for weight in net.parameters()) == 2 * 18 + 24
    views = torch.randn(4, 2, 1, 8, 8)
    assert torch.equal(net(*views), net(*views))
