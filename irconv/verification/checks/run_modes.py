"""Files that have passed, run in the other ways in which users run them."""

from __future__ import annotations

import functools

from irconv.core.onnx_io.runtime import CUDA
from irconv.verification import built, pool
from irconv.verification.built import BuiltFiles
from irconv.verification.checks import matching, outputs
from irconv.verification.context import GRAPH, CheckFailed, Context, ErrorTracker, RunFailed, named
from irconv.verification.result import Blame
from irconv.verification.workers import ChildError

GPU = "cuda"  # as PyTorch calls it

_ON_THE_CPU = "It matches on the CPU, which --device cpu settles for."
_WHEN_CALLED = (
    "It matches when called as model(x), so the optimiser of Keras's back end changes it. "
    "Please report this. The files are safe to use with model.run_eagerly = True."
)


def matches_in_predict(context: Context) -> None:
    """There the optimiser of Keras's back end may rewrite a model wrongly."""
    if not (isinstance(context.runner, BuiltFiles) and context.runner.target.predicts):
        return
    files, names = context.runner.in_predict(), context.reference.outputs
    traced = [trial.shapes for trial in context.trials if not trial.is_hard]  # each takes a while
    try:
        files.load(())
        results = {x: files.run(x.feed).outputs for x in context.outputs if x.shapes in traced}
    except ChildError as error:
        cause = str(error).partition("\n")[0]
        return context.note(f"Call the model as model(x), since predict fails: {cause}")
    tracker = ErrorTracker(context, files.label, GRAPH)
    for trial, arrays in results.items():
        got = dict(zip(names, arrays, strict=True))
        items = outputs.compare(context, trial, got, trial.expected)
        items += outputs.compare_random(context, trial, got)
        if fault := tracker.add(
            trial, items, functools.partial(context.rounding.unexplained, trial)
        ):
            tracker.close()
            message = (
                f"The {files.noun} differs from the source in {named(fault)}: {fault.problem}."
            )
            raise _failed(
                context,
                f"{message}\n{context.describe_inputs(trial.feed, trial.purpose)}",
                _WHEN_CALLED,
            )
    tracker.close()


def matches_on_gpu(context: Context) -> None:
    files, runtime = context.runner, context.reference.runtime
    if not (
        isinstance(files, BuiltFiles) and files.target.runs_on_gpu and runtime.provider == CUDA
    ):
        return
    worker = pool.acquire(built.profile(files.target, sees_gpu=True))
    again = context.again(files.on(GPU, worker))
    try:
        matching.runner_matches_graph(again)
    except RunFailed as error:
        if runtime.device == "cuda":
            raise _failed(context, str(error), _ON_THE_CPU) from error
        cause = str(error).partition("\n")[0]
        context.note(f"The {files.label} were checked on the CPU alone: {cause}")
    except CheckFailed as error:
        raise _failed(context, str(error), _ON_THE_CPU) from error
    finally:
        pool.release(worker)
        context.report.compared += again.report.compared
        context.report.max_error = max(
            context.report.max_error or 0.0, again.report.max_error or 0.0
        )


def _failed(context: Context, message: str, advice: str) -> CheckFailed:
    # A search for the guilty pass would run the files in the first way, where nothing is wrong.
    context.report.blame = Blame("unknown")
    return CheckFailed(f"{message}\n{advice}", "build")
