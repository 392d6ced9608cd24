"""Gradients in each of the back ends of Keras."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

Tensors = list[Any]
# Gives scalars to differentiate, where None is none, and a tree of tensors to hand through.
Function = Callable[[Tensors], tuple[Tensors, Any]]


def of(back_end: str, function: Function, at: Tensors) -> tuple[list[Tensors], Any]:
    """For each scalar, its gradient by each tensor, or None where it does not depend on that."""
    ways = {"jax": _in_jax, "tensorflow": _in_tensorflow, "torch": _in_torch}
    if back_end not in ways:
        raise NotImplementedError(f"the {back_end} back end of Keras has no gradients")
    return ways[back_end](function, at)


def _in_tensorflow(function: Function, at: Tensors) -> tuple[list[Tensors], Any]:
    import tensorflow as tf

    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(at)
        scalars, rest = function(at)

    def slopes(scalar: Any) -> Tensors:
        found = [None] * len(at) if scalar is None else tape.gradient(scalar, at)
        return [None if x is None else tf.convert_to_tensor(x) for x in found]  # some are sparse

    return list(map(slopes, scalars)), rest


def _in_torch(function: Function, at: Tensors) -> tuple[list[Tensors], Any]:
    import torch

    at = [x.detach().requires_grad_() for x in at]
    with torch.enable_grad():
        scalars, rest = function(at)

    def slopes(scalar: Any) -> Sequence[Any]:
        if scalar is None or not scalar.requires_grad:
            return [None] * len(at)
        return torch.autograd.grad(scalar, at, retain_graph=True, allow_unused=True)

    return [list(slopes(scalar)) for scalar in scalars], rest


def _in_jax(function: Function, at: Tensors) -> tuple[list[Tensors], Any]:
    import jax

    scalars, backward, rest = jax.vjp(function, at, has_aux=True)

    def slopes(chosen: Any) -> Tensors:
        if chosen is None:
            return [None] * len(at)
        seeds = [None if x is None else jax.numpy.full_like(x, x is chosen) for x in scalars]
        return [x if x.any() else None for x in backward(seeds)[0]]

    return list(map(slopes, scalars)), rest
