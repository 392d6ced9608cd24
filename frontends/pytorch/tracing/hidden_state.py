"""Tells a cache that `forward` keeps, which is harmless, from state that changes its results."""

from __future__ import annotations

import torch
from torch import nn

from irconv.core.errors import SourceError
from irconv.frontends.pytorch import eager
from irconv.frontends.pytorch.calls import Call, Tensors

TOLERANCE = 1e-5


def keeps_cache(module: nn.Module, call: Call, examples: Tensors) -> bool:
    """Whether a call changes the module. A `SourceError` says if it changes later results too."""
    snapshot = eager.Snapshot(module)
    call.apply_and_keep(module, examples)
    if not snapshot.restore():
        return False
    first, second = (_varied(call, examples, seed) for seed in (1, 2))
    try:
        with eager.repeatable():
            expected = eager.arrays(call.apply(module, second))
        with eager.repeatable():
            again = eager.arrays(call.apply(module, second))
    except Exception:  # the model takes the examples, but not noise
        return True
    try:
        with eager.repeatable():
            call.apply_and_keep(module, first)
        with eager.repeatable():
            got = eager.arrays(call.apply_and_keep(module, second))
    except Exception:
        got = []
    finally:
        snapshot.restore()
    is_deterministic = eager.same_results(again, expected, TOLERANCE)
    if is_deterministic and not eager.same_results(got, expected, TOLERANCE):
        raise SourceError(
            "What forward returns depends on its earlier calls, and a converted model keeps no "
            "state.\nPass the state in and out as tensors."
        )
    return True


def _varied(call: Call, examples: Tensors, seed: int) -> dict[str, torch.Tensor]:
    made = {name: eager.noise(tuple(x.shape), x.dtype, seed) for name, x in examples.items()}
    return made | call.fixed
