"""Runs variants of a program on samples, and measures them against the float one."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from irconv.backends.tflite import flatbuffer, running
from irconv.backends.tflite.program import FLOAT, Operator, Subgraph, Tensor
from irconv.backends.tflite.quantising.schemes import Ranges
from irconv.core import axes
from irconv.core.fidelity import Meter, Reading, Signal, Tensors
from irconv.core.interfaces.quantising import Request, Sample
from irconv.core.interfaces.target import Emitted

TUNING_SAMPLES = 32  # of the calibration samples, so many are measured too
HEADROOM = 0.25  # a range grows by this share of how far its end lies beyond a typical sample's

Cases = Sequence[tuple[Sample, Tensors]]  # each sample with the float program's results


class Probe:
    """`held_out` and `tuning` are the samples that calibration does not see, and some it does."""

    def __init__(self, main: Subgraph, emitted: Emitted, request: Request) -> None:
        self._main, self._emitted, self._request = main, emitted, request
        inner = (whole.signal.tensor for whole in request.wholes if whole.signal.is_inner)
        self._places = {name: emitted.tensors[name] for name in inner}
        self.held_out, self.tuning = (
            list(zip(samples, self._run(main, samples), strict=True))
            for samples in (request.held_out, request.calibration[:TUNING_SAMPLES])
        )
        results = [tensors for _, tensors in (*self.held_out, *self.tuning)]
        self._signals = [part for whole in request.wholes for part in whole.parts(results)]

    def readings(self, program: Subgraph, cases: Cases) -> list[Reading]:
        """Raises a `RuntimeError` if LiteRT refuses the program."""
        meter, runs = Meter(self._signals), self._run(program, [sample for sample, _ in cases])
        for got, (_, want) in zip(runs, cases, strict=True):
            meter.add(got, want)
        return meter.readings()

    def unmeasured(self) -> set[Operator]:
        """The operators whose errors could reach an output past every signal, as after a pick."""
        sources = {whole.signal.tensor for whole in self._request.wholes}
        names = {port.name for port in self._emitted.outputs if port.source_name in sources}
        names |= {location.place[0] for location in self._places.values()}
        reaching, found = set(self._main.outputs), set[Operator]()
        for item in reversed(self._main.operators):
            if any(y in reaching and y.name not in names for y in item.outputs):
                reaching.update(item.inputs)
                bodies = (part for body in item.bodies.values() for part in body.nested())
                found.update([item], *(part.operators for part in bodies))
        return found

    def ranges(self) -> Ranges:
        """The values that each float tensor reaches on the calibration samples, with headroom."""
        main, samples = self._main, self._request.calibration
        tensors = [y for item in main.operators for y in item.outputs if y.dtype == FLOAT]
        ends: dict[Tensor, list[tuple[float, float]]] = {}
        runs = zip(samples, self._watch(main, tensors, samples), strict=True)
        for number, (sample, seen) in enumerate(runs, 1):
            self._request.progress(f"Calibrating: sample {number} of {len(samples)}")
            for tensor, x in (*zip(main.inputs, sample, strict=True), *seen.items()):
                if tensor.dtype == FLOAT and x.size:
                    ends.setdefault(tensor, []).append((-x.min(), x.max()))
        found = {}
        for tensor, pairs in ends.items():
            with np.errstate(all="ignore"):
                most = np.max(pairs, axis=0)
                low, high = most + HEADROOM * (most - np.median(pairs, axis=0)) * (most > 0)
            found[tensor] = -float(low), float(high)
        return found

    def ratios(self, program: Subgraph, names: Collection[str], cases: Cases) -> dict[str, float]:
        """The dB of the tensors of these names that both this program and the float one have."""
        samples, sides = [sample for sample, _ in cases], (program, self._main)
        shared = set(names).intersection(*({y.name for y in _results(x)} for x in sides)) - {""}
        meter = Meter([Signal(name) for name in shared])
        for got, want in zip(*(self._by_name(x, shared, samples) for x in sides), strict=True):
            meter.add(got, want)
        return {x.signal.tensor: x.snr for x in meter.readings() if x.snr is not None}

    def _run(self, program: Subgraph, samples: Sequence[Sample]) -> Iterator[Tensors]:
        """The tensors of the signals, in the source's layout."""
        names = {location.place[0] for location in self._places.values()}
        for seen in self._by_name(program, names, samples):
            found = {key: (running.at(x.place, seen), x.perm) for key, x in self._places.items()}
            found |= {x.source_name: (seen[x.name], x.perm) for x in self._emitted.outputs}
            yield {key: x.transpose(axes.inverse(p)) if p else x for key, (x, p) in found.items()}

    def _by_name(
        self, program: Subgraph, names: Collection[str], samples: Sequence[Sample]
    ) -> Iterator[Tensors]:
        watched = [y for y in _results(program) if y.name in names]
        for seen in self._watch(program, watched, samples):
            yield {tensor.name: x for tensor, x in seen.items()}

    def _watch(
        self, program: Subgraph, watched: Sequence[Tensor], samples: Sequence[Sample]
    ) -> Iterator[dict[Tensor, np.ndarray]]:
        """Run each sample for the outputs and these tensors."""
        if not samples:
            return
        outputs = list(dict.fromkeys([*program.outputs, *watched]))
        session = running.Session(flatbuffer.pack(program, outputs[len(program.outputs) :]))
        for sample in samples:
            ports = zip(self._emitted.inputs, sample, strict=True)
            feed = {port.name: x.transpose(port.perm) if port.perm else x for port, x in ports}
            yield dict(zip(outputs, session.run(feed), strict=True))


def _results(program: Subgraph) -> Iterator[Tensor]:
    return (y for item in program.operators for y in item.outputs)
