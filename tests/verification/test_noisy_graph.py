"""The copy of a graph that rounds in other ways has to load, and to stay close."""

import numpy as np
import pytest

from irconv.core.onnx_io import runtime
from irconv.verification import graph_files
from irconv.verification.noisy_graph import NoisyGraph

TEXT = """(float[4,8] x) => (y, narrow, index, half) <float[8,8] w, int64[1] k = {2}> {
    m = MatMul(x, w)  r = Relu(m)  y = Sigmoid(r)  narrow = Cast <to = 6> (m)
    v, index = TopK(narrow, k)  h = Cast <to = 10> (y)  half = Mul(h, h) }"""


@pytest.mark.parametrize("opset", [11, 21])
def test_it_moves_by_last_bits_and_only_when_asked(tidied, tmp_path, opset):
    graph_files.save(tidied(TEXT, opset), path := tmp_path / "model.onnx", ())
    feed = {"x": np.random.default_rng(0).standard_normal((4, 8), np.float32)}
    (want,) = runtime.Session(path).run(["y"], feed)
    noisy = NoisyGraph(path, has_framework=False)
    session = runtime.Session(noisy.path)
    still, moved = (session.run(["y"], feed | noisy.settings(x, True, True))[0] for x in (0, 1))
    assert np.array_equal(still, want)
    assert 0 < np.abs(moved - want).max() < 1e-5
