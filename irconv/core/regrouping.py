"""The provenance of trained weights that are cut and joined, as recurrent layers' gates are.

It stays exact, so that each element of a built weight can be traced to the source's.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from irconv.core.provenance import WeightOrigin

Shape = tuple[int, ...]
Ranges = tuple[tuple[int, int], ...]
Part = tuple[WeightOrigin | None, Shape]  # None for zeros that a front end made up


def runs(indices: Sequence[int]) -> Ranges:
    """Compress indices into (start, stop) ranges."""
    groups = itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    rows = ([int(index) for _, index in group] for _, group in groups)
    return tuple((row[0], row[-1] + 1) for row in rows)


def indices_of(ranges: Sequence[tuple[int, int]]) -> np.ndarray:
    """The indices in these (start, stop) ranges. It is the inverse of `runs`."""
    return np.concatenate([np.arange(*bounds) for bounds in ranges])


def taken(whole: Part, axis: int, ranges: Ranges) -> WeightOrigin | None:
    """The origin of these ranges of one axis. A slice of one joined part takes that part's name."""
    origin, shape = whole
    ranges = runs(indices_of(ranges).tolist())
    if origin is None or ranges == ((0, shape[axis]),):
        return origin
    detail: Any
    step, detail = (origin.steps or (("", None),))[-1]
    if step == "take" and detail[0] == axis:
        composed = indices_of(detail[1])[indices_of(ranges)]
        return replace(origin, steps=origin.steps[:-1]).then(
            "take", (axis, runs(composed.tolist()))
        )
    if step != "join" or detail[0] != axis:
        return origin.then("take", (axis, ranges))
    pieces: list[Part] = []
    for start, stop in ranges:
        offset = 0
        for part, own in detail[1]:
            low, high = max(start - offset, 0), min(stop - offset, own[axis])
            if low < high:
                cut = (*own[:axis], high - low, *own[axis + 1 :])
                pieces.append((taken((part, own), axis, ((low, high),)), cut))
            offset += own[axis]
    return joined(pieces, axis)


def joined(parts: Sequence[Part], axis: int) -> WeightOrigin | None:
    """The origin of these parts, concatenated along `axis`."""
    named = [origin for origin, _ in parts if origin is not None]
    if not named or len(parts) == 1:
        return parts[0][0]
    cuts = [_as_cut(origin, axis) for origin in named]
    if len(named) == len(parts) and all(base == cuts[0][0] and ranges for base, ranges in cuts):
        indices = indices_of([bounds for _, ranges in cuts for bounds in ranges])
        return cuts[0][0].then("take", (axis, runs(indices.tolist())))
    return replace(named[0], steps=(("join", (axis, tuple(parts))),))


def _as_cut(origin: WeightOrigin, axis: int) -> tuple[WeightOrigin, Ranges]:
    if origin.steps and origin.steps[-1][0] == "take" and origin.steps[-1][1][0] == axis:
        return replace(origin, steps=origin.steps[:-1]), origin.steps[-1][1][1]
    return origin, ()


def replay(origin: WeightOrigin, gradients: Mapping[str, np.ndarray]) -> np.ndarray:
    """A built weight's gradient, from those of the source's weights. NaN where it has no source.

    Raises:
        KeyError: A source weight is missing.
        ValueError: The weight was computed, so its elements cannot be traced.
    """
    steps = origin.steps
    if steps and steps[0][0] == "join":
        (_, (axis, parts)), steps = steps[0], steps[1:]
        arrays = [replay(x, gradients) if x else np.full(shape, np.nan) for x, shape in parts]
        result = np.concatenate(arrays, axis)
    else:
        result = np.asarray(gradients[origin.name])
    for step, detail in steps:
        if step == "transpose":
            result = result.transpose(detail)
        elif step == "reshape":
            result = result.reshape(detail[1])
        elif step == "take":
            result = result.take(indices_of(detail[1]), detail[0])
        elif step != "add":  # both terms of a sum have the sum's gradient
            raise ValueError(f"{origin.name!r} went through a computation")
    return result
