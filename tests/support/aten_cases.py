"""Calls of PyTorch functions, imported many at a time and compared with eager PyTorch."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
import torch
from helpers import run
from onnx.reference import ReferenceEvaluator
from torch.utils import _pytree as pytree

from irconv import SourceError
from irconv.frontends.pytorch.aten.lowering import ExpansionMode
from irconv.frontends.pytorch.tracing import programs

INF = float("inf")
FINITE = [
    sign * n for n in (0.0, 1e-8, 1e-3, 0.5, 1, 1.5, 2.5, 7, 30, 100, 1e4) for sign in (1, -1)
]
INFINITE = [0.0, 1, -1, 2.5, -3, INF, -INF]
INTEGERS = [0, *(sign * n for n in (1, 2, 7, 2**24 + 1, 2**31 + 11, 2**53 + 1) for sign in (1, -1))]


@dataclass
class Case:
    """The function is traced on the first feed. Axes whose size differs in another are free."""

    name: str
    function: Callable
    feeds: Sequence[Sequence[torch.Tensor]]
    mixes: bool = False  # whether it sums elements, so that errors scale with the largest result


def drawn(values, *shape, seed=0, dtype=None):
    """A tensor of elements that are picked from `values`."""
    picks = np.random.default_rng(seed).integers(len(values), size=shape)
    return torch.tensor(values, dtype=dtype)[torch.as_tensor(picks)].clone()


def pairs(values):
    """Two vectors that hold each pair of the values."""
    x = torch.tensor(values)
    return x.repeat_interleave(len(x)), x.repeat(len(x))


class _Together(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, feeds):
        return [_results(case, feed) for case, feed in zip(self.cases, feeds, strict=True)]


def _results(case, feed):
    results = pytree.tree_leaves(case.function(*(x.clone() for x in feed)))
    return [y.clone() for y in results if torch.is_tensor(y)]


def _free_axes(tensors):
    sizes = zip(*(x.shape for x in tensors), strict=True)
    return {axis: torch.export.Dim.AUTO for axis, seen in enumerate(sizes) if len(set(seen)) > 1}


def _imported(cases):
    """One ONNX model for each case, from one export: most of an export's time is fixed."""
    feeds = [[x.clone() for x in case.feeds[0]] for case in cases]
    free = [[_free_axes(same) for same in zip(*case.feeds, strict=True)] for case in cases]
    with torch.fx.experimental._config.patch(backed_size_oblivious=True), ExpansionMode():
        program = torch.export.export(_Together(cases), (feeds,), dynamic_shapes=(free,))
    model = programs.translate(programs.decompose(program))
    inputs, outputs = ((x.name for x in side) for side in (model.graph.inputs, model.graph.outputs))
    parts = onnx.utils.Extractor(ir.to_proto(model))
    every = [value.name for value in model.graph.inputs]
    return [
        (
            parts.extract_model(every, [next(outputs) for _ in _results(case, feed)]),
            [next(inputs) for _ in feed],
        )
        for case, feed in zip(cases, feeds, strict=True)
    ]


def outcomes(cases):
    """For each case that is not right: its name, `wrong`, `invalid` or `refused`, and why."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), torch.no_grad():
        try:
            imported = _imported(cases)
        except Exception as error:
            if len(cases) > 1:
                return outcomes(cases[: len(cases) // 2]) + outcomes(cases[len(cases) // 2 :])
            cause = "" if isinstance(error, SourceError) else "torch.export: "
            return [(cases[0].name, "refused", cause + str(error).partition("\n")[0])]
        faults = (_fault(case, *part) for case, part in zip(cases, imported, strict=True))
        return [(case.name, *fault) for case, fault in zip(cases, faults, strict=True) if fault]


def _fault(case, model, names):
    _drop_other_inputs(model, names)
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        # The import checks the graph too, and stops.
        outcome = "refused" if "has unsupported type" in str(error) else "invalid"
        return outcome, str(error).partition("\n")[0]
    for number, feed in enumerate(case.feeds):
        arrays = {name: x.numpy() for name, x in zip(names, feed, strict=True)}
        want = [y.numpy() for y in _results(case, feed)]
        if problem := _problem(model, arrays, want, _in_float64(case, feed) or want, case.mixes):
            return "wrong", f"feed {number}: {problem}"
    return None


def _drop_other_inputs(model, names):
    """A size may be read from the input of another case that has it too, so some must stay."""
    read = {name for node in model.graph.node for name in node.input}
    for value in [value for value in model.graph.input if value.name not in {*names, *read}]:
        model.graph.input.remove(value)


def _in_float64(case, feed):
    try:
        wide = [x.double() if x.dtype == torch.float32 else x for x in feed]
        return [y.numpy() for y in _results(case, wide)]
    except RuntimeError:
        return None


def _problem(model, feed, want, precise, mixes):
    """onnxruntime lacks kernels for many dtypes, and takes some integers through float64."""
    problems = []
    for runner in (run, lambda model, feed: ReferenceEvaluator(model).run(None, feed)):
        try:
            got = [np.asarray(y) for y in runner(model, feed)]
        except Exception as error:
            problems.append(f"{type(error).__name__}: {error}".partition("\n")[0])
            continue
        triples = zip(got, want, precise, strict=True)
        found = [text for item in triples if (text := _diff(*item, mixes))]
        if not found:
            return None
        problems.append(found[0])
        if any(x.dtype == np.float32 for x in feed.values()):
            break
    return problems[-1] if "NOT_IMPLEMENTED" in problems[0] else problems[0]


def _diff(got, want, precise, mixes):
    """Each float must be right to its own size, unless PyTorch's own rounding is as large."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{got.dtype}{got.shape} for {want.dtype}{want.shape}"
    is_right = got == want
    if precise.shape != want.shape:
        precise = want
    if want.dtype.kind == "f":
        sizes = np.abs(want[np.isfinite(want)].astype(np.float64))
        floor = 1e-5 * max(np.median(sizes) if sizes.size else 0, 0.1)
        floor += 1e-5 * sizes.max(initial=0) * mixes
        floor += 10 * np.nan_to_num(np.abs(want - precise), posinf=0)
        is_right = np.isclose(got, want, 2e-4, floor, equal_nan=True)
        is_right |= np.isclose(got, precise, 2e-4, floor, equal_nan=True)
    if is_right.all():
        return None
    places = np.flatnonzero(~is_right)[:3]
    return f"at {places.tolist()}: {got.flat[places].tolist()} for {want.flat[places].tolist()}"
