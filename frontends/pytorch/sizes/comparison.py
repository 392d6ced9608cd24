"""Compares an exported graph with its source at given sizes."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from irconv.core.onnx_io import trial_run
from irconv.frontends.pytorch import eager, interpreter
from irconv.frontends.pytorch.calls import Shape, Sizes, Tensors, shape_at
from irconv.frontends.pytorch.loading.saved_files import array

TOLERANCE = 1e-5  # both sides run PyTorch's kernels
ONNX_TOLERANCE = 1e-3

Results = list[np.ndarray]


class Verdict(enum.Enum):
    AGREES = enum.auto()
    DIFFERS = enum.auto()
    REJECTED = enum.auto()  # by the source itself


@dataclass
class Comparison:
    """A source and its program, and how to make inputs for both."""

    forward: Callable[[Tensors], Any]
    program: ExportedProgram
    shapes: Mapping[str, Shape]
    dtypes: Mapping[str, torch.dtype]
    fixed: Tensors
    traced_at: Sizes

    def verdict(self, sizes: Sizes) -> Verdict:
        """Whether the program gives the source's results at these sizes."""
        for fill in self._fills:
            feed = self._feed(sizes, fill)
            if (expected := self._expected(feed)) is None:
                continue
            got = self._got(feed)
            if got is None or [x.shape for x in got] != [x.shape for x in expected]:
                return Verdict.DIFFERS
            if eager.same_results(got, expected, TOLERANCE):
                return Verdict.AGREES
            return self._verdict_on_values(sizes)
        return Verdict.REJECTED

    def misleads(self, sizes: Sizes) -> bool:
        """Whether the program gives a wrong result at these sizes, and not just an error."""
        return self.verdict(sizes) is Verdict.DIFFERS and self.runs(sizes)

    def runs(self, sizes: Sizes) -> bool:
        """Whether the program's graph gives any result at these sizes, its guards aside."""
        return self._got(self._feed(sizes, "ones")) is not None

    def _verdict_on_values(self, sizes: Sizes) -> Verdict:
        """Values that differ at the traced sizes too are no guard's fault."""
        if self._agrees(self.traced_at, "noise") and self._agrees(self.traced_at, "zeros"):
            return Verdict.DIFFERS
        is_due_to_size = self._agrees(self.traced_at, "ones") and not self._agrees(sizes, "ones")
        return Verdict.DIFFERS if is_due_to_size else Verdict.AGREES

    def onnx_differs(self, model: ir.Model, sides: Sequence[Sizes]) -> list[Sizes]:
        """The sizes at which the ONNX graph differs from the source, if it agrees as traced."""
        cases = [(sizes, self._feed(sizes, "ones")) for sizes in (self.traced_at, *sides)]
        known = [(s, feed, y) for s, feed in cases if (y := self._expected(feed)) is not None]
        if len(known) < 2 or known[0][0] is not self.traced_at:
            return []
        names = [str(value.name) for value in model.graph.inputs]
        feeds = [dict(zip(names, map(array, feed.values()), strict=True)) for _, feed, _ in known]
        agreed = [
            not isinstance(got, str) and eager.same_results(got, expected, ONNX_TOLERANCE)
            for got, (*_, expected) in zip(trial_run.outcomes(model, feeds), known, strict=True)
        ]
        differing = [case[0] for case, agrees in zip(known, agreed, strict=True) if not agrees]
        return differing if agreed[0] else []

    @functools.cached_property
    def _fills(self) -> list[str]:
        is_float = all(dtype.is_floating_point for dtype in self.dtypes.values())
        return ["noise"] if is_float else ["noise", "zeros"]

    def _agrees(self, sizes: Sizes, fill: str) -> bool:
        feed = self._feed(sizes, fill)
        if (expected := self._expected(feed)) is None:
            return True
        got = self._got(feed)
        return got is not None and eager.same_results(got, expected, TOLERANCE)

    def _feed(self, sizes: Sizes, fill: str) -> dict[str, torch.Tensor]:
        """Floats are always noise. `fill` says what integers and flags are."""
        feed = {}
        for seed, (name, shape) in enumerate(self.shapes.items()):
            feed[name] = tensor = eager.noise(shape_at(shape, sizes), self.dtypes[name], seed)
            if fill != "noise" and not tensor.is_floating_point():
                tensor.fill_(fill == "ones")
        return feed | dict(self.fixed)

    def _expected(self, feed: Tensors) -> Results | None:
        return _attempt(lambda: self.forward(feed))

    def _got(self, feed: Tensors) -> Results | None:
        return _attempt(lambda: interpreter.run(self.program, list(feed.values())))


def _attempt(run: Callable[[], Any]) -> Results | None:
    try:
        with eager.repeatable():
            return eager.arrays(run())
    except MemoryError:
        raise
    except Exception:
        return None
