"""Computes gradients on each Keras back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

Tensors = list[Any]
# Returns the scalars to differentiate (None is skipped) and a tree of auxiliary tensors.
Function = Callable[[Tensors], tuple[Tensors, Any]]


def of(back_end: str, function: Function, at: Tensors) -> tuple[list[Tensors], Any]:
    """The gradient of each scalar with respect to each tensor. None means no dependence."""
    ways = {"jax": _in_jax, "tensorflow": _in_tensorflow, "torch": _in_torch}
    if back_end not in ways:
        raise NotImplementedError(f"the {back_end} back end of Keras has no gradients")
    return ways[back_end](function, at)


def _in_tensorflow(function: Function, at: Tensors) -> tuple[list[Tensors], Any]:
    import tensorflow as tf

    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(at)
        scalars, rest = function(at)

    def differentiate(scalar: Any) -> Tensors:
        found = [None] * len(at) if scalar is None else tape.gradient(scalar, at)
        return [None if x is None else tf.convert_to_tensor(x) for x in found]  # some are sparse

    return list(map(differentiate, scalars)), rest


def _in_torch(function: Function, at: Tensors) -> tuple[list[Tensors], Any]:
    import torch

    at = [x.detach().requires_grad_() for x in at]
    with torch.enable_grad():
        scalars, rest = function(at)

    def differentiate(scalar: Any) -> Sequence[Any]:
        if scalar is None or not scalar.requires_grad:
            return [None] * len(at)
        return torch.autograd.grad(scalar, at, retain_graph=True, allow_unused=True)

    return [list(differentiate(scalar)) for scalar in scalars], rest


def _in_jax(function: Function, at: Tensors) -> tuple[list[Tensors], Any]:
    import jax

    scalars, backward, rest = jax.vjp(function, at, has_aux=True)

    def differentiate(chosen: Any) -> Tensors:
        if chosen is None:
            return [None] * len(at)
        seeds = [None if x is None else jax.numpy.full_like(x, x is chosen) for x in scalars]
        return [x if x.any() else None for x in backward(seeds)[0]]

    return list(map(differentiate, scalars)), rest
