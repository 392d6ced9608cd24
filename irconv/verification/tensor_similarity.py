"""How alike the tensors of two models are, whatever their layouts, judged by a sample of each."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping

import numpy as np

from irconv.core import axes
from irconv.core.axes import Perm
from irconv.verification.metrics import MASK

SAMPLE = 192  # elements
FEWEST = 4  # elements; fewer are alike by chance
ALIKE = 0.3  # the distance, relative to the norm, up to which two tensors may be one

View = tuple[str, Perm]  # a tensor of the other model, transposed


def matches(own: Mapping[str, np.ndarray], other: Mapping[str, np.ndarray]) -> dict[str, View]:
    """Pair the tensors that are each other's nearest neighbour, or nearly so."""
    groups: dict[int, tuple[list[str], list[View]]] = collections.defaultdict(lambda: ([], []))
    for name, array in own.items():
        groups[array.size][0].append(name)
    for name, array in other.items():
        groups[array.size][1].extend((name, perm) for perm in _layouts(array.ndim))
    found = {}
    for size, (names, views) in groups.items():
        if size < FEWEST or not names or not views:
            continue
        samples = np.array([_sample(own[name]) for name in names])
        table = _distances(samples, np.array([_sample(other[x].transpose(p)) for x, p in views]))
        table[np.ptp(samples, axis=1) == 0] = np.inf  # one value throughout tells nothing
        least: dict[str, float] = {}
        for (name, _), value in zip(views, table.min(axis=0), strict=True):
            least[name] = min(least.get(name, np.inf), value)
        for name, row in zip(names, table, strict=True):
            if (best := row.min()) > ALIKE:
                continue
            tied = [views[index] for index in np.flatnonzero(row <= best + 1e-9)]
            view = min(tied, key=lambda v: other[v[0]].transpose(v[1]).shape != own[name].shape)
            if best <= 2 * least[view[0]] + 1e-5:
                found[name] = view
    return found


def nearest_layout(own: np.ndarray, other: np.ndarray) -> tuple[float, Perm]:
    """The distance, and how to transpose `other`. Layouts that give the same shape come first."""
    perms = _layouts(other.ndim)
    if own.size != other.size or not own.size:
        return np.inf, perms[0]
    perms = [perm for perm in perms if axes.permute(other.shape, perm) == own.shape] or perms
    (row,) = _distances(_sample(own)[None], np.array([_sample(other.transpose(p)) for p in perms]))
    return float(row.min()), perms[int(row.argmin())]


def _layouts(rank: int) -> list[Perm]:
    """The permutations to try: none, channels moved, and two swaps of trailing axes."""
    perms = [axes.identity(rank)]
    if rank >= 2:
        perms += [axes.to_first(rank), axes.to_last(rank), axes.moving(rank, -1, -2)]
    if rank >= 3:
        perms.append(axes.moving(rank, -2, -3))
    return list(dict.fromkeys(perms))


def _sample(array: np.ndarray) -> np.ndarray:
    """Sample by flat index, so that a reshape does not matter."""
    values = array.flat[_places(array.size)].astype(np.float64)
    return np.where(np.abs(values) < MASK, values, 0)


@functools.lru_cache(256)
def _places(size: int) -> np.ndarray:
    return np.arange(size) if size <= SAMPLE else np.random.default_rng(0).integers(0, size, SAMPLE)


def _distances(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    from scipy.spatial.distance import cdist  # slow to import, and most checks never get here

    return cdist(own, other) / np.maximum(np.linalg.norm(own, axis=1, keepdims=True), 1e-30)
