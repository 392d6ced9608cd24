"""Reports how 16-bit floats were compared, and what a lossy `--precision` has cost."""

from __future__ import annotations

import onnx_ir as ir

from irconv.verification import half_noise, metrics
from irconv.verification.comparator import Comparator
from irconv.verification.context import Context
from irconv.verification.inputs.trials import has_new_nonfinite
from irconv.verification.result import Blame, Verification


def overflows_are_noted(context: Context) -> None:
    """Inputs far from the ordinary magnitude do not count, but the user should know the range."""
    if context.comparator.min_snr is None:
        return
    for trial, got in context.outputs.items():
        if has_new_nonfinite(got, trial.expected, got):
            context.note(
                f"The {context.runner.noun} overflows on {trial.purpose.text}. If real inputs are "
                "that large, use --precision bfloat16."
            )
            return


def conclude(report: Verification, comparator: Comparator, runtime: str | None) -> None:
    """Add the method to a finished report, and for a lossy build the ratio that it reached."""
    element, texts = comparator.analysis.half_dtype, [str(report.method)]
    if element == ir.DataType.BFLOAT16 and runtime == "onnxruntime":
        texts.append(half_noise.EMULATION)
    if element is not None and comparator.tolerance is None:
        texts.append(half_noise.METHOD)
    if comparator.min_snr is not None and report.tensors and report.at_fault != "import":
        texts.append(f"floats must keep a signal-to-noise ratio of {comparator.min_snr:g} dB")
        if report.max_error:
            report.snr = round(metrics.decibels(report.max_error), 1)
            texts[-1] += f", and the lowest is {report.snr:g} dB"
        if any(item.differs_in == "values" for item in report.tensors):
            report.message += f"\n{_advice(comparator.narrowed_to)}"
            report.blame = Blame("unknown")  # no run of a graph rounds as the target does
    report.method = "; ".join(texts)


def _advice(element: ir.DataType | None) -> str:
    other = (
        "float16 has more digits" if element == ir.DataType.BFLOAT16 else "bfloat16 has more range"
    )
    return (
        f"The model may need more precision: {other}. Real inputs in --data may also fare better. "
        "To accept the error, lower --min-snr."
    )
