"""Runs a graph on a few inputs during an import, in a child: some graphs abort onnxruntime."""

from __future__ import annotations

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.onnx_io import saving

Feed = Mapping[str, np.ndarray]
Outcome = list[np.ndarray] | str  # the outputs, or why there are none

TIMEOUT = 120  # seconds
_MODEL, _FEEDS, _OUTCOMES = "model.onnx", "feeds.pickle", "outcomes.pickle"


def outcomes(model: ir.Model, feeds: Sequence[Feed]) -> list[Outcome]:
    """Run the model on each feed. A failed run gives its cause as text."""
    with tempfile.TemporaryDirectory(prefix="irconv-") as name:
        folder = Path(name)
        saving.save(model.clone(), folder / _MODEL)
        (folder / _FEEDS).write_bytes(pickle.dumps([dict(feed) for feed in feeds]))
        command = [sys.executable, "-P", "-m", __name__, name]
        try:
            subprocess.run(command, input=b"", capture_output=True, timeout=TIMEOUT, check=True)
        except subprocess.TimeoutExpired:
            return [f"it ran for over {TIMEOUT} s"] * len(feeds)
        except subprocess.CalledProcessError:
            return ["onnxruntime crashed"] * len(feeds)
        return pickle.loads((folder / _OUTCOMES).read_bytes())


def agree(got: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """Whether two results are equal, floats to within `tolerance` of the largest finite one."""
    if got.shape != expected.shape:
        return False
    if not dtypes.is_inexact(expected.dtype):
        return np.array_equal(got, expected)
    wide = dtypes.widest(expected.dtype)
    if expected.dtype.itemsize < 4:
        tolerance = max(tolerance, 2e-2, 8 * dtypes.epsilon(expected.dtype))
    got, expected = got.astype(wide), expected.astype(wide)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(got, expected, rtol=0, atol=tolerance * largest, equal_nan=True)


def _serve(folder: Path) -> None:
    import onnx

    from irconv.core.onnx_io.runtime import Session

    feeds: list[Feed] = pickle.loads((folder / _FEEDS).read_bytes())
    path = folder / _MODEL
    names = [value.name for value in onnx.load(path, load_external_data=False).graph.output]
    results: list[Outcome] = []
    try:
        run = Session(path).run
    except Exception:  # onnxruntime lacks a kernel
        from onnx.reference import ReferenceEvaluator

        def run(names: Sequence[str], feed: Feed) -> list[np.ndarray]:
            results = ReferenceEvaluator(onnx.load(path)).run(list(names), dict(feed))
            return list(map(np.asarray, results))

    for feed in feeds:
        try:
            results.append([np.asarray(item) for item in run(names, feed)])
        except Exception as error:
            results.append(f"{str(error).strip() or type(error).__name__}".splitlines()[0][:300])
    (folder / _OUTCOMES).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
