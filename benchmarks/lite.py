"""The time of a TFLite file: float against TensorFlow's converter, and int8 against float."""

from __future__ import annotations

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

import irconv
from benchmarks import pairs
from benchmarks.models import KERAS_MODELS, SIDE, keras_model, onnx_file

MODELS = {"tflite": [*KERAS_MODELS, "resnet50"]}
HEADINGS = ("model", "comparison", "first, ms", "second, ms", "time ratio")
WARM_UP, ROUNDS, SAMPLES = 3, 15, 8


def row(model: str, target: str, folder: Path) -> list[str]:
    output = folder / f"{model}_{target}"
    images = np.random.default_rng(0).standard_normal((SAMPLES, SIDE, SIDE, 3), np.float32)
    if model in KERAS_MODELS:
        import tensorflow as tf

        comparison, original = "irconv, TensorFlow's converter", keras_model(model)
        first = _built(original, output)
        with redirect_stdout(io.StringIO()):  # Keras lists every weight, in the middle of the table
            second = tf.lite.TFLiteConverter.from_keras_model(original).convert()
    else:
        comparison, source = "int8, float32", onnx_file(model, folder)
        data = {"image": images.transpose(0, 3, 1, 2)}
        first, second = _built(source, output, precision="int8", data=data), _built(source, output)
    calls = [_call(contents, images[:1]) for contents in (first, second)]
    want = calls[1]()
    if np.linalg.norm(calls[0]() - want) > (
        1e-3 if model in KERAS_MODELS else 0.1
    ) * np.linalg.norm(want):
        raise SystemExit(f"The two files of {model} disagree.")
    rounds = [
        (pairs.milliseconds(calls[0]), pairs.milliseconds(calls[1]))
        for _ in range(WARM_UP + ROUNDS)
    ]
    return [model, comparison, *pairs.cells(rounds[WARM_UP:], digits=1)]


def _built(source: object, output: Path, **options: object) -> bytes:
    irconv.build(source, "tflite", output, verify=False, **options)  # type: ignore[arg-type]
    return (output / "model.tflite").read_bytes()


def _call(contents: bytes, image: np.ndarray) -> Callable[[], np.ndarray]:
    from ai_edge_litert.interpreter import Interpreter

    run = Interpreter(model_content=contents).get_signature_runner()
    (port,) = run.get_input_details()
    return lambda: next(iter(run(**{port: image}).values()))
