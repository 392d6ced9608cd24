"""What the driver asks of a target that quantises its files, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from irconv.core.fidelity import Reading, Whole

LEAST_SHARE = 0.5  # of the weights must have the precision

Sample = Sequence[np.ndarray]  # the inputs in order, in the source's layout


@dataclass(frozen=True)
class Request:
    precision: str
    min_snr: float
    wholes: Sequence[Whole]  # each, and each of its parts, must keep `min_snr`
    calibration: Sequence[Sample]
    held_out: Sequence[Sample]  # calibration never sees them
    progress: Callable[[str], object]


@dataclass(frozen=True)
class LayerError:
    """A layer, and the signal over noise that goes with it, in dB."""

    node: str  # the source's
    operators: list[str]
    weights: int  # their number
    type: str  # the value of `--precision`, or the wider type that it stayed in
    snr: float | None  # of its own result
    snr_alone: float | None  # of the worst signal, if only this layer is quantised


@dataclass
class Quantisation:
    """The `quantisation` of `report.json`, and what else has changed in the files."""

    precision: str
    min_snr: float
    bytes: int
    float_bytes: int
    calibration_samples: int
    measured_samples: int
    share: float  # of the weights, which have that precision
    signals: list[Reading]
    layers: list[LayerError]
    delegates: dict[str, Any] = field(default_factory=dict, repr=False)
    tensors: list[str] = field(default_factory=list, repr=False)  # those that still have a place

    @property
    def wide(self) -> list[LayerError]:
        """The layers that have stayed in a wider type."""
        return [layer for layer in self.layers if layer.type != self.precision]

    def to_json(self) -> dict[str, Any]:
        return {key: x for key, x in asdict(self).items() if key not in ("delegates", "tensors")}
