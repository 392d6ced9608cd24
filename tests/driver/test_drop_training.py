"""What a target cannot express is refused with flags, which then give a build that says so."""

import json
import shlex

import keras
import pytest
import tf_keras
from keras import layers
from typer.testing import CliRunner

import irconv
from irconv.cli.commands import app


def augmented():
    steps = [layers.RandomFlip(name="flip"), layers.RandomRotation(0.1, name="turn")]
    conv = layers.Conv2D(2, 3, kernel_regularizer="l2", name="my conv")
    return keras.Sequential([keras.Input((6, 6, 3)), keras.Sequential(steps, name="aug"), conv])


def test_the_printed_flags_work_and_the_folder_remembers_them(tmp_path):
    augmented().save(source := str(tmp_path / "net.keras"))
    command = ["build", source, "-t", "torch", "-o", str(tmp_path / "out"), "--trainable"]
    refused = CliRunner().invoke(app, command)
    flags = shlex.split(refused.stderr.splitlines()[-1])
    assert refused.exit_code == 4 and flags[1::2] == ["aug/flip", "aug/turn", "my conv"]
    assert CliRunner().invoke(app, command + flags).exit_code == 0
    header = (tmp_path / "out/model.py").read_text().split('"""')[1]
    assert all(name in header for name in flags[1::2]) and "regulariser" in header
    assert json.loads((tmp_path / "out/report.json").read_text())["options"]["drop_training"]
    assert irconv.verify(source, tmp_path / "out").status == "passed"


def test_a_name_covers_the_layers_inside_and_a_wrong_one_is_an_error(tmp_path):
    def build(*names, trainable=True):
        options = {"trainable": trainable, "drop_training": names, "verify": False}
        return irconv.build(augmented(), "torch", tmp_path / "out", **options)

    with pytest.raises(irconv.UnsupportedError, match=r"\n  --drop-training 'my conv'$"):
        build("aug")
    with pytest.raises(irconv.UsageError, match="Did you mean 'aug/turn'"):
        build("aug/tunr")
    with pytest.raises(irconv.UsageError, match="with --trainable"):
        build("aug", trainable=False)


def test_inspect_lists_what_would_be_refused():
    found = irconv.inspect(augmented(), "torch", trainable=True).unsupported
    assert [name for item in found for name in item.nodes] == ["aug/flip", "aug/turn", "my conv"]
    assert irconv.inspect(augmented(), "keras", trainable=True).unsupported == []


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])
def test_a_frozen_layer_has_its_regulariser_again_once_it_is_unfrozen(k, tmp_path):
    base = k.layers.Dense(3, kernel_regularizer=k.regularizers.L2(0.5), name="base")
    source = k.Sequential([k.Input((4,)), base, k.layers.Dense(2)])
    base.trainable = False
    irconv.build(source, "keras", tmp_path / "keras", trainable=True)
    built = keras.saving.load_model(tmp_path / "keras/model.keras")
    built.get_layer("base").trainable = True
    assert float(sum(built.losses)) == pytest.approx((base.get_weights()[0] ** 2).sum() / 2)
    irconv.build(source, "torch", tmp_path / "torch", trainable=True)
    assert "a regulariser, in base" in (tmp_path / "torch/model.py").read_text()


def test_a_training_step_of_the_models_own_is_refused(tmp_path):
    class Contrastive(keras.Model):
        def train_step(self, data):
            raise NotImplementedError

    x = keras.Input((4,))
    source = Contrastive(x, layers.Dropout(0.5)(layers.Dense(2)(x)), name="net")
    with pytest.raises(irconv.UnsupportedError, match="train_step of the model's own: 'net'"):
        irconv.build(source, "keras", tmp_path, trainable=True)
    irconv.build(source, "keras", tmp_path, trainable=True, drop_training=["net"])
