"""Runs the lowered graphs in a child process."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from irconv.core.graph import dtype
from irconv.core.onnx_io import saving
from irconv.matching.lowering import Lowered
from irconv.options import CheckOptions
from irconv.verification import graph_runtime, pool
from irconv.verification.graph_runtime import RUN_SECONDS, GraphRuntime, Program
from irconv.verification.result import Inconclusive
from irconv.verification.workers import ChildError


class Runtime:
    def __init__(self, reference: GraphRuntime, scratch: Path) -> None:
        self.reference, self.scratch = reference, scratch

    def tensors(
        self, lowered: Lowered, feed: Mapping[str, np.ndarray], wanted: Iterable[ir.Value]
    ) -> dict[ir.Value, np.ndarray]:
        """`feed` is in the model's own layout, by its own names."""
        graph, path = lowered.model.graph, self.scratch / "lowered.onnx"
        given = {}
        for name, (label, x) in lowered.inputs.items():
            array = feed[name]
            given[x] = np.asarray(
                array.transpose(label.perm) if label.perm else array, dtype(x), order="C"
            )
        made = [
            y
            for y in dict.fromkeys([*wanted, *graph.outputs])
            if y.producer() is not None and y.name
        ]
        count = len(graph.outputs)
        try:
            graph.outputs.extend([y for y in made if not y.is_graph_output()])
            saving.save(lowered.model, path)
        finally:
            while len(graph.outputs) > count:
                graph.outputs.pop()
        try:
            program = Program(path, [str(y.name) for y in made])
            found = self.reference.run(program, {str(x.name): array for x, array in given.items()})
        except ChildError as error:
            raise Inconclusive(str(error)) from error
        return given | {y: found[str(y.name)] for y in made}


@contextlib.contextmanager
def started(options: CheckOptions) -> Iterator[Runtime]:
    with tempfile.TemporaryDirectory(prefix="irconv-", ignore_cleanup_errors=True) as scratch:
        worker = pool.acquire(graph_runtime.PROFILE)
        try:
            if options.device == "cuda":
                graph_runtime.require_cuda(worker, Path(scratch))
            seconds = options.timeout or RUN_SECONDS
            yield Runtime(GraphRuntime(worker, options.device, seconds), Path(scratch))
        finally:
            pool.release(worker)
