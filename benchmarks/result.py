"""The time of a built model, against the hand-written one that it came from and onnxruntime."""

from __future__ import annotations

import runpy
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import irconv
from benchmarks import decoding, limit, pairs
from benchmarks.decoding import DECODER
from benchmarks.models import KERAS_MODELS, SIDE, TORCH_MODELS, keras_model, onnx_file, torch_model

MODELS = {"torch": [*TORCH_MODELS, DECODER], "keras": KERAS_MODELS, "tf": KERAS_MODELS}
HEADINGS = ("model", "target", "built, ms", "hand-written, ms", "time ratio", "onnxruntime, ms")
WARM_UP, ROUNDS = 3, 15
TOLERANCE = 1e-3  # of the largest output

Call = Callable[[], Any]  # runs a model on one image, or on one prompt


def row(model: str, target: str, folder: Path) -> list[str]:
    prepare = (
        decoding.calls
        if model == DECODER
        else {"torch": _torch, "keras": _keras, "tf": _tf}[target]
    )
    built, original, fastest = calls = prepare(model, folder, folder / f"{model}_{target}")
    want = np.asarray(original())
    slack = TOLERANCE * np.abs(want).max() if want.dtype.kind == "f" else 0
    for call in (built, fastest):
        np.testing.assert_allclose(call(), want, rtol=0, atol=slack)
    rounds = [[*map(pairs.milliseconds, calls)] for _ in range(WARM_UP + ROUNDS)][WARM_UP:]
    cells = pairs.cells([(own, theirs) for own, theirs, _ in rounds], digits=1)
    return [model, target, *cells, f"{median(times[2] for times in rounds):.1f}"]


def _image(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((1, *shape), np.float32)


def _torch(name: str, folder: Path, output: Path) -> tuple[Call, Call, Call]:
    import torch

    irconv.build(onnx_file(name, folder), "torch", output, verify=False)
    built, original = runpy.run_path(str(output / "model.py"))["load"](), torch_model(name)
    image = torch.from_numpy(_image(3, SIDE, SIDE))
    torch.set_grad_enabled(False)
    run = limit.runner(onnx_file(name, folder))
    return lambda: built(image), lambda: original(image), lambda: run(image.numpy())[0]


def _keras(name: str, folder: Path, output: Path) -> tuple[Call, Call, Call]:
    import keras

    original, image = keras_model(name), keras.ops.convert_to_tensor(_image(SIDE, SIDE, 3))
    irconv.build(original, "keras", output, verify=False)
    built = keras.saving.load_model(output / "model.keras")
    fastest = _keras_in_onnxruntime(original, output)
    return lambda: built.predict_on_batch(image), lambda: original.predict_on_batch(image), fastest


def _keras_in_onnxruntime(model: Any, output: Path) -> Call:
    report = irconv.build(model, "onnx", f"{output}_onnx", verify=False)
    run, image = limit.runner(report.folder / "model.onnx"), _image(SIDE, SIDE, 3)
    return lambda: run(image)[0]


def _tf(name: str, folder: Path, output: Path) -> tuple[Call, Call, Call]:
    import tensorflow as tf

    model, image = keras_model(name), tf.constant(_image(SIDE, SIDE, 3))
    report = irconv.build(model, "tf", output, verify=False)
    frozen = tf.compat.v1.GraphDef.FromString((output / "model.pb").read_bytes())
    imported = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(frozen, name=""), [])
    built = imported.prune(report.inputs[0].name, report.outputs[0].name)
    original = tf.function(model)
    return lambda: built(image), lambda: original(image), _keras_in_onnxruntime(model, output)
