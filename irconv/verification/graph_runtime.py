"""Runs ONNX graphs in a child process."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.errors import SetupError
from irconv.core.graph import OPSET, kind, operand, subgraphs, walk
from irconv.core.onnx_io.providers import CPU, CUDA
from irconv.verification import cuda, graph_files
from irconv.verification.result import Device, Inconclusive
from irconv.verification.workers import ChildError, Profile, Worker

PROFILE = Profile(("irconv.core.onnx_io.runtime",), sees_gpu=True)
RUN_SECONDS = 75
LOAD_SECONDS = 600  # a large model takes far longer to load than to run

Tensors = dict[str, Any]  # by the source's name: arrays, or lists of them for sequences


class TensorStats(NamedTuple):
    size: int
    least: float
    greatest: float


Stats = dict[str, TensorStats]


def is_beyond_onnxruntime(error: ChildError) -> bool:
    """Whether a file failed to load for want of a kernel or an opset, not for a fault in it."""
    signs = r"NOT_IMPLEMENTED|No Op registered|not supported|[Oo]pset \d+|IR version"
    return bool(re.search(signs, str(error)))


def _evaluator_flaw(model: ir.Model) -> str | None:
    """The part of the model that onnx.reference is known to compute wrongly, if any."""
    is_old = model.opset_imports.get("", OPSET) < 13
    for node in walk(model.graph):
        if is_old and kind(node) in ("Hardmax", "LogSoftmax", "Softmax"):
            return f"{node.op_type} before opset 13"
        if kind(node) in ("GRU", "LSTM", "RNN") and operand(node, 4):
            return f"{node.op_type} with sequence_lens"
        if kind(node) == "Loop" and len(subgraphs(node)[0].outputs) >= len(node.inputs):
            return "a Loop with scan outputs"
    return None


def _has_exotic_ports(model: ir.Model) -> bool:
    """Whether a port has a type, such as float8, that onnxruntime computes little with."""
    found = {value.dtype for value in (*model.graph.inputs, *model.graph.outputs)}
    return any(x and not (dtypes.is_native(x.numpy()) or dtypes.is_half(x)) for x in found)


def _require_cuda(worker: Worker, scratch: Path) -> None:
    """An installed provider may still lack its libraries or a device, so run something on it."""
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[1] x) => (float[1] y) {y = Neg(x)}'
    onnx.save(onnx.parser.parse_model(text), path := scratch / "cuda.onnx")
    try:
        worker.ask("load_onnxruntime", path, scratch, ["y"], CUDA, seconds=60)
        worker.ask("run", {"x": np.ones(1, np.float32)}, seconds=60)
    except ChildError as error:
        raise SetupError(
            f"--device cuda needs a working CUDA provider: {cuda.cause(error, worker.printed())}.\n"
            f"{cuda.advice()} Or use --device cpu."
        ) from error


@dataclass(frozen=True, eq=False)
class Program:
    """A model's file and the tensors to return, which need not be its outputs."""

    path: Path
    names: Sequence[str]
    watched: Sequence[str] = ()  # only a `TensorStats` of these comes back
    data_folder: Path = graph_files.ROOT  # from which the file names its external data


class GraphRuntime:
    """Uses onnxruntime if that can load the graph, and otherwise onnx's own evaluator."""

    def __init__(self, worker: Worker, scratch: Path, device: Device, seconds: float) -> None:
        if device == "cuda":
            _require_cuda(worker, scratch)
        self.scratch = scratch
        self.name: str | None = None
        self.provider: str | None = None
        self._flaw: str | None = None  # why the evaluator may not stand in
        self._prefers_evaluator = False
        self.cuda_failure: str | None = None  # why `auto` went on to the CPU
        self._worker, self.device, self._seconds = worker, device, seconds
        self._loaded: Program | None = None

    def save(self, model: ir.Model, file: str, names: Sequence[str] = ()) -> Path:
        """Write the model to the scratch folder, with `names` as further outputs."""
        self._flaw, self._prefers_evaluator = _evaluator_flaw(model), _has_exotic_ports(model)
        graph_files.save(model, self.scratch / file, names)
        return self.scratch / file

    def load(self, program: Program) -> None:
        """Load the program in place of any other. Raises `Inconclusive` if that fails."""
        self._loaded = None
        may_evaluate = self.device != "cuda" and not self._flaw
        try:
            if (self._prefers_evaluator and may_evaluate) or not self._start(program, may_evaluate):
                self._ask_to_load("load_evaluator", program)
                self.name, self.provider = "onnx.reference", "NumPy"
        except ChildError as error:
            aside = ""
            if self._flaw and is_beyond_onnxruntime(error):
                aside = f"\nonnx.reference cannot stand in: it gets {self._flaw} wrong."
            opening = "The source cannot be loaded, so there is nothing to compare with"
            raise Inconclusive(f"{opening}: {error}{aside}") from error
        self._loaded = program

    def _start(self, program: Program, may_evaluate: bool) -> bool:
        """Load the program in onnxruntime. Returns False if the evaluator has to take over."""
        providers = {"auto": [CUDA, CPU], "cpu": [CPU], "cuda": [CUDA]}[self.device]
        if self.provider in providers:  # all runs of one check are on one device
            providers = [self.provider]
        for provider in providers:
            try:
                self.provider = self._ask_to_load("load_onnxruntime", program, provider)
                break
            except ChildError as error:
                if provider != providers[-1]:
                    self.cuda_failure = cuda.cause(error, self._worker.printed())
                elif may_evaluate and is_beyond_onnxruntime(error):
                    return False
                else:
                    raise
        self.name = "onnxruntime"
        return True

    def _ask_to_load(self, method: str, program: Program, *arguments: Any) -> Any:
        names = list(dict.fromkeys([*program.names, *program.watched]))
        place, seconds = (program.path, program.data_folder), max(LOAD_SECONDS, self._seconds)
        return self._worker.ask(method, *place, names, *arguments, seconds=seconds)

    def run(self, program: Program, feed: Mapping[str, np.ndarray]) -> Tensors:
        """Run the program. Raises `ChildError` for inputs that the model rejects."""
        return self.measure(program, feed)[0]

    def measure(
        self, program: Program, feed: Mapping[str, np.ndarray], seconds: float = math.inf
    ) -> tuple[Tensors, Stats]:
        """Like `run`, but also returns statistics of the watched tensors."""
        if self._loaded is not program or not self._worker.is_alive:  # some inputs crash the child
            self.load(program)
        request = dict(feed), list(program.names), list(program.watched)
        tensors, found = self._worker.ask("measure", *request, seconds=min(seconds, self._seconds))
        return tensors, {name: TensorStats(*numbers) for name, numbers in found.items()}
