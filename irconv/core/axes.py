"""Permutations of axes. A permutation `p` stands for `array.transpose(p)`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

Perm = tuple[int, ...]
T = TypeVar("T")


def identity(rank: int) -> Perm:
    """The permutation that moves no axis."""
    return tuple(range(rank))


def to_last(rank: int) -> Perm:
    """Channels first to channels last."""
    return (0, *range(2, rank), 1)


def to_first(rank: int) -> Perm:
    """Channels last to channels first."""
    return (0, rank - 1, *range(1, rank - 1))


def is_identity(perm: Sequence[int]) -> bool:
    """Whether the permutation moves no axis."""
    return tuple(perm) == identity(len(perm))


def inverse(perm: Sequence[int]) -> Perm:
    """The permutation that undoes `perm`."""
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def permute(items: Sequence[T], perm: Sequence[int]) -> tuple[T, ...]:
    """`items` in the new order. `permute(p, q)` is the permutation "p, then q"."""
    return tuple(items[axis] for axis in perm)


def moving(rank: int, source: int, destination: int) -> Perm:
    """The permutation of `numpy.moveaxis`."""
    order = list(range(rank))
    order.insert(destination % rank, order.pop(source))
    return tuple(order)
