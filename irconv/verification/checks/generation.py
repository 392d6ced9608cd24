"""Compares a built decoder's own `generate` with greedy decoding through its verified ports."""

from __future__ import annotations

import numpy as np

from irconv.verification.built import BuiltFiles
from irconv.verification.context import CheckFailed, Context
from irconv.verification.inputs.decoders import Cache, Decoder
from irconv.verification.inputs.values import Feed
from irconv.verification.result import Blame
from irconv.verification.workers import ChildError

NEW_TOKENS = 6


def generates_greedily(context: Context) -> None:
    """Both sides run the same files, so they must choose the same tokens even at a tie."""
    files, decoder = context.runner, context.reference.decoder
    if not isinstance(files, BuiltFiles) or decoder is None or not decoder.is_declared:
        return
    starts = (x for x in context.trials if not any(x.feed[i].size for i in decoder.presents))
    if (mode := files.target.generation()) is None or (trial := next(starts, None)) is None:
        return
    ids, mask = trial.feed[:2]
    try:
        files.load(())
        if (want := _greedy(context, decoder, trial.feed)).shape == ids.shape:
            return context.note("generate was not run, as --assume allows none of its steps.")
        with files.in_mode(mode) as generator:
            generator.load(())
            (got,) = generator.run([ids, mask, np.array(want.shape[1] - ids.shape[1])]).outputs
        problem = None if np.array_equal(got, want) else f"{got.tolist()}, not {want.tolist()}"
    except ChildError as error:
        problem = f"an error: {error}"
    if problem:
        context.report.blame = Blame("unknown")  # no pass can be at fault
        raise CheckFailed(
            f"The {files.noun} {mode.name} gives {problem}.\n{mode.if_wrong}", "build"
        )


def _greedy(context: Context, decoder: Decoder, first: Feed) -> np.ndarray:
    """The prompts with their new tokens, as far as the model's conditions allow."""
    (tokens, mask, *_), new = first, first[0].shape[1]
    cache: Cache = {}
    for _ in range(NEW_TOKENS):
        if not context.reference.constraints.allow(
            decoder.sizes(len(mask), new, mask.shape[1] - new)
        ):
            break
        feed = [tokens[:, -new:], *decoder.feed(mask, new, cache, 0)[1:]]
        logits, *presents = context.runner.run(feed).outputs
        cache, new = dict(zip(decoder.presents, presents, strict=True)), 1
        tokens = np.concatenate([tokens, logits[:, -1:].astype(np.float64).argmax(-1)], axis=1)
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    return tokens
