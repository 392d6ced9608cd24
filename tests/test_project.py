"""The project as it reaches a user: the package, the demo and the generated page."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import onnx
import pytest
from onnx_sources import CNN, model_of

import irconv

ROOT = Path(__file__).parents[1]
FOLDERS = ("irconv", "backends", "frontends", "passes")
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_package_folder_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent for name in FOLDERS for path in (ROOT / name).rglob("*.py")}
    dotted = (".".join(folder.relative_to(ROOT).parts) for folder in folders)
    assert set(listed) == {
        name if name.startswith("irconv") else f"irconv.{name}" for name in dotted
    }


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_builds_outside_the_checkout(form, tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site"
    for name in FOLDERS:
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    if form == "wheel":
        run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, clone)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for words in (
            ["init"],
            ["add", "."],
            ["commit", "--no-verify", "--no-gpg-sign", "-m", "all"],
        ):
            run(*git, *words)
        package = f"git+{clone.as_uri()}"
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, package)
    shutil.rmtree(clone)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "irconv"}
    assert (site / "irconv/report.schema.json").is_file()

    # Without site.py, the editable install of the checkout cannot stand in for a missing file.
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *libraries])}
    onnx.save(model_of(CNN), tmp_path / "net.onnx")
    command = [
        sys.executable,
        "-S",
        site / "bin/irconv",
        "build",
        "net.onnx",
        "-t",
        "onnx",
        "--json",
        "--html=page.html",
    ]
    report = json.loads(run(*command, cwd=tmp_path, env=environment))
    assert report["verification"]["status"] == "passed"
    assert "<style>\n:root" in (tmp_path / "page.html").read_text()


def test_the_demo_keeps_its_accuracy(tmp_path):
    lines = run(sys.executable, ROOT / "examples/digits.py", tmp_path).splitlines()
    accuracies = {line.split()[0]: float(line.split()[2].rstrip("%")) for line in lines}
    assert accuracies == dict.fromkeys(["source", "torch", "keras", "tf"], accuracies["source"])
    assert accuracies["source"] > 95


def test_fine_tuning_in_pytorch_improves_the_keras_model(tmp_path):
    lines = run(sys.executable, ROOT / "examples/fine_tune.py", tmp_path).splitlines()
    before, after = (float(line.split()[2].rstrip("%")) for line in lines)
    assert before < 60 and after > 90


def test_the_operators_page_is_current():
    generator = runpy.run_path(str(ROOT / "docs/generate_operators.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run `make docs`"


def test_the_operator_list_agrees_with_builds(tmp_path):
    operators = irconv.list_ops("torch")
    statuses = [
        operators[name]["torch"]["status"] for name in ("Relu", "ReduceLogSum", "StringConcat")
    ]
    assert statuses == ["native", "decomposed", "missing"]
    supported = "(float[2] x) => (y) { r = Relu(x)  y = ReduceLogSum(r) }"
    irconv.build(model_of(supported), "torch", tmp_path / "built", verify=False)
    refused = model_of("(string[2] x) => (y) { y = StringConcat(x, x) }", 20)
    with pytest.raises(irconv.UnsupportedError, match="StringConcat"):
        irconv.build(refused, "torch", tmp_path / "built", verify=False)
