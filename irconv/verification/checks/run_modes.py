"""Repeats the comparison in each of the target's other run modes, such as on a GPU."""

from __future__ import annotations

import functools
from dataclasses import replace

from irconv.core.interfaces.target import RunMode
from irconv.core.onnx_io.providers import CUDA
from irconv.verification.built import BuiltFiles
from irconv.verification.checks import matching, outputs
from irconv.verification.context import GRAPH, CheckFailed, Context, ErrorTracker, RunFailed
from irconv.verification.result import Blame
from irconv.verification.workers import ChildError, first_line


def matches_in_every_mode(context: Context) -> None:
    """A wrong result fails the check. An error is only noted, unless the user asked for CUDA."""
    files, runtime = context.runner, context.reference.runtime
    for mode in files.target.run_modes() if isinstance(files, BuiltFiles) else ():
        if mode.needs_gpu and runtime.provider != CUDA:
            continue
        try:
            _check_mode(context, mode)
        except (CheckFailed, ChildError) as error:
            is_required = mode.needs_gpu and runtime.device == "cuda"
            if isinstance(error, RunFailed | ChildError) and not is_required:
                context.note(f"{mode.if_broken}: {first_line(error)}")
                continue
            # A search for the pass at fault would use the default mode, where nothing is wrong.
            context.report.blame = Blame("unknown")
            raise CheckFailed(f"{error}\n{mode.if_wrong}", "build") from error


def _check_mode(context: Context, mode: RunMode) -> None:
    assert isinstance(context.runner, BuiltFiles)
    with context.runner.in_mode(mode) as files:
        if mode.has_inner_tensors:
            tensors, method = context.report.tensors, context.report.method
            try:
                matching.runner_matches_graph(replace(context, runner=files, outputs={}))
            finally:  # these describe the default mode
                context.report.tensors, context.report.method = tensors, method
            return
        sizes = [x.shapes for x in context.trials if not x.is_hard]  # tracing a size takes a while
        files.load(())
        results = {x: files.run(x.feed).outputs for x in context.outputs if x.shapes in sizes}
    tracker = ErrorTracker(context, files.label, GRAPH)
    for trial, arrays in results.items():
        got = dict(zip(context.reference.outputs, arrays, strict=True))
        items = outputs.compare(context, trial, got, trial.expected)
        items += outputs.compare_random(context, trial, got)
        unexplained = functools.partial(context.rounding.unexplained, trial)
        if fault := tracker.add(trial, items, unexplained):
            tracker.close()
            raise context.mismatch(files.noun, "the source", trial, fault, "build")
    tracker.close()
