"""The `tflite` target: the `savedmodel` target, converted with built-in operators only."""

from __future__ import annotations

import dataclasses
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from irconv.backends.savedmodel import FOLDER, SIGNATURE, SavedModelTarget
from irconv.backends.tf.graph import tf
from irconv.core.errors import UnsupportedError
from irconv.core.graph import kind
from irconv.core.host import silence
from irconv.core.interfaces.target import Emitted, Place, Runner, Target
from irconv.core.ops import limits
from irconv.core.ops.operators import ATTENTION
from irconv.core.ops.support import Limit

FILE = "model.tflite"


class LiteTarget(SavedModelTarget):
    """Converts a temporary SavedModel to `model.tflite`."""

    name = "tflite"
    dtypes = Target.dtypes
    is_lite = True

    def objection(self, node: ir.Node) -> Limit | None:
        # TFLite's sums saturate short of -inf, so Softmax would not notice a fully masked row.
        if kind(node) == ATTENTION and limits.FULLY_MASKED_ROWS.applies(node):
            return limits.FULLY_MASKED_ROWS
        return super().objection(node)

    def emit(self, model: ir.Model, folder: Path, title: str) -> Emitted:
        from tensorflow.lite.python.convert_phase import ConverterError

        with tempfile.TemporaryDirectory(dir=folder) as scratch, silence.this_thread():
            emitted = super().emit(model, Path(scratch), title)
            converter = tf.lite.TFLiteConverter.from_saved_model(str(Path(scratch, FOLDER)))
            converter.canonicalizing_inf_as_min_max_float = False
            try:
                (folder / FILE).write_bytes(converter.convert())
            except ConverterError as error:
                lacking = sorted(set(re.findall(r"'tf\.(\w+)' op", str(error))))
                cause = ", ".join(lacking) or str(error).strip().splitlines()[0]
                raise UnsupportedError(
                    f"TFLite's built-in operators cannot express: {cause}\n"
                    "The savedmodel target takes this model."
                ) from error
        return dataclasses.replace(emitted, tensors={}, weights={})  # the converter renames them

    def load(
        self,
        folder: Path,
        inputs: Sequence[str],
        outputs: Sequence[str],
        inner: Mapping[str, Place],
    ) -> Runner:
        with silence.this_thread():
            call = tf.lite.Interpreter(str(folder / FILE)).get_signature_runner(SIGNATURE)

        def run(arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
            results = call(**dict(zip(inputs, arrays, strict=True)))
            return [np.asarray(results[name]) for name in outputs], {}

        return run

    def usage(self, folder: Path, emitted: Emitted) -> str:
        return f"net = tf.lite.Interpreter({str(folder / FILE)!r}).get_signature_runner()"


TARGET = LiteTarget()
