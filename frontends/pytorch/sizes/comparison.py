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
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument

from irconv.core.onnx_io import trial_run
from irconv.frontends.pytorch import eager, graphs
from irconv.frontends.pytorch.calls import Call, Shape, Sizes, Tensors, shape_at
from irconv.frontends.pytorch.loops.operators import repeat
from irconv.frontends.pytorch.sizes import squeezes
from irconv.frontends.pytorch.sizes.guards import Trace
from irconv.frontends.pytorch.tensors import array
from irconv.frontends.pytorch.tracing import paths

aten = torch.ops.aten
_CHECKS = {aten._assert_scalar.default, aten._assert_tensor_metadata.default}
TOLERANCE = 1e-5  # both sides run PyTorch's kernels
ONNX_TOLERANCE = 1e-3

Results = list[np.ndarray]


class Verdict(enum.Enum):
    """How a program compares with its source at one set of sizes."""

    AGREES = enum.auto()
    DIFFERS = enum.auto()
    REJECTED = enum.auto()  # by the source itself


@dataclass
class Comparison:
    """Runs a source and its program on the same inputs, at any sizes."""

    forward: Callable[[Tensors], Any]
    program: ExportedProgram
    shapes: Mapping[str, Shape]
    dtypes: Mapping[str, torch.dtype]
    fixed: Tensors
    traced_at: Sizes
    samples: Callable[[Sizes], Tensors] | None = None  # inputs that the source is known to take

    @staticmethod
    def of(forward: Callable[[Tensors], Any], trace: Trace, call: Call, at: Sizes) -> Comparison:
        """Compare a module with its trace."""
        program = squeezes.without_free_axes(trace.program)
        samples = call.examples if call.samples else None
        return Comparison(forward, program, call.shapes, call.dtypes, call.fixed, at, samples)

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
                return Verdict.DIFFERS if self._fails_on_some(sizes, fill) else Verdict.AGREES
            return self._verdict_on_values(sizes)
        return Verdict.REJECTED

    def _fails_on_some(self, sizes: Sizes, tried: str) -> bool:
        """Whether the program raises on other integers that the source takes, at larger sizes.

        Positions that count tokens reach the end of their table only if no token is padding.
        """
        sums = (x for x in graphs.calls(self.program.graph_module) if graphs.name(x) == "cumsum")
        is_near = all(sizes[name] <= 2 * size for name, size in self.traced_at.items())
        if self.samples or is_near or all(map(graphs.is_float, sums)):
            return False
        feeds = (self._feed(sizes, fill) for fill in self._fills if fill != tried)
        return any(self._got(x) is None and self._expected(x) is not None for x in feeds)

    def is_silently_wrong(self, sizes: Sizes) -> bool:
        """Whether the program gives a wrong result at these sizes, and not just an error."""
        return self.runs(sizes) and self.verdict(sizes) is Verdict.DIFFERS

    def fails_at(self, sizes: Sizes) -> bool:
        """Whether the program raises an error at these sizes, and the source does not."""
        return not self.runs(sizes) and self.verdict(sizes) is Verdict.DIFFERS

    def runs(self, sizes: Sizes) -> bool:
        """Whether the program gives any result at these sizes, when its guards are ignored."""
        return self._got(self._feed(sizes, "ones")) is not None

    def _verdict_on_values(self, sizes: Sizes) -> Verdict:
        """A difference that also shows at the traced sizes is not caused by a guard."""
        if self._agrees(self.traced_at, "noise") and self._agrees(self.traced_at, "zeros"):
            return Verdict.DIFFERS
        is_due_to_size = self._agrees(self.traced_at, "ones") and not self._agrees(sizes, "ones")
        return Verdict.DIFFERS if is_due_to_size else Verdict.AGREES

    def onnx_differs(self, model: ir.Model, sides: Sequence[Sizes]) -> list[Sizes]:
        """The sizes at which the ONNX graph is wrong. Empty if it is wrong as traced too."""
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
        return ["noise"] if is_float else ["noise", "zeros", "ones"]

    def _agrees(self, sizes: Sizes, fill: str) -> bool:
        feed = self._feed(sizes, fill)
        if (expected := self._expected(feed)) is None:
            return True
        got = self._got(feed)
        return got is not None and eager.same_results(got, expected, TOLERANCE)

    def _feed(self, sizes: Sizes, fill: str) -> dict[str, torch.Tensor]:
        """Floats are always noise. `fill` says what integers and flags are."""
        if self.samples is not None:
            return dict(self.samples(sizes))
        feed = {}
        for seed, (name, shape) in enumerate(self.shapes.items()):
            feed[name] = tensor = eager.noise(shape_at(shape, sizes), self.dtypes[name], seed)
            if fill != "noise" and not tensor.is_floating_point():
                tensor.fill_(fill == "ones")
        return feed | dict(self.fixed)

    def _expected(self, feed: Tensors) -> Results | None:
        return _attempt(lambda: self.forward(feed))

    def _got(self, feed: Tensors) -> Results | None:
        return _attempt(lambda: _run_unguarded(self.program, list(feed.values())))


def _attempt(run: Callable[[], Any]) -> Results | None:
    try:
        with eager.restoring_rng():
            return eager.arrays(run())
    except MemoryError:
        raise
    except Exception:
        return None


class _Unguarded(torch.fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target in _CHECKS:
            return None
        if target is repeat:
            return repeat(_Unguarded(args[0]).run, *args[1:])
        # Whether a view is possible depends on strides, which mean nothing in ONNX.
        return (aten.reshape.default if target is aten.view.default else target)(*args, **kwargs)


class _AllPaths(_Unguarded):
    """For a model that branches on values. A path that it does not take may fail."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        call = functools.partial(super().call_function, target, args, kwargs)
        return paths.run_lazily(target, args, kwargs, call)


def _run_unguarded(program: ExportedProgram, tensors: Sequence[torch.Tensor]) -> list[Any]:
    """Run the program's graph on these tensors, skipping PyTorch's checks of its guards."""
    held, given = {**program.state_dict, **program.constants}, iter(tensors)
    inputs = []
    for spec in program.graph_signature.input_specs:
        if spec.kind is InputKind.USER_INPUT:
            is_tensor = isinstance(spec.arg, TensorArgument)
            inputs.append(next(given).clone() if is_tensor else getattr(spec.arg, "value", None))
        else:
            item = held.get(str(spec.target))
            may_be_written = spec.kind is not InputKind.PARAMETER and torch.is_tensor(item)
            inputs.append(item.clone() if may_be_written else item)  # type: ignore[union-attr]
    with torch.no_grad():
        interpreter = _AllPaths if paths.are_in(program) else _Unguarded
        results = interpreter(program.graph_module).run(*inputs, enable_io_processing=False)
    pairs = zip(program.graph_signature.output_specs, results, strict=True)
    return [result for spec, result in pairs if spec.kind is OutputKind.USER_OUTPUT]
