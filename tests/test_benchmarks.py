"""The benchmarks' models and instruments. Nothing here is timed."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from onnx_sources import CNN, model_of

from benchmarks import conversion, floor, networks, pairs


@pytest.mark.parametrize(
    ("network", "published"),
    [(networks.ResNet50, 25_557_032), (networks.VisionTransformer, 86_567_656)],
)
def test_a_network_has_its_published_size(network, published):
    with torch.device("meta"):
        assert sum(weight.numel() for weight in network().parameters()) == published


def test_the_floor_writes_every_weight(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model := model_of(CNN), "net.onnx")
    floor.main("net.onnx", "torch")
    np.testing.assert_equal(
        safetensors.numpy.load_file("weights.safetensors"),
        {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer},
    )


def test_a_ratio_is_the_median_of_the_rounds():
    assert pairs.cells([(1, 2), (30, 10), (8, 4)], digits=1) == ["8.0", "4.0", "2.00"]


def test_a_failed_build_ends_the_run_with_its_message():
    with pytest.raises(SystemExit, match="no such model"):
        conversion.cost(sys.executable, "-c", "raise SystemExit('no such ' + 'model')")


def test_a_choice_that_selects_nothing_is_refused():
    command = [sys.executable, "-m", "benchmarks", "conversion", "--target", "keras"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "no benchmark has" in done.stderr
