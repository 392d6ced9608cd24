"""Chooses a decoder's trials by decoding: each step gets the cache that the one before gave."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from irconv.core.constraints import Constraints
from irconv.verification.inputs import values
from irconv.verification.inputs.boundaries import LONGEST
from irconv.verification.inputs.cost import Cost
from irconv.verification.inputs.decoders import Cache, Decoder
from irconv.verification.inputs.hard_sizes import MOST_BRANCHES, MOST_LENGTHS
from irconv.verification.inputs.search import MOST_CRASHES, Run
from irconv.verification.inputs.trials import Purpose, Trial, TrialSet
from irconv.verification.workers import ChildDied, ChildError, ChildTimedOut

MOST_CACHED = 2**28  # elements of a made-up cache
LONG_PAST = 300


class DecodingSteps:
    """Runs the source over several sequences, and collects the steps in `trials`."""

    def __init__(self, run: Run, decoder: Decoder, constraints: Constraints) -> None:
        self._run, self._decoder, self._constraints = run, decoder, constraints
        self._crashes = 0
        self.trials = TrialSet([], {}, None)

    def add_sequences(self) -> None:
        """Decode from an empty cache. The first two steps are the ordinary trials.

        The first prompts are padded on the left, and the last ones on the right.
        """
        self._decode("two prompts", self._prompts(2, 7)[:, ::-1], [1, 1, 1, 3])
        if self.trials.runs:
            self._decode("a prompt of one token", self._prompts(1, 1), [4, 1])
            self._decode("three prompts", self._prompts(3, 21), [1])

    def add_lengths(self, lengths: Sequence[int], cost: Cost) -> None:
        """Go past each window, to the end of each table, and to both sides of each branch."""
        decoder = self._decoder
        tables = [
            decoder.inputs[i].table_rows for i, x in decoder.parts.items() if x == "positions"
        ]
        found = {*lengths, *decoder.windows, *filter(None, tables)}
        for length in sorted(x for x in found if x <= LONGEST)[-MOST_LENGTHS:]:
            text = f"a length near {length}"
            if cost.is_affordable(decoder.sizes(1, length + 3, 0)):
                self._decode(f"a prompt of {text}", self._prompts(1, length + 3), [1])
            _ = self._resume(text, length + 2, 3) or self._resume(text, length - 3, 3)
        self._resume("a long past", LONG_PAST, 1)
        for condition in self._constraints.branches[:MOST_BRANCHES]:
            for side in (condition, condition.negated()):
                sizes = self._constraints.nearest(decoder.sizes(1, 2, 5), [side])
                if sizes and decoder.presents and side.names <= sizes.keys():
                    self._resume_at(f"sizes at which {side.text}", sizes, cost)

    def _allowed(self, axis: int, wanted: int) -> int:
        """The size of an axis of the tokens that is nearest to the wanted one."""
        if isinstance(dim := self._decoder.shape("tokens")[axis], int):
            return dim
        return (self._constraints.nearest({dim: wanted}) or {}).get(dim, wanted)

    def _prompts(self, batch: int, length: int) -> np.ndarray:
        """A mask whose rows end in padding, except for the last."""
        mask = values.padding_mask((self._allowed(0, batch), self._allowed(1, length)))
        mask[-1] = True
        return mask

    def _decode(self, text: str, mask: np.ndarray, counts: Sequence[int]) -> None:
        """Run the prompts of `mask`, and then a step for each count of new tokens."""
        # What GroupQueryAttention gives for a prompt's padding depends on its kernel.
        first = mask if self._decoder.is_declared else np.ones_like(mask)
        trial = self._step(f"{text}, with an empty cache", first, mask.shape[1], {})
        for number, wanted in enumerate(counts, 1):
            if trial is None:
                return
            new = self._allowed(1, wanted)
            mask = np.pad(mask, [(0, 0), (0, new)], constant_values=True)
            cache = {i: trial.expected[name] for i, name in self._decoder.presents.items()}
            trial = self._step(f"step {number} after {text}", mask, new, cache)

    def _resume_at(self, text: str, sizes: dict[str, int], cost: Cost) -> None:
        decoder = self._decoder
        cached = decoder.inputs[next(iter(decoder.presents))]
        batch, _, past, _ = values.shape_at(cached, sizes)
        new = sizes.get(str(decoder.shape("tokens")[1]), 1)
        if cost.is_affordable(decoder.sizes(batch, new, 0), 8):
            self._resume(text, past, new, batch)
        else:
            self.trials.notes.append(f"Not run at {text}: they are too large.")

    def _resume(self, text: str, past: int, new: int, batch: int = 1) -> Trial | None:
        """Run one step on a cache that repeats the first trial's, which costs far less."""
        batch, new, first = self._allowed(0, batch), self._allowed(1, new), self.trials.runs[0]
        sizes, inputs = self._decoder.sizes(batch, new, past), self._decoder.inputs
        shapes = {i: values.shape_at(inputs[i], sizes) for i in self._decoder.presents}
        if past < 1 or not shapes or any(shape[2] < past for shape in shapes.values()):
            return None
        if sum(map(math.prod, shapes.values())) > MOST_CACHED:
            self.trials.notes.append(f"Not run at {text}: the cache would be too large.")
            return None
        cache = {}
        for i, name in self._decoder.presents.items():
            rows = first.expected[name].take(range(-batch, 0), 0, mode="wrap")
            cache[i] = rows.take(range(shapes[i][2]), 2, mode="wrap")
        mask = np.ones((batch, past + new), bool)
        mask[:, 0] = past == 1
        return self._step(text, mask, new, cache)

    def _step(self, text: str, mask: np.ndarray, new: int, cache: Cache) -> Trial | None:
        """Add a trial. Returns None if the sizes are not allowed, or the source rejects them."""
        trials = self.trials
        sizes = self._decoder.sizes(len(mask), new, mask.shape[1] - new)
        if not self._constraints.allow(sizes) or self._crashes >= MOST_CRASHES:
            return None
        feed = self._decoder.feed(mask, new, cache, len(trials.runs))
        is_hard = len(trials.runs) >= 2
        purpose = Purpose("sizes" if is_hard else "ordinary", text)
        try:
            trial = self._run(feed)
        except ChildError as error:
            self._crashes += isinstance(error, ChildDied | ChildTimedOut)
            if not isinstance(error, ChildTimedOut):
                trials.refused.append((feed, purpose))
            return None
        usual = trials.runs[0].expected if is_hard else {}
        trials.sizes = trials.sizes or sizes
        trials.runs.append(replace(trial, purpose=purpose, usual=usual))
        return trials.runs[-1]
