"""Measures quantised files against the source, by signal over noise across real samples."""

from __future__ import annotations

from collections.abc import Sequence

from irconv.core.fidelity import Meter, Reading, Signal, worst
from irconv.core.interfaces.quantising import Sample
from irconv.verification.built import BuiltFiles
from irconv.verification.reference import Reference
from irconv.verification.result import ComparedPair, Inconclusive, Verification
from irconv.verification.workers import ChildError


def measure(
    reference: Reference, files: BuiltFiles, signals: Sequence[Signal], samples: Sequence[Sample]
) -> list[Reading]:
    """Raises a `ChildError` if the files do not run."""
    inner = list(dict.fromkeys(signal.tensor for signal in signals if signal.is_inner))
    names, meter = [port.source_name for port in files.emitted.outputs], Meter(signals)
    files.load(inner)
    feeds = [list(sample) for sample in samples]
    for feed, want in zip(feeds, reference.tensors_of_each(feeds, inner), strict=True):
        got = files.run(feed)
        expected = {name: want[own] for name, own in zip(names, reference.outputs, strict=True)}
        meter.add(got.inner | dict(zip(names, got.outputs, strict=True)), want | expected)
    return meter.readings()


def check(
    report: Verification,
    reference: Reference,
    files: BuiltFiles,
    signals: Sequence[Signal],
    samples: Sequence[Sample],
    least: float,
) -> list[Reading]:
    """Add the result to the report, which fails if a signal has less than `least` dB."""
    try:
        readings = measure(reference, files, signals, samples)
    except ChildError as error:
        report.status, report.at_fault = "failed", "build"
        report.message = f"The quantised model fails where the source runs: {error}"
        return []
    except Inconclusive as error:
        report.status, report.message = "inconclusive", str(error)
        return []
    if (lowest := worst(readings)) is None:
        return readings
    signal, ratio = lowest
    report.snr, report.tolerance = round(ratio, 1), 10 ** (-least / 20)
    report.max_error, agrees = 10 ** (-ratio / 20), ratio >= least
    report.compared.append(
        ComparedPair("quantised files", "imported graph", report.max_error, agrees)
    )
    count = f"{len(samples)} sample{'s' if samples[1:] else ''}"
    method = (
        f"each signal must keep {least:g} dB over {count}, and the lowest has {report.snr:g} dB"
    )
    report.method = f"{report.method} for the float model; {method}" if report.method else method
    if not agrees:
        report.status, report.at_fault = "failed", "build"
        report.message = (
            f"The quantised model reaches {ratio:.1f} dB in {signal} (--min-snr {least:g})."
        )
    return readings
