"""After a verdict: the first tensor that differs, and its place in what was checked."""

from __future__ import annotations

from irconv.debug.code import Code
from irconv.verification import Verification, Verifier
from irconv.verification.other_model import OtherModel
from irconv.verification.result import Comparison
from irconv.verification.runner import Runner


def locate(
    report: Verification, verifier: Verifier, subject: Runner, code: Code | None = None
) -> list[Comparison]:
    """Add the first wrong tensor to a failed report. Returns all compared tensors, in order."""
    trace = verifier.trace(report, subject)
    if report.status != "failed":
        report.divergence = None
        return trace
    if (divergence := report.divergence) is not None:
        if code is not None:
            code.point_out(divergence)
        if isinstance(subject, OtherModel):
            divergence.counterpart = subject.counterpart(divergence.tensor)
        report.message += f"\n{divergence}"
    if code is not None and code.edits:
        report.message += f"\n{code.described_edits()}"
    return trace
