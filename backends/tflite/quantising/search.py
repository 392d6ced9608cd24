"""Quantises as many layers as the error budget allows.

All layers are tried first. If that misses the budget, each is quantised alone to see what it costs,
and a bisection finds how few of the costliest must stay wide.
"""

from __future__ import annotations

import bisect
import math
from pathlib import Path

from irconv.backends.tflite import flatbuffer, gpu
from irconv.backends.tflite.program import Subgraph
from irconv.backends.tflite.quantising.probing import Cases, Probe
from irconv.backends.tflite.quantising.schemes import (
    Integers,
    Layer,
    Scheme,
    Types,
    WeightsOnly,
)
from irconv.core.errors import UnsupportedError
from irconv.core.fidelity import worst
from irconv.core.interfaces.quantising import LEAST_SHARE, LayerError, Quantisation, Request
from irconv.core.interfaces.target import Emitted

RANKING_SAMPLES = 8  # each layer's cost is measured on so many


class Search:
    def __init__(self, main: Subgraph, emitted: Emitted, request: Request) -> None:
        self._emitted, self._request = emitted, request
        self._probe = probe = Probe(main, emitted, request)
        barred = probe.unmeasured() if request.precision != "float16" else set()
        self._scheme: Scheme
        if request.precision == "int8":
            self._scheme = Integers(main, probe.ranges(), barred)
        else:
            self._scheme = WeightsOnly(main, request.precision)
        self._widest = {x: self._scheme.choices(x)[-1] for x in self._scheme.layers}
        self._open = [x for x in self._scheme.layers if barred.isdisjoint(x.operators)]
        self._narrowest = self._widest | {x: self._scheme.choices(x)[0] for x in self._open}
        self._costs: dict[Layer, float] = {}  # the dB with that layer alone quantised

    def write(self, path: Path) -> Quantisation:
        """Replace the float file with the best that was found, even if that misses the budget."""
        request, probe, types = self._request, self._probe, self._best()
        program, float_bytes = self._scheme.apply(types), path.stat().st_size
        try:
            readings = probe.readings(program, probe.held_out)
        except RuntimeError as error:
            raise UnsupportedError(
                f"LiteRT cannot run this model with --precision {request.precision}: {error}\n"
                "Build it with a wider --precision."
            ) from error
        path.write_bytes(flatbuffer.pack(program))
        names = {layer: layer.operators[-1].outputs[0].name for layer in types}
        ratios = probe.ratios(program, names.values(), probe.held_out[:RANKING_SAMPLES])
        layers = [
            LayerError(
                node=layer.operators[0].node,
                operators=[item.code for item in layer.operators],
                weights=layer.weights,
                type=types[layer],
                snr=_rounded(ratios.get(name)),
                snr_alone=_rounded(self._costs.get(layer)),
            )
            for layer, name in names.items()
        ]
        made = {y.name for item in program.operators for y in item.outputs}
        return Quantisation(
            precision=request.precision,
            min_snr=request.min_snr,
            bytes=path.stat().st_size,
            float_bytes=float_bytes,
            calibration_samples=len(request.calibration),
            measured_samples=len(request.held_out),
            share=self._share(types),
            signals=readings,
            layers=layers,
            delegates={"gpu": {"unsupported": gpu.unsupported(program)}},
            tensors=[key for key, x in self._emitted.tensors.items() if x.place[0] in made],
        )

    def _share(self, types: Types) -> float:
        """The share of the weights that are stored as `--precision` asks."""
        narrow = sum(x.weights for x in types if types[x].startswith(self._request.precision))
        return narrow / total if (total := sum(x.weights for x in types)) else 1.0

    def _best(self) -> Types:
        probe, progress = self._probe, self._request.progress
        progress("Measuring the quantised model")
        if not probe.held_out or self._meets_budget(self._narrowest):
            return self._narrowest
        cases = (probe.tuning or probe.held_out)[:RANKING_SAMPLES]
        for number, layer in enumerate(self._open, 1):
            progress(f"Measuring what each layer costs: {number} of {len(self._open)}")
            self._costs[layer] = self._lowest(self._widest | {layer: self._narrowest[layer]}, cases)
        steps = [self._narrowest]  # each has one more wide layer
        for layer in sorted(self._open, key=self._costs.__getitem__):
            wider = (steps[-1] | {layer: x} for x in self._scheme.choices(layer)[:0:-1])
            steps += [types for types in wider if self._share(types) >= LEAST_SHARE][:1]

        def suffices(count: int) -> bool:
            progress(f"Trying with {count} of {len(self._open)} layers in a wider type")
            return self._meets_budget(steps[count])

        # The ratio rises only roughly with each step, but any step found before the last suffices.
        last = len(steps) - 1
        return steps[bisect.bisect_left(range(last), True, min(last, 1), key=suffices)]

    def _meets_budget(self, types: Types) -> bool:
        sets = filter(None, (self._probe.held_out, self._probe.tuning))
        return all(self._lowest(types, cases) >= self._request.min_snr for cases in sets)

    def _lowest(self, types: Types, cases: Cases) -> float:
        """The dB of the worst signal."""
        try:
            lowest = worst(self._probe.readings(self._scheme.apply(types), cases))
        except RuntimeError:  # a kernel rejects its grids, so its layer has to stay wide
            return -math.inf
        return lowest[1] if lowest else math.inf


def _rounded(ratio: float | None) -> float | None:
    return None if ratio is None or not math.isfinite(ratio) else round(ratio, 1)
