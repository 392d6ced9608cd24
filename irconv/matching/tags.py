"""Distinct weights for the user's model, from which each number's place can be read back.

Lowering only moves weights: it transposes, splits, joins and reorders them. So wherever a tag
turns up in the lowered graph, the source's number at that spot belongs where the tag came from.
"""

from __future__ import annotations

import math

import numpy as np

from irconv.core.errors import SourceError
from irconv.core.interfaces.receiver import Arrays

# Tags are consecutive float32s from -4e-31 down, where no model has a constant of its own.
_FIRST_BITS = 0x8D000000
MOST = 2**29
NONE = -1


class Tags:
    """Gives every element of the user's weights a distinct float32 value."""

    def __init__(self, weights: Arrays) -> None:
        self._shapes = {name: item.shape for name, item in weights.items()}
        self._names = list(weights)
        self._starts = np.cumsum([0, *map(math.prod, self._shapes.values())])
        self.count = int(self._starts[-1])
        if self.count > MOST:
            raise SourceError(f"The model has {self.count:,} weights, and transfer takes {MOST:,}.")

    def weights(self) -> dict[str, np.ndarray]:
        """The tags, in the weights' shapes."""
        bits = np.arange(_FIRST_BITS, _FIRST_BITS + self.count, dtype=np.uint32)
        return self.split(bits.view(np.float32))

    def places(self, array: np.ndarray) -> np.ndarray:
        """For each element its index among all the weights, or `NONE` if it is no tag."""
        if array.dtype not in (np.float32, np.float64):
            return np.full(array.shape, NONE, np.int32)
        with np.errstate(over="ignore"):
            bits = np.atleast_1d(array.astype(np.float32)).view(np.uint32)
            offsets = bits - np.uint32(_FIRST_BITS)
        return np.where(offsets < self.count, offsets.view(np.int32), NONE).reshape(array.shape)

    def names(self, array: np.ndarray) -> list[str]:
        """The weights that the array draws on."""
        places = self.places(array)
        if not (places := places[places != NONE]).size:
            return []
        first, last = self._starts.searchsorted([places.min(), places.max()], "right") - 1
        owners = [first] if first == last else self._starts.searchsorted(places, "right") - 1
        return [self._names[index] for index in np.unique(owners)]

    def split(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        """Views of an array with one entry for each place, in the weights' shapes."""
        parts = np.split(flat, self._starts[1:-1])
        return {
            name: part.reshape(self._shapes[name])
            for name, part in zip(self._names, parts, strict=False)
        }
