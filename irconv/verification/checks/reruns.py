"""Files that have passed, run in the other ways in which users run them."""

from __future__ import annotations

import functools

from irconv.core.onnx_io.runtime import CUDA
from irconv.verification import built, pool
from irconv.verification.built import Built
from irconv.verification.checks import matching, outputs
from irconv.verification.exam import GRAPH, Broken, Exam, Failed, Tally, named
from irconv.verification.result import Blame
from irconv.verification.workers import ChildError

GPU = "cuda"  # as PyTorch calls it

_ON_THE_CPU = "It matches on the CPU, which --device cpu settles for."
_WHEN_CALLED = (
    "It matches when called as model(x), so the optimiser of Keras's back end changes it. "
    "Please report this. The files are safe to use with model.run_eagerly = True."
)


def matches_in_predict(exam: Exam) -> None:
    """There the optimiser of Keras's back end may rewrite a model wrongly."""
    if not (isinstance(exam.runner, Built) and exam.runner.target.predicts):
        return
    files, names = exam.runner.in_predict(), exam.baseline.outputs
    traced = [trial.shapes for trial in exam.trials if not trial.is_hard]  # each takes a while
    try:
        files.load(())
        results = {x: files.run(x.feed).outputs for x in exam.outputs if x.shapes in traced}
    except ChildError as error:
        cause = str(error).partition("\n")[0]
        return exam.note(f"Call the model as model(x), since predict fails: {cause}")
    tally = Tally(exam, files.label, GRAPH)
    for trial, arrays in results.items():
        got = dict(zip(names, arrays, strict=True))
        items = outputs.compare(exam, trial, got, trial.expected)
        items += outputs.compare_random(exam, trial, got)
        if fault := tally.add(trial, items, functools.partial(exam.rounding.unexplained, trial)):
            tally.close()
            message = (
                f"The {files.noun} differs from the source in {named(fault)}: {fault.problem}."
            )
            raise _failed(exam, f"{message}\n{exam.described(trial.feed, trial.aim)}", _WHEN_CALLED)
    tally.close()


def matches_on_gpu(exam: Exam) -> None:
    files, runtime = exam.runner, exam.baseline.runtime
    if not (isinstance(files, Built) and files.target.runs_on_gpu and runtime.provider == CUDA):
        return
    worker = pool.acquire(built.profile(files.target, sees_gpu=True))
    again = exam.again(files.on(GPU, worker))
    try:
        matching.runner_matches_graph(again)
    except Broken as error:
        if runtime.device == "cuda":
            raise _failed(exam, str(error), _ON_THE_CPU) from error
        cause = str(error).partition("\n")[0]
        exam.note(f"The {files.label} were checked on the CPU alone: {cause}")
    except Failed as error:
        raise _failed(exam, str(error), _ON_THE_CPU) from error
    finally:
        pool.release(worker)
        exam.report.compared += again.report.compared
        exam.report.max_error = max(exam.report.max_error or 0.0, again.report.max_error or 0.0)


def _failed(exam: Exam, message: str, advice: str) -> Failed:
    # A search for the guilty pass would run the files in the first way, where nothing is wrong.
    exam.report.blame = Blame("unknown")
    return Failed(f"{message}\n{advice}", "build")
