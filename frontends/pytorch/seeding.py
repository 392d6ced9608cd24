"""Refuses a model that seeds its own random numbers, since a converted one cannot repeat them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch

from irconv.core import families
from irconv.core.errors import SourceError
from irconv.core.graph import kind, operand
from irconv.frontends.pytorch import eager


def check(model: ir.Model, forward: Callable[[], Any]) -> None:
    """A call that really draws leaves the generator in a state that depends on the one before."""
    if not any(map(_is_random, model.graph)):
        return
    moves, ends = [], []
    with eager.repeatable():
        for seed in (1, 2):
            torch.set_rng_state(start := torch.Generator().manual_seed(seed).get_state())
            forward()
            ends.append(torch.get_rng_state())
            moves.append(not torch.equal(start, ends[-1]))
    if not any(moves) or torch.equal(*ends):
        raise SourceError(
            "forward draws random numbers from a seed of its own, and a converted model would draw "
            "others.\nPass those numbers in as a tensor, or keep them in a buffer."
        )


def _is_random(node: ir.Node) -> bool:
    if kind(node) != "Dropout":
        return kind(node) in families.RANDOM
    rate, training = (
        x and ir.convenience.get_const_tensor(x) for x in (operand(node, 1), operand(node, 2))
    )
    return (
        training is not None and bool(training.numpy()) and (rate is None or 0 < rate.numpy() < 1)
    )
