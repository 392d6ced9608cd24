"""Maps the built weights to the source's, and checks that the same ones train."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from irconv.core import regrouping
from irconv.core.interfaces.trainee import Step, Weight
from irconv.core.provenance import WeightOrigin


class WeightMap:
    def __init__(
        self,
        source: Mapping[str, Weight],
        built: Mapping[str, Weight],
        stored: Mapping[str, WeightOrigin],
    ) -> None:
        self.source, self.built = source, built
        self.origins: dict[str, WeightOrigin] = {}  # by `Weight.name`, of those that can be traced
        for key, origin in stored.items():
            if key in built and self._is_traced(origin, built[key]):
                self.origins.setdefault(built[key].name, origin)

    def _is_traced(self, origin: WeightOrigin, weight: Weight) -> bool:
        try:
            return self._replay(origin, {}).shape == weight.shape
        except (KeyError, ValueError, IndexError):
            return False

    def _replay(self, origin: WeightOrigin, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        parts = {part.name: self.source[part.name] for part in origin.sources()}
        zero = np.float32(0)
        held = {k: arrays.get(x.name, np.broadcast_to(zero, x.shape)) for k, x in parts.items()}
        return regrouping.replay(origin, held)

    def moved(self, key: str, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """The source's arrays in the built weight's layout. Missing ones count as zeros."""
        return self._replay(self.origins[key], arrays)

    def names(self, key: str) -> list[str]:
        """The names of the source's weights that the built one holds."""
        return list(dict.fromkeys(self.source[x.name].name for x in self.origins[key].sources()))

    def label(self, key: str) -> str:
        names = self.names(key)
        return repr(key) if names == [key] else f"{' + '.join(map(repr, names))} (built: {key!r})"

    def problems(self, want: Step, got: Step) -> Iterator[str]:
        """Describe weights that train on one side only, judged by their gradients."""
        holders: dict[str, list[str]] = {}
        for key in self.origins:
            for name in self.names(key):
                holders.setdefault(name, []).append(key)
        for key in got.gradients:
            if key not in self.origins:
                yield f"The built weight {key!r} trains, and it is no weight of the source."
            elif not any(self.source[name].is_trainable for name in self.names(key)):
                yield f"The weight {self.label(key)}: got one that trains, expected a fixed one."
        for name, gradient in want.gradients.items():
            keys = holders.get(name, [])
            if not keys and gradient.any():
                yield f"The source's weight {name!r} trains, and no built weight holds it."
            elif fixed := [key for key in keys if not self.built[key].is_trainable]:
                label = self.label(fixed[0])
                yield f"The weight {label}: got a fixed one, expected one that trains."
            elif keys and self._has_copies(name, keys):
                yield (
                    f"The source's weight {name!r}: got copies that would train apart, in "
                    f"{' and '.join(map(repr, keys))}, expected one weight."
                )

    def _has_copies(self, name: str, keys: list[str]) -> bool:
        """Whether a number is stored twice. A weight that is only split in parts is not."""
        if len(keys) == 1 and self.built[keys[0]].shape == self.source[name].shape:
            return False
        shape = self.source[name].shape
        ones = {name: np.broadcast_to(np.True_, shape)}
        count = sum(int(np.count_nonzero(self.moved(key, ones) == 1)) for key in keys)
        return count > math.prod(shape)
