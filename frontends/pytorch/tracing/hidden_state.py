"""Tells a cache that `forward` keeps, which is harmless, from state that changes its results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

from irconv.core.errors import SourceError
from irconv.frontends.pytorch import eager
from irconv.frontends.pytorch.calls import Call, Tensors

TOLERANCE = 1e-5


def keeps_cache(module: nn.Module, call: Call, examples: Tensors) -> bool:
    """Whether a call changes the module. Raises a `SourceError` if it changes later results too."""
    snapshot = eager.Snapshot(module)
    call.apply_and_keep(module, examples)
    if not snapshot.restore():
        return False

    def run(apply: Callable[[nn.Module, Tensors], Any], seed: int) -> list[np.ndarray]:
        feed = {name: eager.noise(tuple(x.shape), x.dtype, seed) for name, x in examples.items()}
        with eager.restoring_rng():
            return eager.arrays(apply(module, feed | call.fixed))

    try:
        expected, again = run(call.apply, 2), run(call.apply, 2)
    except Exception:  # the model takes the examples, but not noise
        return True
    try:
        run(call.apply_and_keep, 1)
        got = run(call.apply_and_keep, 2)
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
