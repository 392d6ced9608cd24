"""Runs the source, and the lowered graphs, in a child process."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from irconv.core import saving
from irconv.core.graph import dtype
from irconv.core.source import Source
from irconv.matching.lowering import Lowered
from irconv.options import CheckOptions
from irconv.verification import data, pool, reference, roles
from irconv.verification.judge import Judge
from irconv.verification.original import Original
from irconv.verification.reference import Reference
from irconv.verification.result import Undecided
from irconv.verification.survey import survey
from irconv.verification.trials import Search
from irconv.verification.verifier import RUN_SECONDS
from irconv.verification.workers import ChildError


class Runner:
    def __init__(self, runtime: Reference, scratch: Path) -> None:
        self.runtime, self.scratch = runtime, scratch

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
            self.runtime.load(path, [str(y.name) for y in made])
            found = self.runtime.run({str(x.name): array for x, array in given.items()})
        except ChildError as error:
            raise Undecided(str(error)) from error
        return given | {y: found[str(y.name)] for y in made}


@contextlib.contextmanager
def runner(options: CheckOptions) -> Iterator[Runner]:
    with tempfile.TemporaryDirectory(prefix="irconv-", ignore_cleanup_errors=True) as scratch:
        worker = pool.acquire(reference.PROFILE)
        try:
            if options.device == "cuda":
                reference.require_cuda(worker, Path(scratch))
            seconds = options.timeout or RUN_SECONDS
            yield Runner(Reference(worker, options.device, seconds), Path(scratch))
        finally:
            pool.release(worker)


class Expected:
    """What the source gives, as an imported graph and in its own framework."""

    def __init__(
        self, runner: Runner, entered: ir.Model, source: Source | None, options: CheckOptions
    ) -> None:
        self.inputs, self.survey = roles.describe(entered), survey(entered.graph)
        given = None if options.data is None else data.read(options.data, self.inputs)
        runtime, path = runner.runtime, runner.scratch / "source.onnx"
        runtime.prepare(entered)
        reference.save(entered, path, self.survey.names)
        runtime.load(path, self.survey.names)
        search = Search(runtime, self.inputs, self.survey)
        trials = search.with_data(*given) if given else search.without_data()
        self.trials, self.notes, self.references = trials.runs, trials.notes, [str(runtime.name)]
        self.judge = Judge(self.survey, options.tolerance)
        self.original: Original | None = None
        if source is not None and source.framework:
            original = Original(source, [item.name for item in self.inputs], self.judge)
            if original.run(self.trials):
                self.original = original
                self.references.append(source.framework)
            self.notes += original.notes

    def shapes(self, trial: int) -> dict[str, list[int]]:
        pairs = zip(self.inputs, self.trials[trial].feed, strict=True)
        return {item.label: list(array.shape) for item, array in pairs}
