"""A `--precision` that the target applies to its files, after a float build has been verified."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.constraints import Constraints
from irconv.core.errors import UsageError
from irconv.core.fidelity import Reading, Signal, worst
from irconv.core.files import user_data
from irconv.core.interfaces.quantising import LEAST_SHARE, Quantisation, Request, Sample
from irconv.core.interfaces.target import Emitted, Target
from irconv.driver import signals
from irconv.driver.context import progress
from irconv.options import CheckOptions, SourceOptions
from irconv.verification.inputs import data, roles

if TYPE_CHECKING:
    from irconv.verification import Verification, Verifier
    from irconv.verification.built import BuiltFiles

HELD_OUT = 0.25  # the share of the samples that calibration does not see
MOST_HELD_OUT = 64

AnyOptions = TypeVar("AnyOptions", bound=SourceOptions)


def in_float(options: AnyOptions, target: Target) -> AnyOptions:
    """The options of the float build, if the target quantises that afterwards."""
    if options.precision not in target.quantises_to:
        return options
    changes: dict[str, object] = {"precision": "float32"}
    if isinstance(options, CheckOptions) and options.data and options.precision == "int8":
        # A PyTorch model without --input takes its shapes from one sample.
        arrays = user_data.read(options.data)
        changes["data"] = {name: x[:1] if x.ndim else x for name, x in arrays.items()}
    return replace(options, **changes)  # type: ignore[arg-type]


@dataclass
class Budget:
    """The precision, the error that it may cause, and the samples to measure that on."""

    precision: str
    min_snr: float
    given: user_data.Data | None
    samples: list[Sample] = field(default_factory=list)

    @staticmethod
    def of(options: CheckOptions, target: Target) -> Budget | None:
        """None unless the target quantises its files."""
        if options.precision is None or options.precision not in target.quantises_to:
            return None
        if options.precision == "int8" and options.data is None:
            raise UsageError(
                "--precision int8 needs real inputs in --data, with the samples along the first "
                "axis.\nOnly a build with --precision int8-weights or float16 can do without.",
                option="data",
            )
        least = dtypes.MIN_SNR if options.min_snr is None else options.min_snr
        return Budget(options.precision, least, options.data)

    def read(self, entered: ir.Model, verifier: Verifier | None) -> None:
        """Split the data. The float build is verified on the first sample."""
        if self.given is None:
            return
        inputs, constraints = roles.describe(entered), Constraints.of(entered)
        named = data.samples(self.given, inputs, splits_batches=self.precision == "int8")
        self.samples = [data.read(item, inputs, constraints)[0] for item in named]
        for number, sample in enumerate(self.samples):
            if any(dtypes.is_float(x.dtype) and np.isnan(x).any() for x in sample):
                message = f"{user_data.label(self.given)} has NaN in its sample {number}."
                raise UsageError(message, option="data")
        if verifier is not None:
            verifier.settings = replace(verifier.settings, data=named[0])

    def split(self, verifier: Verifier | None) -> tuple[list[Sample], list[Sample]]:
        """The samples for calibration, and those for measuring."""
        if self.given is None and verifier is not None:
            return [], [trial.feed for trial in verifier.trials() if not trial.is_hard]
        # Shuffled, as data is often sorted by class or by origin.
        samples = random.Random(0).sample(self.samples, len(self.samples))
        if self.precision != "int8" or not samples[1:]:
            return [], samples[:MOST_HELD_OUT]
        count = min(max(round(HELD_OUT * len(samples)), 1), MOST_HELD_OUT)
        return samples[count:], samples[:count]

    def require_calibration_set(self) -> None:
        if self.precision == "int8" and self.given is not None and not self.samples[1:]:
            raise UsageError(
                f"{user_data.label(self.given)} holds one sample. --precision int8 needs some to "
                "calibrate on and others to measure on.\nGive a few dozen along the first axis.",
                option="data",
            )

    def apply(
        self,
        target: Target,
        model: ir.Model,
        folder: Path,
        emitted: Emitted,
        verifier: Verifier | None,
    ) -> Quantisation:
        """Quantise the files, and bring `emitted` up to date."""
        found = signals.find(model, emitted)
        request = Request(self.precision, self.min_snr, found, *self.split(verifier), progress)
        result = target.quantise(model, folder, request)
        emitted.delegates = result.delegates
        emitted.tensors = {name: emitted.tensors[name] for name in result.tensors}
        return result

    def conclude(
        self,
        result: Quantisation,
        verification: Verification,
        verifier: Verifier | None,
        folder: Path,
        emitted: Emitted,
    ) -> None:
        """Measure the written files against the source, and fail if the budget is missed."""
        if verifier is not None:
            progress("Verifying the quantised model")
            measured = [reading.signal for reading in result.signals]
            files = verifier.files(folder, emitted)
            result.signals = self.check(
                verification, verifier, files, measured, self.split(verifier)[1]
            )
        if message := _shortfall(result):
            verification.status, verification.message = "failed", message

    def check(
        self,
        verification: Verification,
        verifier: Verifier,
        files: BuiltFiles,
        measured: Sequence[Signal],
        samples: Sequence[Sample],
    ) -> list[Reading]:
        from irconv.verification import budget

        return budget.check(
            verification, verifier.reference, files, measured, samples, self.min_snr
        )


def _shortfall(result: Quantisation) -> str | None:
    """The message for a budget that was missed."""
    if result.share < LEAST_SHARE:
        return (
            f"Only {result.share:.0%} of the weights lead to a float tensor whose dB can be "
            "measured, so the others cannot be quantised.\nEnd the model before it picks, with "
            "--output-tensor."
        )
    if (lowest := worst(result.signals)) is None or lowest[1] >= result.min_snr:
        return None
    advice = {
        "int8": "use --precision int8-weights or float16",
        "int8-weights": "use --precision float16",
    }.get(result.precision, "leave out --precision")
    return (
        f"--precision {result.precision} reaches {lowest[1]:.1f} dB in {lowest[0]}, with "
        f"{result.share:.0%} of the weights in that precision, and --min-snr asks for "
        f"{result.min_snr:g} dB.\nGive more real inputs in --data, {advice}, or lower --min-snr."
    )
