"""Writes and loads the file of the `tflite` target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from irconv.backends import file_size
from irconv.backends.tflite import gpu
from irconv.backends.tflite.graph import TABLE
from irconv.backends.tflite.lowering import lower
from irconv.core.graph import kind
from irconv.core.interfaces.quantising import Quantisation, Request
from irconv.core.interfaces.target import Emitted, Place, Runner, Target
from irconv.core.ops import limits
from irconv.core.ops.operators import ATTENTION
from irconv.core.ops.support import Limit

FILE = "model.tflite"


class LiteTarget(Target):
    """Writes `model.tflite`, and runs it in LiteRT's interpreter."""

    name = "tflite"
    layout = "last"
    table = TABLE
    checks_conditions = True
    quantises_to = frozenset(["float16", "int8", "int8-weights"])
    extra = "tflite"
    build_modules = run_modules = ("ai_edge_litert",)

    def objection(self, node: ir.Node) -> Limit | None:
        # LiteRT's sums saturate short of -inf, so Softmax would not notice a fully masked row.
        if kind(node) == ATTENTION and limits.FULLY_MASKED_ROWS.applies(node):
            return limits.FULLY_MASKED_ROWS
        if limits.INNER_QUANTISERS.applies(node):
            return limits.INNER_QUANTISERS
        return super().objection(node)

    def check_size(self, model: ir.Model) -> None:
        file_size.refuse_past_limit(model)

    def emit(self, model: ir.Model, folder: Path, title: str) -> Emitted:
        from irconv.backends.tflite import flatbuffer

        self.check_size(model)  # again, as the passes may have widened or unpacked weights
        main, emitted = lower(model)
        (folder / FILE).write_bytes(flatbuffer.pack(main))
        emitted.delegates = {"gpu": {"unsupported": gpu.unsupported(main)}}
        return emitted

    def quantise(self, model: ir.Model, folder: Path, request: Request) -> Quantisation:
        from irconv.backends.tflite.quantising.search import Search

        main, emitted = lower(model)
        return Search(main, emitted, request).write(folder / FILE)

    def load(
        self,
        folder: Path,
        inputs: Sequence[str],
        outputs: Sequence[str],
        inner: Mapping[str, Place],
    ) -> Runner:
        from irconv.backends.tflite import running

        return running.runner((folder / FILE).read_bytes(), inputs, outputs, inner)

    def usage(self, folder: Path, emitted: Emitted) -> str:
        return (
            "from ai_edge_litert.interpreter import Interpreter\n"
            f"net = Interpreter({str(folder / FILE)!r}).get_signature_runner()"
        )
