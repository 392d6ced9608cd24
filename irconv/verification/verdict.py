"""From the comparisons of all runs to a status, and words for it."""

from __future__ import annotations

from collections.abc import Sequence

from irconv.verification.built import Subject
from irconv.verification.result import ASK_FOR_DATA, Blame, Comparison, Pairing, Verification
from irconv.verification.survey import Survey
from irconv.verification.trials import Trial, has_numbers, is_telling

GRAPH = "imported graph"


def conclude(
    report: Verification,
    survey: Survey,
    trials: Sequence[Trial],
    compared: Sequence[Sequence[Comparison]],
    subject: Subject,
) -> None:
    """Fill in the report's measurements, status and message."""
    worst: dict[tuple[str, str], Comparison] = {}
    for item in (item for run in compared for item in run):
        key = item.name, item.role
        worst[key] = max(worst.get(key, item), item, key=_badness)
    report.tensors = list(worst.values())
    report.max_error = max((c.error for c in report.tensors if c.error is not None), default=None)
    report.tolerance = max((c.tolerance or 0.0 for c in report.tensors), default=None)
    agrees = not any(item.problem for item in report.tensors)
    report.compared.append(Pairing(subject.label, GRAPH, report.max_error, agrees))

    for shapes, run in zip(report.input_shapes, compared, strict=True):
        if faulty := [item for item in run if item.problem]:
            item = faulty[0]
            which = f"the output {item.name!r}"
            if item.role != "output":
                which = f"{item.name!r}, the {item.role}"
            report.status, report.at_fault = "failed", "build"
            cleared = f" The import matches {report.framework}." * bool(report.framework)
            report.message = (
                f"The {subject.noun} differs from the source in {which}: {item.problem}.\n"
                f"{described(shapes)}{cleared}"
            )
            return
    names = {item.name for item in report.tensors}
    if lost := [name for name in survey.probes if name not in names]:
        report.notes.append(f"Not compared, as the {subject.noun} lacks them: {listed(lost)}.")
    if cause := _blind_spot(report, survey, trials, names):
        report.status, report.message = "inconclusive", cause
    else:
        report.status, report.message = "passed", f"The {subject.noun} matches the source."
        report.max_error = report.max_error or 0.0


def against_framework(
    report: Verification, subject: str, compared: Sequence[Sequence[Comparison]]
) -> bool:
    """Add a comparison with the source's own framework, and say whether it agrees."""
    items = [item for run in compared for item in run]
    error = max((item.error for item in items if item.error is not None), default=None)
    agrees = not any(item.problem for item in items)
    report.compared.append(Pairing(subject, str(report.framework), error, agrees))
    errors = [pair.max_error for pair in report.compared if pair.max_error is not None]
    report.max_error = max(errors, default=report.max_error)
    report.tolerance = max([report.tolerance or 0.0, *(item.tolerance or 0.0 for item in items)])
    for shapes, run in zip(report.input_shapes, compared, strict=True):
        if faulty := [item for item in run if item.problem]:
            report.status, report.tensors = "failed", list(run)
            report.at_fault = "import" if subject == GRAPH else "both"
            blame = (
                "The import is at fault, before any pass. Unless the source branches on a size "
                "that --input leaves free, or meets a near tie, please report this."
                if subject == GRAPH
                else "The two steps are each within the tolerance, but not together."
            )
            report.message = (
                f"The source in {report.framework} differs from the {subject} in the output "
                f"{faulty[0].name!r}: {faulty[0].problem}.\n{described(shapes)}\n{blame}"
            )
            break
    return agrees


def add_rerun(report: Verification, rerun: Verification, advice: str) -> None:
    """Add the verdict on the same files, run in another way, to their pass."""
    report.compared += rerun.compared
    report.max_error = max(report.max_error or 0.0, rerun.max_error or 0.0)
    if rerun.status == "failed":
        # A search for the guilty pass would run them in the first way, where nothing is wrong.
        report.status, report.at_fault, report.blame = "failed", "build", Blame("unknown")
        report.message = f"{rerun.message}\n{advice}"


def too_sensitive(noun: str, built: Comparison, own: Comparison) -> str:
    return (
        f"The {noun}'s {built.name!r} is off by {built.error:.1e}, but the source's own moves "
        f"by {own.error:.1e} when only the last bit of the inputs changes, so this shows nothing.\n"
        "Give other inputs with --data FILE.npz, or state what is close enough with --tolerance."
    )


def described(shapes: dict[str, list[int]]) -> str:
    inputs = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
    return f"Inputs: {inputs or 'none'}."


def _badness(item: Comparison) -> tuple[bool, float]:
    return item.problem is not None, item.error or 0.0


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:5])) + f" and {len(names) - 5} more" * (len(names) > 5)


def _blind_spot(
    report: Verification, survey: Survey, trials: Sequence[Trial], compared: set[str]
) -> str | None:
    """Why agreement shows nothing of some output. Lesser gaps go to the report's notes."""
    is_given = report.data == "given"
    varying = [output for output in survey.outputs if output.varies]
    void = [o.name for o in varying if not any(has_numbers(t.expected[o.name]) for t in trials)]
    if void and (not is_given or len(void) == len(varying)):
        advice = "Check that the source works on them." if is_given else ASK_FOR_DATA
        return (
            f"The source gives only NaN or infinity for {listed(void)} on "
            f"{'the inputs of --data' if is_given else 'every input tried'}, "
            f"so the comparison shows nothing.\n{advice}"
        )
    flat = [output for output in varying if not is_telling(trials, output.name)]
    unseen = [
        output.name
        for output in flat
        if not output.is_shallow
        and not any(name in compared and is_telling(trials, name) for name in output.probes)
    ]
    if unseen and not is_given:
        return (
            f"The source gives one constant value, or none, for {listed(unseen)} on every input "
            f"tried, so the comparison shows nothing.\n{ASK_FOR_DATA}"
        )
    if flat:
        names = listed([output.name for output in flat])
        report.notes.append(f"Constant or empty on the inputs used: {names}.")
    return None
