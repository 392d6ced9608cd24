"""With --json every failure prints JSON, and an error has fields for programs to read."""

import json
import pickle

import onnx
import pytest
from onnx_sources import CNN, model_of
from typer.testing import CliRunner

import irconv
from irconv.cli.commands import app
from irconv.driver import build

STRINGS = "(string[2] x) => (y) { y = StringConcat(x, x) }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model_of(CNN), "net.onnx")
    onnx.save(model_of(STRINGS, 20), "strings.onnx")


def failure(command):
    done = CliRunner().invoke(app, [*command.split(), "--json"])
    error = json.loads(done.stdout)["error"]
    assert error["message"].splitlines()[0] in done.stderr
    return done.exit_code, error


@pytest.mark.parametrize(
    ("command", "code", "kind"),
    [
        ("build none.onnx -t torch", 3, "SourceError"),
        ("build net.onnx -t torch --colour red", 2, "UsageError"),
        ("build net.onnx", 2, "UsageError"),
        ("build net.onnx -t torch --fix x", 2, "UsageError"),
        ("build net.onnx -t torch --signature s", 2, "UsageError"),
        ("verify net.onnx none.onnx", 3, "SourceError"),
        ("inspect none.onnx", 3, "SourceError"),
        ("diff net.onnx none.onnx", 3, "SourceError"),
        ("reduce net.onnx -t npy -o small.onnx", 2, "UsageError"),
        ("transfer none.onnx --into net.py:Net -o state.pt", 3, "SourceError"),
        ("batch none.toml", 2, "UsageError"),
        ("passes --plugin none.py", 2, "UsageError"),
        ("ops -t none", 2, "UsageError"),
    ],
)
def test_a_failure_prints_its_kind(command, code, kind):
    got, error = failure(command)
    assert (got, error["kind"]) == (code, kind)


def test_an_error_names_its_option_or_its_problems():
    assert failure("build net.onnx -t torch --tolerance -1")[1]["option"] == "tolerance"
    code, error = failure("build strings.onnx -t torch --no-verify")
    assert code == 4 and error["problems"]["StringConcat"] == ["y"]


def test_a_bug_prints_json_too(monkeypatch):
    monkeypatch.setattr(build, "compile", lambda *_: 1 / 0)
    code, error = failure("build net.onnx -t onnx --no-verify")
    assert (code, error["kind"]) == (70, "InternalError")


def test_the_fields_survive_another_process():
    error = irconv.UsageError("text", option="inputs", suggestions=[("--input", "x")])
    assert pickle.loads(pickle.dumps(error)).to_json() == error.to_json()
