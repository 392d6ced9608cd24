"""The files that verification writes for itself leave a source's large weights where they are."""

import os

import numpy as np
import onnx
import pytest
from helpers import parse
from onnx import numpy_helper

import irconv
from irconv.frontends.onnx import OnnxFile
from irconv.verification import graph_files, graph_runtime

LAYERS = """(float[N,300] x) => (float[N,30] y)
    <float[300,301] w, float[301] b, float[301,30] v> {
    p = MatMul(x, w)  q = Add(p, b)  r = Tanh(q)  y = MatMul(r, v) }"""


def saved(folder, external=False, text=LAYERS):
    folder.mkdir()
    onnx.save(parse(text), folder / "net.onnx", save_as_external_data=external)
    return folder / "net.onnx"


@pytest.mark.parametrize("external", [False, True])
def test_large_weights_are_not_copied(external, tmp_path):
    model = OnnxFile(saved(tmp_path / "source", external)).lower()
    graph_files.save(model, path := tmp_path / "reference.onnx", ())
    assert sum(file.stat().st_size for file in tmp_path.glob("reference*")) < 300 * 301
    read = graph_files.load(path).graph.initializers
    for weight in parse(LAYERS).graph.initializer:
        got = read[weight.name].const_value.numpy()
        np.testing.assert_array_equal(got, numpy_helper.to_array(weight))


@pytest.mark.parametrize("reference", ["onnxruntime", "onnx.reference"])
@pytest.mark.parametrize("place", ["plain", "hard link", "symbolic link", "v1..2", "mödel 1"])
def test_a_source_is_verified_wherever_it_is_kept(place, reference, tmp_path, monkeypatch):
    path = saved(tmp_path / place)
    if place.endswith("link"):
        (os.link if place == "hard link" else os.symlink)(path, path := tmp_path / "link.onnx")
    if reference != "onnxruntime":
        monkeypatch.setattr(graph_runtime, "_has_exotic_ports", lambda model: True)
    result = irconv.build(path, "onnx", tmp_path / "built").verification
    assert (result.status, result.reference) == ("passed", reference)
