"""The inputs of the steps of training."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from irconv.core import dtypes
from irconv.verification.inputs import sizes as free_sizes
from irconv.verification.inputs import values
from irconv.verification.inputs.trials import Purpose, Trial
from irconv.verification.inputs.values import Feed
from irconv.verification.reference import Reference

# The largest batch for samples of so many elements. Batch statistics of 2 hide most of a gradient.
_BATCHES = (8, 2**15), (4, 2**19)
MOST_TRIES = 5
HARD_SCALE = 30


def candidates(
    reference: Reference, trials: Sequence[Trial], ids: Sequence[int]
) -> list[list[Feed]]:
    """Pairs of feeds for two steps, the best first. `ids` are rows that embeddings must read."""
    found, first = reference.trial_set, trials[0]
    others = [x.feed for x in trials if x.purpose.category != "values"]
    pairs = [[feed, feed] for feed in others]
    if (sizes := reference.constraints.nearest(_sizes(reference, first))) is not None:
        if found.distribution is None:
            feed = values.stretch(reference.inputs, first.feed, sizes)
            pairs.insert(0, [feed, feed])
        else:
            two = [values.generate(reference.inputs, sizes, found.distribution, i) for i in (0, 1)]
            pairs.insert(0, [_with_rows(reference, two[0], ids), two[1]])
    return pairs[:MOST_TRIES]


def _sizes(reference: Reference, first: Trial) -> dict[str, int]:
    sizes = dict(reference.trial_set.sizes)
    batches = [name for name, place in free_sizes.symbols(reference.inputs).items() if place < 0]
    if not (batches := [name for name in batches if name in sizes]):
        return sizes
    arrays = [*first.feed, *(x for x in first.expected.values() if isinstance(x, np.ndarray))]
    sample = sum(x.size for x in arrays) / max(sizes[batches[0]], 1)
    batch = next((size for size, most in _BATCHES if sample <= most), 2)
    if reference.trial_set.distribution is None:  # repeated samples would add nothing
        return sizes | {name: min(sizes[name], batch) for name in batches}
    return sizes | dict.fromkeys(batches, batch)


def _with_rows(reference: Reference, feed: Feed, ids: Sequence[int]) -> Feed:
    """Plant the ids that may stand for padding. Random ids would rarely hit them."""
    for item, array in zip(reference.inputs, feed, strict=True):
        if item.table_rows and array.size > 1:
            last = min(item.table_rows, values.greatest(array.dtype)) - 1
            rows = [row for row in dict.fromkeys([*ids, 0, 1, last, 2, 3]) if 0 <= row <= last]
            rows = rows[: array.size // 2]
            array.flat[np.random.default_rng(0).permutation(array.size)[: len(rows)]] = rows
    return feed


def watched(reference: Reference) -> list[int]:
    """The inputs that have a gradient worth comparing. A mask may become booleans."""
    return [
        index
        for index, item in enumerate(reference.inputs)
        if item.dtype is not None
        and dtypes.is_float(item.dtype)
        and not (item.is_mask or item.table_rows)
    ]


def hard(
    reference: Reference, trials: Sequence[Trial], usual: Feed
) -> Iterator[tuple[Feed, Purpose]]:
    """Values at which a formula's gradient may be NaN though its result is not."""
    if reference.trial_set.distribution is None:
        return
    zeroed = [array.copy() for array in usual]
    for index in (rows := [i for i in watched(reference) if usual[i].ndim]):
        zeroed[index][:1] = 0
    if rows:
        yield zeroed, Purpose("values", "a sample of zeros")

    def has_empty_row(trial: Trial) -> bool:
        arrays = (x for x in trial.feed if x.ndim > 1 and x.size)
        return any(not x.reshape(len(x), -1).any(axis=1).all() for x in arrays)

    chosen = [x for x in trials if x.purpose.category == "values" and x.purpose.scale <= HARD_SCALE]
    for trial in sorted(chosen, key=lambda x: (not has_empty_row(x), -x.purpose.scale)):
        if all(np.isfinite(x).all() for x in trial.feed if dtypes.is_inexact(x.dtype)):
            yield trial.feed, trial.purpose
