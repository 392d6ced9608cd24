"""Quantises as many layers as the error budget allows.

All layers are tried first. If that misses the budget, each is quantised alone to see what it costs,
and a bisection finds how few of the costliest must stay wide.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from irconv.backends.tflite import flatbuffer, gpu, running
from irconv.backends.tflite.program import FLOAT, Subgraph, Tensor
from irconv.backends.tflite.quantising.schemes import Integers, Layer, Ranges, Scheme, WeightsOnly
from irconv.core import axes
from irconv.core.errors import UnsupportedError
from irconv.core.fidelity import Meter, Signal, Tensors, worst
from irconv.core.interfaces.quantising import LayerError, Quantisation, Request, Sample
from irconv.core.interfaces.target import Emitted

RANKING_SAMPLES = 8  # each layer's cost is measured on so many
TUNING_SAMPLES = 32  # of the calibration samples, so many must meet the budget too
MOST_WIDE = 0.5  # the share of the weights that may stay wide


class Search:
    def __init__(self, main: Subgraph, emitted: Emitted, request: Request) -> None:
        self._main, self._emitted, self._request = main, emitted, request
        self._signals = request.signals
        self._tuning = request.calibration[:TUNING_SAMPLES]
        samples = [*self._tuning, *request.held_out]
        self._expected = dict(zip(map(id, samples), self._run(main, samples), strict=True))
        self._scheme: Scheme
        if request.precision == "int8":
            self._scheme = Integers(main, self._ranges())
        else:
            self._scheme = WeightsOnly(main, request.precision)
        self._costs: dict[Layer, float] = {}  # the dB with that layer alone quantised

    def write(self, path: Path) -> Quantisation:
        """Replace the float file with the best that was found, even if that misses the budget."""
        wide, float_bytes = self._fewest_wide(), path.stat().st_size
        program = self._without(wide)
        if self._request.held_out and self._lowest(program, self._request.held_out[:1]) is None:
            raise UnsupportedError(
                f"LiteRT cannot run this model with --precision {self._request.precision}.\n"
                "Build it with --precision int8-weights or float16."
            )
        path.write_bytes(flatbuffer.pack(program))
        ratios, total = self._layer_ratios(program), sum(x.weights for x in self._scheme.layers)
        layers = [
            LayerError(
                node=layer.operators[0].node,
                operators=[item.code for item in layer.operators],
                weights=layer.weights,
                type=self._scheme.wide if layer in wide else self._request.precision,
                snr=_rounded(ratios.get(layer)),
                snr_alone=_rounded(self._costs.get(layer)),
            )
            for layer in self._scheme.layers
        ]
        made = {y.name for item in program.operators for y in item.outputs}
        meter = self._meter(program, self._request.held_out)
        return Quantisation(
            precision=self._request.precision,
            min_snr=self._request.min_snr,
            bytes=path.stat().st_size,
            float_bytes=float_bytes,
            calibration_samples=len(self._request.calibration),
            measured_samples=len(self._request.held_out),
            share=1 - sum(layer.weights for layer in wide) / total if total else 1.0,
            signals=meter.readings(),
            layers=layers,
            delegates={"gpu": {"unsupported": gpu.unsupported(program)}},
            tensors={k: x for k, x in self._emitted.tensors.items() if x.place[0] in made},
        )

    def _fewest_wide(self) -> list[Layer]:
        layers, progress = self._scheme.layers, self._request.progress
        progress("Measuring the quantised model")
        if not self._request.held_out or self._meets_budget([]):
            return []
        samples = (self._tuning or self._request.held_out)[:RANKING_SAMPLES]
        for number, layer in enumerate(layers, 1):
            progress(f"Measuring what each layer costs: {number} of {len(layers)}")
            found = self._lowest(self._scheme.apply({layer}), samples)
            self._costs[layer] = -math.inf if found is None else found
        ranked, spare = [], MOST_WIDE * sum(layer.weights for layer in layers)
        for layer in sorted(layers, key=self._costs.__getitem__):
            if layer.weights <= spare:
                ranked.append(layer)
                spare -= layer.weights

        def suffices(count: int) -> bool:
            progress(f"Trying with {count} of {len(layers)} layers in {self._scheme.wide}")
            return self._meets_budget(ranked[:count])

        return ranked[: bisect.bisect_left(range(len(ranked)), True, 1, key=suffices)]

    def _without(self, wide: Collection[Layer]) -> Subgraph:
        return self._scheme.apply(set(self._scheme.layers).difference(wide))

    def _meets_budget(self, wide: Collection[Layer]) -> bool:
        program, least = self._without(wide), self._request.min_snr
        found = (self._lowest(program, x) for x in (self._request.held_out, self._tuning) if x)
        return all(ratio is not None and ratio >= least for ratio in found)

    def _lowest(self, program: Subgraph, samples: Sequence[Sample]) -> float | None:
        """The dB of the worst signal, or None if LiteRT refuses the program."""
        try:
            lowest = worst(self._meter(program, samples).readings())
        except RuntimeError:
            return None
        return lowest[1] if lowest else math.inf

    def _meter(self, program: Subgraph, samples: Sequence[Sample]) -> Meter:
        meter = Meter(self._signals)
        for sample, tensors in zip(samples, self._run(program, samples), strict=True):
            meter.add(tensors, self._expected[id(sample)])
        return meter

    def _run(self, program: Subgraph, samples: Sequence[Sample]) -> Iterator[Tensors]:
        """The tensors of the signals, in the source's layout."""
        places = {x.tensor: self._emitted.tensors[x.tensor] for x in self._signals if x.is_inner}
        ports = {port.source_name: port for port in self._emitted.outputs}
        for seen in self._watch(program, {x.place[0] for x in places.values()}, samples):
            found = {key: (running.at(x.place, seen), x.perm) for key, x in places.items()}
            found |= {key: (seen[port.name], port.perm) for key, port in ports.items()}
            yield {key: x.transpose(axes.inverse(p)) if p else x for key, (x, p) in found.items()}

    def _watch(
        self, program: Subgraph, names: Collection[str], samples: Sequence[Sample]
    ) -> Iterator[Tensors]:
        """Run each sample for the outputs and the tensors of these names."""
        if not samples:
            return
        watched = [y for item in program.operators for y in item.outputs if y.name in names]
        session = running.Session(flatbuffer.pack(program, watched))
        for sample in samples:
            ports = zip(self._emitted.inputs, sample, strict=True)
            yield session.run({p.name: x.transpose(p.perm) if p.perm else x for p, x in ports})

    def _ranges(self) -> Ranges:
        """The least and the greatest value of each float tensor over the calibration samples."""
        main, samples = self._main, self._request.calibration
        tensors = [y for item in main.operators for y in item.outputs if y.dtype == FLOAT]
        for number, tensor in enumerate(tensors):
            tensor.name = tensor.name or f"({number})"
        ranges: dict[Tensor, tuple[float, float]] = {}
        runs = self._watch(main, {y.name for y in tensors}, samples)
        for number, (sample, seen) in enumerate(zip(samples, runs, strict=True), 1):
            self._request.progress(f"Calibrating: sample {number} of {len(samples)}")
            given = zip(main.inputs, sample, strict=True)
            for tensor, x in (*given, *((y, seen[y.name]) for y in tensors)):
                if tensor.dtype == FLOAT and x.size:
                    low, high = ranges.get(tensor, (0.0, 0.0))
                    ranges[tensor] = (
                        float(np.minimum(low, x.min())),
                        float(np.maximum(high, x.max())),
                    )
        return ranges

    def _layer_ratios(self, program: Subgraph) -> dict[Layer, float | None]:
        """The dB of each layer's result, which holds the errors of all layers before it."""
        samples = self._request.held_out[:RANKING_SAMPLES]
        names = {layer: layer.operators[-1].outputs[0].name for layer in self._scheme.layers}
        made = ({y.name for x in p.operators for y in x.outputs} for p in (program, self._main))
        watched = functools.reduce(set.intersection, made, set(names.values()) - {""})
        meter = Meter([Signal(name) for name in watched])
        runs = (self._watch(item, watched, samples) for item in (program, self._main))
        for got, want in zip(*runs, strict=True):
            meter.add(got, want)
        ratios = {item.signal.tensor: item.snr for item in meter.readings()}
        return {layer: ratios[name] for layer, name in names.items() if name in ratios}


def _rounded(ratio: float | None) -> float | None:
    return None if ratio is None or not math.isfinite(ratio) else round(ratio, 1)
