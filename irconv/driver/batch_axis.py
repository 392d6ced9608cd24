"""`--input` with another batch than the source fixes: each sample must get its own result."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.constraints import Constraints, size_axes
from irconv.core.errors import UsageError
from irconv.core.graph import Dim, dims, dtype, is_tensor, kind, walk
from irconv.core.interfaces.source import OWN_SHAPES, Source
from irconv.core.interfaces.trainee import Trainee
from irconv.core.onnx_io import trial_run
from irconv.core.training import Dropped
from irconv.passes.enter import batch as batch_pass
from irconv.passes.enter.batch import Batch

TOLERANCE = 1e-3
_PARTS = 3  # so many batches of the old size make the one that is tried
_OTHER_SIZES = (32, 224)  # tried in turn for the sizes that the source leaves free
_LOUD = 1e5  # 100 dB, past the floor of a spectrogram
_LARGEST_SETTING = 4  # elements; so few may be an image's size or scale, which sets the work

Feed = dict[str, np.ndarray]
Shapes = Mapping[str, Sequence[Dim | None]]
Axes = dict[str, int | None]  # by output; None for one that is the same for all samples


class _Unconfirmed(Exception):
    """The graph could not be shown to take another batch. The text says why."""


class _DoesNotRun(_Unconfirmed):
    """The graph does not run even with the batch that it was exported for."""


def free_batch(model: ir.Model, declared: Shapes, source: Source) -> Source:
    """Adapt the model to its inputs' batch, and give the source that takes this batch too.

    `declared` has the shapes that the source gave those inputs.
    """
    takes_any_size = source.framework is None or OWN_SHAPES in model.meta
    declared = {**declared, **model.meta.get(OWN_SHAPES, {})}
    if (batch := _changed_batch(model, declared)) is None:
        return source
    exported = _with_shapes(model, declared)
    # Unless it spells its batch, a graph says what it does at any size.
    is_defined = not batch_pass.follow(model, exported, batch) and takes_any_size
    if is_defined and batch.size > 1:  # a long first axis need not be a batch
        return source
    try:
        axes = _output_axes(model, exported, batch)
    except _Unconfirmed as problem:
        if is_defined and isinstance(problem, _DoesNotRun):
            return source
        raise UsageError(
            f"--input {next(iter(batch.axes))}: the model was exported for a batch of "
            f"{batch.size}, and irconv cannot change that: {problem}.\n"
            f"Keep the {batch.size}, or export the model again with that axis free."
        ) from None
    return source if is_defined or source.framework is None else _InParts(source, batch, axes)


def _changed_batch(model: ir.Model, declared: Shapes) -> Batch | None:
    changes = [
        (str(value.name), axis, (old, new))
        for value in model.graph.inputs
        if is_tensor(value) and len(shape := declared.get(str(value.name), ())) == len(dims(value))
        for axis, (old, new) in enumerate(zip(shape, dims(value), strict=True))
        if isinstance(old, int) and old > 0 and old != new
    ]
    if (first := next((change for _, axis, change in changes if axis == 0), None)) is None:
        return None
    axes: dict[str, int] = {}
    for name, axis, change in changes:
        if change == first:
            axes.setdefault(name, axis)
    return Batch(first[0], axes)


def _with_shapes(model: ir.Model, shapes: Shapes) -> ir.Model:
    """A copy whose inputs take the numbers in `shapes`, and keep their other sizes."""
    copy = model.clone()
    for value in copy.graph.inputs:
        if is_tensor(value) and len(shape := shapes.get(str(value.name), ())) == len(dims(value)):
            pairs = zip(shape, dims(value), strict=True)
            value.shape = ir.Shape([new if isinstance(new, int) else old for new, old in pairs])
    return copy


def _output_axes(model: ir.Model, exported: ir.Model, batch: Batch) -> Axes:
    """Run a batch, and its parts one by one. Give the axis on which each output joins them."""
    if not all(map(is_tensor, exported.graph.inputs)):
        raise _DoesNotRun("it has an input that is no tensor")
    for size in _OTHER_SIZES if size_axes(exported) else _OTHER_SIZES[:1]:
        parts = _samples(exported, batch, size)
        *singles, again = outcomes = trial_run.outcomes(exported, [*parts, parts[0]])
        if not (errors := [item for item in outcomes if isinstance(item, str)]):
            break
    else:
        raise _DoesNotRun(f"it does not run on made-up inputs ({errors[0]})")
    feed = _joined(parts, batch)
    shapes = {name: item.shape for name, item in feed.items()}
    uneven = feed if _quantises(exported) else _joined(_with_extremes(parts), batch)
    whole, beside_extremes = trial_run.outcomes(_with_shapes(model, shapes), [feed, uneven])
    if isinstance(whole, str):
        raise _Unconfirmed(f"a larger batch fails ({whole})")
    axes: Axes = {}
    for index, value in enumerate(model.graph.outputs):
        name, results = str(value.name), [np.asarray(single[index]) for single in singles]
        is_random = not trial_run.agree(np.asarray(again[index]), results[0], TOLERANCE)
        axes[name] = axis = _joining_axis(whole[index], results, is_random, name)
        if not (is_random or axis is None or isinstance(beside_extremes, str)):
            first = beside_extremes[index][(slice(None),) * axis + (slice(results[0].shape[axis]),)]
            if not trial_run.agree(first, results[0], TOLERANCE):
                raise _Unconfirmed(f"in a larger batch, {name!r} depends on the other samples")
    return axes


def _joined(parts: Sequence[Feed], batch: Batch) -> Feed:
    return parts[0] | {
        name: np.concatenate([part[name] for part in parts], axis)
        for name, axis in batch.axes.items()
    }


def _with_extremes(parts: Sequence[Feed]) -> list[Feed]:
    """Make the later samples very loud and silent, to expose a maximum over the whole batch."""

    def scaled(array: np.ndarray, factor: float) -> np.ndarray:
        if not dtypes.is_float(array.dtype) or array.size <= _LARGEST_SETTING:
            return array
        return array * array.dtype.type(min(factor, float(dtypes.finfo(array.dtype).max) / 8))

    pairs = zip(parts[1:], (_LOUD, 0), strict=True)
    return [parts[0], *({name: scaled(x, by) for name, x in part.items()} for part, by in pairs)]


def _quantises(model: ir.Model) -> bool:
    """Whether it quantises at run time. Other samples then change the range, and the rounding."""
    return any(kind(node).endswith("DynamicQuantizeLinear") for node in walk(model.graph))


def _samples(exported: ir.Model, batch: Batch, size: int) -> list[Feed]:
    """Feeds that differ only in the inputs that have a batch."""
    wanted = dict.fromkeys(size_axes(exported), size)
    sizes = Constraints.of(exported).nearest(wanted) or wanted
    generator = np.random.default_rng(0)

    def made_up(value: ir.Value) -> np.ndarray:
        shape = [dim if isinstance(dim, int) else sizes[str(dim)] for dim in dims(value)]
        if value.dtype is not None and value.dtype.is_floating_point():
            return generator.standard_normal(shape).astype(dtype(value))
        return generator.integers(256 if dtype(value) == np.uint8 else 2, size=shape).astype(
            dtype(value)
        )

    inputs = {str(value.name): value for value in exported.graph.inputs}
    first = {name: made_up(value) for name, value in inputs.items()}
    if _quantises(exported):
        return [first] * _PARTS
    others = ({name: made_up(inputs[name]) for name in batch.axes} for _ in range(_PARTS - 1))
    return [first, *(first | other for other in others)]


def _joining_axis(
    whole: np.ndarray, parts: Sequence[np.ndarray], is_random: bool, name: str
) -> int | None:
    def agrees(expected: np.ndarray) -> bool:
        if is_random:
            return whole.shape == expected.shape
        return trial_run.agree(whole, expected, TOLERANCE)

    if all(map(agrees, parts)):
        return None
    for axis in range(parts[0].ndim):
        others = {part.shape[:axis] + part.shape[axis + 1 :] for part in parts}
        if len(others) == 1 and agrees(np.concatenate(parts, axis)):
            return axis
    raise _Unconfirmed(f"in a larger batch, {name!r} is not each sample's own result")


class _InParts(Source):
    """A source that takes one batch size, run as often as a larger batch needs."""

    def __init__(self, source: Source, batch: Batch, axes: Axes) -> None:
        self._source, self._batch, self._axes = source, batch, axes
        self.title, self.files, self.notes = source.title, source.files, source.notes
        self.framework, self.selects_ports = source.framework, source.selects_ports

    def lower(self) -> ir.Model:
        return self._source.lower()

    def trainee(
        self, inputs: Sequence[str], outputs: Sequence[str], dropped: Sequence[Dropped]
    ) -> Trainee:
        return self._source.trainee(inputs, outputs, dropped)

    def run(
        self, feed: Mapping[str, np.ndarray], outputs: Sequence[str]
    ) -> list[np.ndarray] | None:
        size, axes = self._batch.size, self._batch.axes
        count = max(feed[name].shape[axis] for name, axis in axes.items())
        if not count or not set(outputs) <= self._axes.keys():
            return None
        parts, padded = [], math.ceil(count / size) * size
        for start in range(0, padded, size):
            rows = range(start, start + size)  # the last sample fills the last part
            part = {name: feed[name].take(rows, axis, mode="clip") for name, axis in axes.items()}
            if (results := self._source.run({**feed, **part}, outputs)) is None:
                return None
            parts.append(results)
        joined = []
        for name, pieces in zip(outputs, zip(*parts, strict=True), strict=True):
            if (axis := self._axes[name]) is None:
                joined.append(pieces[0])
            else:
                whole = np.concatenate(pieces, axis)
                joined.append(whole.take(range(whole.shape[axis] * count // padded), axis))
        return joined
