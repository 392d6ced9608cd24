"""The commands of the pipeline examples, run as their files have them."""

import json
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from irconv.cli.commands import app

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def train(tmp_path, monkeypatch):
    def train(file):
        monkeypatch.setattr(sys, "argv", ["train.py", "1", file])
        runpy.run_path(str(EXAMPLES / "dvc/train.py"), run_name="__main__")

    monkeypatch.chdir(tmp_path)
    return train


def run(command):
    result = CliRunner().invoke(app, shlex.split(command.removeprefix("irconv ")))
    assert result.exit_code == 0, result.output


def test_the_dvc_stage(train):
    stage = yaml.safe_load((EXAMPLES / "dvc/dvc.yaml").read_text())["stages"]["convert"]
    train(*stage["deps"])
    run(stage["cmd"])
    report = json.loads(Path(*stage["outs"][0], "report.json").read_text())
    assert report["verification"]["status"] == "passed"


def test_the_workflow(train):
    workflow = yaml.safe_load((EXAMPLES / "github-actions/convert.yml").read_text())
    *_, building, keeping = workflow["jobs"]["convert"]["steps"]
    shutil.copy(EXAMPLES / "github-actions/models.toml", ".")
    Path("models").mkdir()
    train("models/small.onnx")
    run(building["run"])
    kept = {str(path) for name in keeping["with"]["path"].split() for path in Path(name).iterdir()}
    summaries = {"results/junit.xml", "results/summary.json"}
    assert kept == {"built/small_torch", *summaries}
