"""The inputs of the steps of training."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from irconv.verification import measures
from irconv.verification.baseline import Baseline
from irconv.verification.inputs import sizes as free_sizes
from irconv.verification.inputs import values
from irconv.verification.inputs.trials import Aim, Trial
from irconv.verification.inputs.values import Feed

# The largest batch for samples of so many elements. Batch statistics of 2 hide most of a gradient.
_BATCHES = (8, 2**15), (4, 2**19)
MOST_TRIES = 5
HARD_SCALE = 30


def candidates(baseline: Baseline, trials: Sequence[Trial], ids: Sequence[int]) -> list[list[Feed]]:
    """Pairs of feeds for two steps, the best first. `ids` are rows that embeddings must read."""
    found, first = baseline.found, trials[0]
    others = [x.feed for x in trials if x.aim.sort != "values"]
    pairs = [[feed, feed] for feed in others]
    if (sizes := baseline.constraints.nearest(_sizes(baseline, first))) is not None:
        if found.spread is None:
            feed = values.stretch(baseline.inputs, first.feed, sizes)
            pairs.insert(0, [feed, feed])
        else:
            feeds = [values.generate(baseline.inputs, sizes, found.spread, turn) for turn in (0, 1)]
            pairs.insert(0, [_with_rows(baseline, feeds[0], ids), feeds[1]])
    return pairs[:MOST_TRIES]


def _sizes(baseline: Baseline, first: Trial) -> dict[str, int]:
    sizes = dict(baseline.found.sizes)
    batches = [name for name, place in free_sizes.symbols(baseline.inputs).items() if place < 0]
    if not (batches := [name for name in batches if name in sizes]):
        return sizes
    arrays = [*first.feed, *(x for x in first.expected.values() if isinstance(x, np.ndarray))]
    sample = sum(x.size for x in arrays) / max(sizes[batches[0]], 1)
    batch = next((size for size, most in _BATCHES if sample <= most), 2)
    if baseline.found.spread is None:  # repeated samples would add nothing
        return sizes | {name: min(sizes[name], batch) for name in batches}
    return sizes | dict.fromkeys(batches, batch)


def _with_rows(baseline: Baseline, feed: Feed, ids: Sequence[int]) -> Feed:
    """Rows that may be set aside for padding are too few to be read by chance."""
    for item, array in zip(baseline.inputs, feed, strict=True):
        if item.below and array.size > 1:
            last = min(item.below, values.greatest(array.dtype)) - 1
            rows = [row for row in dict.fromkeys([*ids, 0, 1, last, 2, 3]) if 0 <= row <= last]
            rows = rows[: array.size // 2]
            array.flat[np.random.default_rng(0).permutation(array.size)[: len(rows)]] = rows
    return feed


def watched(baseline: Baseline) -> list[int]:
    """The inputs that have a gradient worth comparing. A mask may become booleans."""
    return [
        index
        for index, item in enumerate(baseline.inputs)
        if item.dtype is not None
        and "float" in item.dtype.name
        and not (item.is_mask or item.below)
    ]


def hard(baseline: Baseline, trials: Sequence[Trial], usual: Feed) -> Iterator[tuple[Feed, Aim]]:
    """Values at which a formula's gradient may be NaN though its result is not."""
    if baseline.found.spread is None:
        return
    zeroed = [array.copy() for array in usual]
    for index in (rows := [i for i in watched(baseline) if usual[i].ndim]):
        zeroed[index][:1] = 0
    if rows:
        yield zeroed, Aim("values", "a sample of zeros")

    def has_empty_row(trial: Trial) -> bool:
        arrays = (x for x in trial.feed if x.ndim > 1 and x.size)
        return any(not x.reshape(len(x), -1).any(axis=1).all() for x in arrays)

    chosen = [x for x in trials if x.aim.sort == "values" and x.aim.scale <= HARD_SCALE]
    for trial in sorted(chosen, key=lambda x: (not has_empty_row(x), -x.aim.scale)):
        if all(np.isfinite(x).all() for x in trial.feed if measures.is_float(x)):
            yield trial.feed, trial.aim
