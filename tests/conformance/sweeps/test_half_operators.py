"""Each operator of `onnx_cases`, narrowed to 16 bits, against onnxruntime in float32."""

import contextlib
import functools

import numpy as np
import onnx
import pytest
from helpers import build, run
from onnx_cases import FAMILIES, model_of

import irconv

NAMES = ["unary", "binary", "rows", "moves", "products", "windows"]


@functools.cache
def family_and_answers(name):
    """Inputs are multiples of 1/64, which both dtypes hold. Lines with no answer are left out."""
    make, dtype = FAMILIES[f"{name}-float32"]
    family, rng, answers = make(dtype), np.random.default_rng(0), {}
    feed = {
        key: np.float32(rng.integers(9, 60, x.shape) / 64) for key, x in family.feeds[0].items()
    }
    for number in range(len(family.lines)):
        with contextlib.suppress(Exception):  # onnxruntime lacks the kernel
            answers[number] = run(model_of(family, [number]), feed)[0]
    return family, feed, answers


def faults(name, target, precision, numbers, folder):
    """Build many lines at once, and fewer where that fails."""
    family, feed, answers = family_and_answers(name)
    try:
        model = model_of(family, numbers)
        built = build(model, target, folder, io_layout="keep", precision=precision)
        if target == "onnx":
            onnx.checker.check_model(built.folder / "model.onnx", full_check=True)
        given = {x.source_name: feed[x.source_name].astype(x.dtype) for x in built.report.inputs}
        results = built.runner()(given)[0]
    except Exception as error:
        middle = len(numbers) // 2
        for part in (numbers[:middle], numbers[middle:]) if middle else ():
            yield from faults(name, target, precision, part, folder)
        if not middle and not isinstance(error, irconv.UnsupportedError):
            yield f"{family.lines[numbers[0]]}: {error!r:.300}"
        return
    for number, result in zip(numbers, results, strict=True):
        got, want = np.float64(result), np.float64(answers[number])
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        if got.shape != want.shape or not np.allclose(got, want, 0, 0.04 * scale, equal_nan=True):
            yield f"{family.lines[number]}: {got.ravel()[:4]}, expected {want.ravel()[:4]}"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("target", ["onnx", "torch", "keras", "tf"])
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_narrowed_operators(name, target, precision, tmp_path):
    found = list(faults(name, target, precision, list(family_and_answers(name)[2]), tmp_path))
    assert not found, "\n".join(found)
