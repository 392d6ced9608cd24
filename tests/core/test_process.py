"""A call leaves its caller's process as it was, also while other threads are at work."""

import logging
import os
import random
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Built, assert_close, parse

import irconv
from irconv.core.host import silence
from irconv.driver import build, context
from irconv.options import Options

MEDDLING = """
import logging, os, random, sys, warnings
import numpy, torch

random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
os.environ["MEDDLED"] = "1"
sys.path.append("elsewhere")
warnings.simplefilter("error", ImportWarning)
logging.root.setLevel(logging.DEBUG)
numpy.seterr(under="warn")
torch.set_grad_enabled(False)
torch.set_float32_matmul_precision("high")
torch.backends.cudnn.benchmark = True

def make():
    raise KeyError("no model")
"""
SCALED = """
import torch
from settings import SCALE

class Net(torch.nn.Module):
    def forward(self, x):
        return x * SCALE
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def state():
    _, numbers, position, *_ = np.random.get_state()
    return {
        "random": (random.getstate(), numbers.tolist(), position, torch.get_rng_state().tolist()),
        "environment": dict(os.environ),
        "path": [entry for entry in sys.path if "site-packages" not in entry],
        "streams": (sys.stdout, sys.stderr),
        "warnings": list(warnings.filters),
        "logging": (logging.root.level, logging.root.manager.disable, list(logging.root.handlers)),
        "numpy": np.geterr(),
        "torch": (torch.is_grad_enabled(), torch.get_float32_matmul_precision()),
        "backends": (torch.backends.cudnn.benchmark, torch.backends.mkldnn.enabled),
        "compiling": torch.compiler.is_compiling(),
    }


def test_what_a_users_file_changes_is_undone_even_after_a_failure():
    Path("net.py").write_text(MEDDLING)
    before = state()
    with pytest.raises(irconv.SourceError, match="no model"):
        irconv.build("net.py:make", "onnx", inputs=["x:Nx4"])
    assert state() == before


def test_builds_in_two_threads_are_right_and_change_nothing():
    sources, x = [torch.nn.Linear(4, 4) for _ in range(2)], torch.randn(3, 4)
    before = state()

    def build(i):
        return irconv.build(sources[i], "torchscript", f"{i}", inputs=["input:Nx4"], verify=False)

    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(build, range(2)))
    assert state() == before
    for source, report in zip(sources, reports, strict=True):
        (got,), _ = Built(report).runner()({"input": x.numpy()})
        assert_close(got, source(x).detach().numpy())


def test_numbers_that_another_thread_draws_during_a_build_are_not_drawn_again():
    drawn = []

    def draw(step):
        thread = threading.Thread(target=lambda: drawn.append(random.random()))
        thread.start()
        thread.join()

    options = Options(target="onnx", verify=False)
    with context.reporting_to(draw):
        build.run(parse("(float[2] x) => (y) { y = Neg(x) }"), options)
    assert drawn and random.random() not in drawn


def test_silence_is_for_one_thread(capsys):
    def speak(word):
        print(word)
        warnings.warn(word, stacklevel=1)

    with warnings.catch_warnings(record=True, action="always") as caught, silence.this_thread():
        speak("framework")
        thread = threading.Thread(target=speak, args=["caller"])
        thread.start()
        thread.join()
    assert capsys.readouterr().out == "caller\n"
    assert [str(item.message) for item in caught] == ["caller"]


def test_a_model_does_not_get_the_modules_beside_an_earlier_one():
    for scale in (2, 3):
        (folder := Path(f"times{scale}")).mkdir()
        (folder / "net.py").write_text(SCALED)
        (folder / "settings.py").write_text(f"SCALE = {scale}")
        report = irconv.build(f"{folder}/net.py:Net", "onnx", inputs=["x:1"], verify=False)
        assert Built(report).runner()({"x": np.float32([1])})[0] == [scale]
        assert "settings" not in sys.modules
