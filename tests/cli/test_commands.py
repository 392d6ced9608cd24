"""The command, run as a user runs it."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pytest
from onnx_sources import CNN, model_of

import irconv

IRCONV = str(Path(sys.executable).with_name("irconv"))
BUILD = [IRCONV, "build", "net.onnx", "--target", "onnx"]
ENDLESS = """(float[2] x) => (y) <bool go = {1}> { y = Loop <body = g (int64 i, bool c, float[2] a)
    => (bool d, float[2] b) { d = Identity(c)  b = Sin(a) }> ("", go, x) }"""


@pytest.fixture(autouse=True)
def _beside_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model_of(CNN), "net.onnx")


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_summary_shows_names_as_they_are():
    done = run(*BUILD, "--rename", "x=[bold]a[/b]\x1b[2J")
    assert (done.returncode, done.stderr) == (0, "")
    assert r"[bold]a[/b]\x1b[2J: float32 (N, 3, 8, 8), was x" in done.stdout
    for words in ("5 ->", "largest error", "onnxruntime.InferenceSession('net_onnx/model.onnx')"):
        assert words in done.stdout


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("size=[1,", "no Python literal"),
        ("bias=false", "write True, False"),
        ("size", "equals sign"),
    ],
)
def test_an_argument_must_be_a_literal(argument, words):
    done = run(*BUILD, "--argument", argument)
    assert done.returncode == 2 and words in done.stderr


def test_a_source_whose_framework_is_missing_gets_the_install_command():
    Path("net.py").touch()
    code = "import sys; sys.modules['torch'] = None; from irconv.cli import main; main()"
    done = run(sys.executable, "-c", code, "build", "net.py:Net", "-t", "onnx", "--no-verify")
    assert done.returncode == 5 and 'pip install -e ".[torch]"' in done.stderr


def test_json_is_the_report_alone():
    done = run(*BUILD, "--json", "--no-verify", "--passes", "clean-up,layout")
    report = json.loads(done.stdout)
    assert report == json.loads(Path("net_onnx/report.json").read_text())
    assert report["verification"]["status"] == "skipped"


def test_progress_shows_on_a_terminal():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([*BUILD, "--no-verify"], stderr=theirs, env=environment) as job:
        os.close(theirs)
        shown = b""
        try:
            while chunk := os.read(ours, 4096):
                shown += chunk
        except OSError:  # how Linux says that the other end has closed
            pass
    os.close(ours)
    assert job.returncode == 0
    assert b"Starting" in shown


def test_an_error_has_its_code_and_a_traceback_only_on_request():
    Path("net.onnx").write_bytes(b"")
    done = run(*BUILD)
    assert (done.returncode, done.stdout) == (3, "")
    assert done.stderr.startswith("error: net.onnx is empty")
    assert "Traceback" in run(*BUILD, "--debug").stderr


@pytest.mark.parametrize("flags", [["--fix", "x"], ["--unheard-of"], ["--io-layout", "nhwc"]])
def test_wrong_usage(flags):
    done = run(*BUILD, *flags)
    assert done.returncode == 2
    assert flags[0] in done.stderr


def test_a_bug_names_its_pass():
    script = """from irconv import cli
from irconv.passes.manager import PASSES, Pass
PASSES["layout"] = Pass("layout", "", lambda model, goal: 1 / 0)
cli.main()"""
    done = run(sys.executable, "-c", script, *BUILD[1:], "--no-verify")
    assert done.returncode == 70
    assert "ZeroDivisionError" in done.stderr
    assert "In the pass layout" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_missing_framework_gives_the_install_command():
    script = "import sys; sys.modules['torch'] = None; from irconv import cli; cli.main()"
    done = run(sys.executable, "-c", script, "build", "net.onnx", "--target", "torch")
    assert done.returncode == 5
    assert 'pip install -e ".[torch]"' in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_build_leaves_nothing_for_long(number, tmp_path):
    onnx.save(model_of(ENDLESS), "net.onnx")
    with subprocess.Popen(BUILD, stderr=subprocess.PIPE, process_group=0) as job:
        while job.poll() is None and not list(tmp_path.glob(".*/new/provenance.json")):
            time.sleep(0.02)
        os.killpg(job.pid, number)
        assert b"Traceback" not in job.communicate()[1]
    if number == signal.SIGKILL:
        irconv.build(model_of(CNN), "onnx", "net_onnx", verify=False)
    else:
        assert job.returncode == 128 + number
    kept = ["net.onnx", "net_onnx"] if number == signal.SIGKILL else ["net.onnx"]
    assert sorted(path.name for path in tmp_path.iterdir()) == kept


def test_passes_are_listed():
    assert json.loads(run(IRCONV, "passes", "--json").stdout) == irconv.list_passes()


def test_help_imports_nothing_heavy():
    done = run(sys.executable, "-X", "importtime", IRCONV, "--help")
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "build" in done.stdout
    assert "irconv" in imported
    assert not imported & {"numpy", "onnx", "onnx_ir", "rich.console"}


def test_a_bad_literal_is_told_by_its_own_flag():
    done = run(IRCONV, "verify", "net.onnx", "net.onnx", "--other-argument", "deep=true")
    assert done.returncode == 2 and "--other-argument deep: write True" in done.stderr
