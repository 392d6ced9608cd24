"""A trainable build is verified in training mode, and each fault is caught and named."""

import json
import random
import shutil

import helpers
import keras
import numpy as np
import pytest
import torch
from keras import layers
from torch import nn

import irconv
from irconv import backends
from irconv.cli import display
from irconv.core.interfaces.target import Emitted
from irconv.driver.built_folder import Folder
from irconv.driver.load import Importer
from irconv.options import SourceOptions
from irconv.verification import Settings, Verifier

_OPTIONS = {"inputs": ["ids:Nx5:int64"], "trainable": True}
_UNCHECKED = {"trainable": True, "verify": False}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(400, 6, padding_idx=17)
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.conv, self.norm = nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6, momentum=0.2)
        self.drop, self.gate = nn.Dropout(0.25), nn.Linear(6, 6, bias=False)
        self.head = nn.Linear(6, 400, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.frozen(self.embed(ids))
        y = self.drop(self.norm(self.conv(x.transpose(1, 2)))).transpose(1, 2)
        if self.training:
            y = y / 0.9 * torch.floor(0.9 + torch.rand(y.shape[0], 1, 1))
        return self.head(y + self.gate(x.detach()))


def _keras_net():
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((4, 4, 3)),
            layers.RandomFlip("horizontal"),
            layers.Conv2D(4, 1, kernel_regularizer=keras.regularizers.L2(1e-4), name="conv"),
            layers.BatchNormalization(momentum=0.999, name="statistics"),
            layers.Dropout(0.3, seed=1, name="drop"),
            layers.Dense(3, trainable=False, name="fixed"),
            layers.GaussianNoise(0.1),
            layers.Dense(2, kernel_constraint=keras.constraints.MaxNorm(3), name="last"),
            layers.Softmax(),
        ]
    )


@pytest.fixture(scope="module")
def in_torch(tmp_path_factory):
    source, folder = Net(), tmp_path_factory.mktemp("torch") / "built"
    return source, irconv.build(source, "torch", folder, **_OPTIONS)


@pytest.fixture(scope="module")
def in_keras(tmp_path_factory):
    source, folder = _keras_net(), tmp_path_factory.mktemp("keras") / "built"
    return source, irconv.build(source, "keras", folder, trainable=True)


def _edited(report, folder, old, new):
    shutil.copytree(report.folder, folder := folder / "edited")
    text = (folder / "model.py").read_text()
    assert old in text, text
    (folder / "model.py").write_text(text.replace(old, new))
    return folder


def _failure(built, folder, old, new):
    source, report = built
    with pytest.raises(irconv.VerificationError) as caught:
        irconv.verify(source, _edited(report, folder, old, new))
    assert "matches the source in inference, but not in training" in str(caught.value)
    assert not caught.value.report.training.compared
    assert caught.value.report.divergence is None
    return str(caught.value)


def test_the_report_and_the_summary_say_what_was_compared(in_torch, capsys):
    _, report = in_torch
    stored = json.loads((report.folder / "report.json").read_text())["verification"]["training"]
    assert (stored["compared"], stored["reason"], stored["weights"]) == (True, None, 6)
    assert stored["max_error"] < 1e-4
    display.summary(report, None, None)
    assert "matches the source in the gradients of 6 weights" in capsys.readouterr().out


_UNTIED = "model.head.weight = nn.Parameter(model.embed.weight.detach().clone())"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("x.detach()", "x", ["The gradient of 'embed.weight': got", "expected"]),
        (", padding_idx=17", "", ["The gradient of 'embed.weight'", "at [17, "]),
        ("Dropout(0.25)", "Dropout(0.2)", ["got dropout at a rate of 0.2 ", "of 0.25", "'drop'"]),
        ("nn.Dropout(", "nn.Dropout1d(", ["with 48 independent draws in 'drop'", "with 240"]),
        ("momentum=0.2", "momentum=0.1", ["'norm.running_mean'", "momentum"]),
        ("requires_grad_(False)", "requires_grad_(True)", ["'frozen.weight': got one that trains"]),
        ("return model.eval()", f"{_UNTIED}\n    return model.eval()", ["'head.weight'"]),
        ("DropPath(0.1)", "DropPath(0.15)", ["got dropout at a rate of 0.15", "of less than"]),
    ],
    ids=["detach", "padding", "rate", "spatial", "momentum", "frozen", "tied", "spelled rate"],
)
class TestFaultsInPyTorch:
    @pytest.fixture(scope="class")
    @staticmethod
    def verifier(in_torch):
        """Importing the source for each fault would take most of the time."""
        target, options = backends.target("torch"), SourceOptions(**_OPTIONS)
        importer = Importer(in_torch[0], options, target)
        with Verifier(target, Settings(), is_edited=True) as verifier:
            verifier.set_reference(importer.enter(), importer.original)
            yield verifier

    def test_it_is_named(self, verifier, in_torch, tmp_path, old, new, words):
        folder = Folder(_edited(in_torch[1], tmp_path, old, new))
        emitted = Emitted(folder.inputs, folder.outputs, weights=folder.origins, is_trainable=True)
        result = verifier.check_files(folder.path, emitted)
        assert result.status == "failed"
        assert all(word in result.message for word in words), result.message


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("L2(0.0001)", "L2(0.0)", ["model.losses by 'conv/kernel'", "regulariser"]),
        ("max_value=3", "max_value=4", ["constraint on 'last/kernel'"]),
        ("momentum=0.999", "momentum=0.9995", ["'statistics/moving_mean'"]),
        ('"horizontal"', '"vertical"', ["got RandomFlip(mode='vertical')"]),
    ],
    ids=["regulariser", "constraint", "slow momentum", "augmentation"],
)
def test_a_fault_in_keras_is_named(in_keras, tmp_path, old, new, words):
    message = _failure(in_keras, tmp_path, old, new)
    assert all(word in message for word in words), message


