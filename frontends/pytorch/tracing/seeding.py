"""Refuses a model that seeds its own random numbers, since a converted one cannot repeat them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch

from irconv.core.errors import SourceError
from irconv.core.graph import kind, operand
from irconv.core.ops import families
from irconv.frontends.pytorch import eager


def check(model: ir.Model, forward: Callable[[], Any]) -> None:
    """Raise a `SourceError` if the graph is random and `forward` sets its own seed."""
    if any(map(_is_random, model.graph)) and is_seeded(forward):
        raise SourceError(
            "forward draws random numbers from a seed of its own, and a converted model would draw "
            "others.\nPass those numbers in as a tensor, or keep them in a buffer."
        )


def is_seeded(forward: Callable[[], Any]) -> bool:
    """Whether `forward` ignores the global random state: it leaves it unchanged, or resets it."""
    moves, ends = [], []
    with eager.restoring_rng():
        for seed in (1, 2):
            torch.set_rng_state(start := torch.Generator().manual_seed(seed).get_state())
            forward()
            ends.append(torch.get_rng_state())
            moves.append(not torch.equal(start, ends[-1]))
    return not any(moves) or torch.equal(*ends)


def _is_random(node: ir.Node) -> bool:
    if kind(node) != "Dropout":
        return kind(node) in families.RANDOM
    rate, training = (_number(operand(node, index)) for index in (1, 2))
    return bool(training) and (rate is None or 0 < rate < 1)


def _number(value: ir.Value | None) -> float | None:
    known = None if value is None else ir.convenience.get_const_tensor(value)
    return None if known is None else float(known.numpy())
