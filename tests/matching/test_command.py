"""The command, its mapping file and its refusals."""

import json

import keras
import numpy as np
import onnx
import pytest
from helpers import assert_close, feed_for, parse, run
from typer.testing import CliRunner

import irconv
from irconv.cli.commands import app

NET = """
import keras

def make(width, activation="relu"):
    x = keras.Input((4,))
    left, right = (keras.layers.Dense(width, activation, False, name=n) for n in ("left", "right"))
    return keras.Model(x, left(x) + right(x))

def spectral():
    from torch import nn
    return nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))

def nothing():
    return 3
"""
SOURCE = parse("""(float[2,4] x) => (y) <float[4,3] one, float[4,3] two> {
    a = MatMul(x, one)  b = Relu(a)  c = MatMul(x, two)  d = Relu(c)  y = Add(b, d) }""")
USUAL = {"--into": "net.py:make", "--into-argument": "width=3", "-o": "net.weights.h5"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)
    (tmp_path / "map.toml").write_text('[weights]\n"left/kernel" = "two"\n')
    onnx.save(SOURCE, tmp_path / "model.onnx")
    return tmp_path


def command(*more, **changes):
    flags = [word for flag, text in (USUAL | changes).items() if text for word in (flag, text)]
    return CliRunner().invoke(app, ["transfer", "model.onnx", *flags, *more])


def test_an_ambiguity_is_refused_with_the_lines_that_settle_it(folder):
    refused = command()
    assert refused.exit_code == 2 and not (folder / "net.weights.h5").exists()
    (folder / "map.toml").write_text(refused.stderr[refused.stderr.index("[weights]") :])
    done = command("--mapping", "map.toml")
    assert done.exit_code == 0, done.stderr
    assert "left/kernel" in done.stdout and "nothing, on either side" in done.stdout


def test_a_mapping_as_windows_saves_it_decides(folder):
    (folder / "map.toml").write_bytes(b'\xef\xbb\xbf[weights]\r\n"left/kernel" = "two"\r\n')
    report = json.loads(command("--mapping", "map.toml", "--json").stdout)
    assert (report["status"], report["file"]) == ("passed", "net.weights.h5")
    exec(NET, code := {})
    (model := code["make"](3)).load_weights("net.weights.h5")
    stored = {item.name: onnx.numpy_helper.to_array(item) for item in SOURCE.graph.initializer}
    assert np.array_equal(keras.ops.convert_to_numpy(model.get_layer("left").kernel), stored["two"])


def test_a_difference_is_in_the_json_too():
    done = command("--mapping", "map.toml", "--json", "--into-argument", "activation=tanh")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["status"], report["file"]) == (1, "failed", None)
    assert report["differences"][0]["setting"] == "activation"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("left/kernel: two", "is not TOML"),
        ('"left/kernel" = "two"', "must hold one table, [weights]"),
        ('[weights]\n"left/kernel" = 2', "must be the name of a weight"),
        ('[weights]\nleft.kernel = "two"', "no weight 'left.kernel'. Nearest: 'left/kernel'"),
        ('[weights]\n"left/kernel" = "twos"', "the source has no weight 'twos'"),
        ('[weights]\n"left/kernel" = "two"\n"right/kernel" = "two"', "each once"),
    ],
)
def test_a_bad_mapping(text, words, folder):
    (folder / "map.toml").write_text(text)
    done = command("--mapping", "map.toml")
    assert done.exit_code == 2 and words in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        ({"-o": "model.onnx"}, 2, "is the source"),
        ({"-o": "state.pt"}, 2, "*.weights.h5"),
        ({"-o": "nowhere/net.weights.h5"}, 2, "there is no folder"),
        ({"--into": "net.py"}, 2, "as in net.py:Net"),
        ({"--into": "net.py:mike"}, 2, "It defines: make"),
        ({"--into-argument": "width=true"}, 2, "--into-argument width: write True"),
        ({"--plugin": "none.py"}, 2, "--plugin: there is no file"),
        ({"--into-argument": None}, 2, "Give each argument as --into-argument"),
        ({"--into": "net.py:nothing", "--into-argument": None}, 2, "not int"),
        ({"--into": "net.py:spectral", "--into-argument": None, "-o": "w.pt"}, 4, "computes"),
    ],
)
def test_a_refusal_changes_no_file(changes, code, words, folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    done = command(**changes)
    assert done.exit_code == code and words in done.stderr, done.stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_plugin_defines_an_operator_of_the_source(folder):
    (folder / "plugin.py").write_text(
        "def register(plugin):\n"
        "    plugin.decomposition('acme.Squash')(lambda b, node, x: b.Tanh(x))\n"
    )
    source = parse("(float[2,4] x) => (y) <float[4,3] w> { a = MatMul(x, w)  y = Tanh(a) }")
    feed = feed_for(source)
    (want,) = run(source, feed)
    source.graph.node[-1].op_type, source.graph.node[-1].domain = "Squash", "acme"
    source.opset_import.add(domain="acme", version=1)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "tanh", False)])
    report = irconv.transfer(source, model, plugins=["plugin.py"])
    assert_close(np.asarray(model(feed["x"])), want)
    assert any("acme.Squash" in note for note in report.notes)