def test_a_gradient_that_is_nan_on_zeros_alone_is_caught(tmp_path):
    source = nn.Sequential(nn.Linear(4, 4, bias=False))
    built = (
        source,
        irconv.build(source, "torch", tmp_path / "a", inputs=["input:Nx4"], **_UNCHECKED),
    )
    hook = "lambda layer, x, y: y + 0 * y.square().sum(1, keepdim=True).sqrt()"
    edit = f"next(model.children()).register_forward_hook({hook})\n    return model.eval()"
    message = _failure(built, tmp_path, "return model.eval()", edit)
    assert "'0.weight': got NaN or infinity" in message and "a sample of zeros" in message


def test_other_frameworks_agree_and_the_source_is_left_alone(tmp_path):
    """The bias before the BatchNorm has no gradient, and the two variances differ by n - 1."""
    source = _keras_net()
    before = [x.numpy() for x in source.variables], random.getstate(), source.layers[1].get_config()
    flip = source.layers[0].name
    dropped = {"drop_training": [flip, "conv", "last"], "trainable": True}
    result = irconv.build(source, "torch", tmp_path / "a", **dropped).verification
    assert (result.training.compared, result.training.weights) == (True, 6)
    assert not [note for note in result.notes if "training" in note]
    assert all(map(np.array_equal, before[0], source.variables))
    assert (random.getstate(), source.layers[1].get_config()) == before[1:]
    assert source.layers[1].kernel.regularizer is not None
    assert "call" not in vars(source.layers[0])
    noisy = [source(np.ones((8, 4, 4, 3)), training=True) for _ in range(2)]
    assert not np.array_equal(*noisy)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Adversary(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.drop = nn.Linear(4, 4), nn.Dropout(0.5)

    def forward(self, x, reverse=Reversed.apply):
        return self.drop(reverse(self.a(x)))


def test_what_was_dropped_is_switched_off_and_the_rest_is_still_checked(tmp_path):
    source, options = Adversary(), {"inputs": ["x:Nx4"], "drop_training": ["Adversary"]}
    state = torch.get_rng_state()
    report = irconv.build(source, "torch", tmp_path / "a", trainable=True, **options)
    assert report.verification.training.compared and torch.equal(state, torch.get_rng_state())
    assert "rate of 0.4" in _failure((source, report), tmp_path, "Dropout(0.5)", "Dropout(0.4)")
    source.eval()(x := torch.ones(1, 4, requires_grad=True)).sum().backward()
    assert torch.allclose(x.grad, -source.a.weight.sum(0))


def test_a_folder_of_an_earlier_version_still_verifies(in_keras, tmp_path):
    source, report = in_keras
    shutil.copytree(report.folder, folder := tmp_path / "old")
    stored = json.loads((folder / "provenance.json").read_text())
    del stored["dropped"], stored["recipe"]["drop_training"]
    for origin in stored["weights"].values():
        del origin["is_frozen"], origin["regularizer"], origin["constraint"]
    (folder / "provenance.json").write_text(json.dumps(stored))
    result = irconv.verify(source, folder)
    assert result.status == "passed" and not result.training.compared
    assert "earlier irconv" in result.training.reason


_GRAPH = "(float[N, 4] x) => (float[N, 3] y) <float[4, 3] weight> {{ z = MatMul(x, weight) {} }}"


@pytest.mark.parametrize(
    ("target", "reason"), [("torch", "an ONNX source has"), ("onnx", "the onnx target has")]
)
def test_the_summary_says_when_gradients_were_not_compared(tmp_path, capsys, target, reason):
    source = helpers.parse(_GRAPH.format("y = Tanh(z)"))
    display.summary(irconv.build(source, target, tmp_path / "a", trainable=True), None, None)
    assert f"gradients were not compared: {reason} no training mode" in capsys.readouterr().out


def test_without_a_reference_gradients_must_still_be_finite(tmp_path):
    source = helpers.parse(_GRAPH.format("a = Abs(z) b = Sub(a, z) y = Sqrt(b)"))
    with pytest.raises(irconv.VerificationError, match=r"'\S*weight' holds NaN") as caught:
        irconv.build(source, "torch", tmp_path / "a", trainable=True)
    assert caught.value.report.verification.blame.stage == "unknown"
    assert "--skip-pass" not in str(caught.value)
