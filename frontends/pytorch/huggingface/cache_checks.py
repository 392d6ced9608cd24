"""Checks that a decoder's step gives what `transformers` gives with the model's own cache."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch
import transformers

from irconv.core.constraints import Constraints
from irconv.core.decoding import BATCH, NEW, PAST, TOTAL
from irconv.core.errors import UsageError
from irconv.core.host.patching import replaced
from irconv.frontends.pytorch import eager
from irconv.frontends.pytorch.failures import refusing
from irconv.frontends.pytorch.huggingface.cache_step import PROMPT, Step, refusal

NEW_TOKENS = 3
DROPPED = 8  # tokens that lie before the window
LOUD = 100  # times their values, so that they show among thousands of others
MOST_CACHED = 2**28  # elements
TOLERANCE, HALF_TOLERANCE = 1e-3, 0.1  # both sides run in PyTorch, but not with the same kernels


@torch.no_grad()
def check_generation(step: Step) -> None:
    """Follow `generate` on prompts that are padded on the left. It may pass on further state."""
    model, ids = step.decoder, torch.arange(2 * PROMPT).reshape(2, PROMPT) % (PROMPT + 2)
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    greedy = transformers.GenerationConfig(
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    snapshot = eager.Snapshot(model)
    with refusing(f"{type(model).__name__} cannot generate text"):
        with replaced(model, "generation_config", greedy):
            expected = model.generate(input_ids=ids, attention_mask=mask)
        cache = [x.new_zeros(2, x.shape[1], 0, x.shape[3]) for x in step.examples]
        for count, want in enumerate(expected.logits):
            snapshot.restore()  # what the model keeps in its own attributes is not converted
            logits, *cache = _apply(step, ids, mask, cache)
            if not _agree(logits[:, -1], want):
                raise refusal(model, f"its generate gives other logits for new token {count + 1}")
            ids = expected.sequences[:, PROMPT + count, None]
            mask = torch.cat([mask, torch.ones_like(ids)], 1)
    snapshot.restore()


@torch.no_grad()
def check_windows(step: Step, allowed: Constraints) -> None:
    """The tokens that the model's own cache drops must be hidden by its mask too."""
    windows = [getattr(layer, "sliding_window", 0) for layer in step.layers]
    past = max(windows) + DROPPED
    sizes = {BATCH: 1, NEW: 1, PAST: past, TOTAL: past + 1}
    elements = past * sum(x.shape[1] * x.shape[3] for x in step.examples)
    lengths = [item for item in allowed.required if item.names & {PAST, TOTAL}]
    if not any(windows) or elements > MOST_CACHED or not Constraints(lengths).allow(sizes):
        return
    cache = [x[:, :, torch.arange(past) % x.shape[2]] for x in step.examples]
    own = []
    for layer, window, keys, values in zip(
        step.layers, windows, cache[::2], cache[1::2], strict=True
    ):
        values[:, :, :DROPPED] *= LOUD if window else 1
        own.append(fresh := copy.copy(layer))
        fresh.keys, fresh.values, fresh.cumulative_length = keys[:, :, :0], values[:, :, :0], 0
        fresh.update(keys, values)
    ids, mask = torch.ones(1, 1, dtype=torch.int64), torch.ones(1, past + 1, dtype=torch.int64)
    snapshot = eager.Snapshot(step)
    try:
        want = step.run(ids, mask, ids * past, step.cache_of(own))
        snapshot.restore()
        got = _apply(step, ids, mask, cache)[0]
    except (IndexError, RuntimeError):  # the model does not take so many tokens
        return
    finally:
        snapshot.restore()
    if not _agree(got, want):
        condition = f"{TOTAL} <= {min(filter(None, windows))}"
        raise UsageError(
            f"--kv-cache: the cache of {type(step.decoder).__name__} drops old tokens that its "
            "attention mask leaves visible, so its results depend on how a text is split into "
            f"steps.\nStay inside the window with --assume '{condition}'.",
            option="assume",
            suggestions=[("--assume", condition)],
        )


def _apply(
    step: Step, ids: torch.Tensor, mask: torch.Tensor, cache: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Call the step as a user calls the built model."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    pairs = [{"key": k, "value": v} for k, v in zip(cache[::2], cache[1::2], strict=True)]
    return list(step(ids, mask, positions, pairs).values())


def _agree(got: torch.Tensor, want: torch.Tensor) -> bool:
    tolerance = HALF_TOLERANCE if got.element_size() < 4 else TOLERANCE
    return eager.same_results(eager.arrays(got.float()), eager.arrays(want.float()), tolerance)
