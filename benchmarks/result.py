"""The time of a built model, against the hand-written one that it came from."""

from __future__ import annotations

import runpy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import irconv
from benchmarks import pairs
from benchmarks.models import KERAS_MODELS, SIDE, TORCH_MODELS, keras_model, onnx_file, torch_model

MODELS = {"torch": TORCH_MODELS, "keras": KERAS_MODELS, "tf": KERAS_MODELS}
HEADINGS = ("model", "target", "built, ms", "hand-written, ms", "time ratio")
WARM_UP, ROUNDS = 3, 15
TOLERANCE = 1e-3  # of the largest output

Call = Callable[[], Any]  # runs a model on one image


def row(model: str, target: str, folder: Path) -> list[str]:
    prepare = {"torch": _torch, "keras": _keras, "tf": _tf}[target]
    built, original = prepare(model, folder, folder / f"{model}_{target}")
    want = np.asarray(original())
    np.testing.assert_allclose(built(), want, rtol=0, atol=TOLERANCE * np.abs(want).max())
    rounds = [(_milliseconds(built), _milliseconds(original)) for _ in range(WARM_UP + ROUNDS)]
    return [model, target, *pairs.cells(rounds[WARM_UP:], digits=1)]


def _milliseconds(call: Call) -> float:
    start = time.perf_counter()
    np.asarray(call())
    return (time.perf_counter() - start) * 1000


def _image(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((1, *shape), np.float32)


def _torch(name: str, folder: Path, output: Path) -> tuple[Call, Call]:
    import torch

    irconv.build(onnx_file(name, folder), "torch", output, verify=False)
    built, original = runpy.run_path(str(output / "model.py"))["load"](), torch_model(name)
    image = torch.from_numpy(_image(3, SIDE, SIDE))
    torch.set_grad_enabled(False)
    return lambda: built(image), lambda: original(image)


def _keras(name: str, folder: Path, output: Path) -> tuple[Call, Call]:
    import keras

    original, image = keras_model(name), keras.ops.convert_to_tensor(_image(SIDE, SIDE, 3))
    irconv.build(original, "keras", output, verify=False)
    built = keras.saving.load_model(output / "model.keras")
    return lambda: built(image), lambda: original(image)


def _tf(name: str, folder: Path, output: Path) -> tuple[Call, Call]:
    import tensorflow as tf

    model, image = keras_model(name), tf.constant(_image(SIDE, SIDE, 3))
    report = irconv.build(model, "tf", output, verify=False)
    frozen = tf.compat.v1.GraphDef.FromString((output / "model.pb").read_bytes())
    imported = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(frozen, name=""), [])
    built = imported.prune(report.inputs[0].name, report.outputs[0].name)
    original = tf.function(model)
    return lambda: built(image), lambda: original(image)
