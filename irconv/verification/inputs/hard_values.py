"""Values at which translations go wrong, each made from an ordinary set of inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from irconv.core import dtypes
from irconv.verification.inputs import values
from irconv.verification.inputs.boundaries import Boundaries
from irconv.verification.inputs.roles import Input
from irconv.verification.inputs.values import Feed

SPECIAL_IDS = 4  # special tokens, such as padding, are usually the first rows of a table
PAST_FLOAT32, PAST_FLOAT64 = 2**24, 2**53  # from here on, those floats skip whole numbers

Change = Callable[[int, np.random.Generator], np.ndarray]  # of the input at a position
Variant = tuple[str, Feed]  # inputs with their description


class HardValues:
    """Varies `ordinary`. `is_normal` says that its floats are normally distributed."""

    def __init__(
        self, inputs: Sequence[Input], ordinary: Feed, is_normal: bool, boundaries: Boundaries
    ) -> None:
        self._inputs, self._ordinary, self._is_normal = inputs, ordinary, is_normal
        self._boundaries = boundaries
        filled = [i for i, array in enumerate(ordinary) if array.size]
        self._masks = [
            i
            for i in filled
            if values.is_padding_mask(inputs[i], inputs)
            or (ordinary[i].dtype == bool and ordinary[i].ndim > 1 and ordinary[i].size > 1)
        ]
        self._ids = [i for i in filled if inputs[i].table_rows and i not in self._masks]
        plain = [i for i in filled if i not in self._masks + self._ids and not inputs[i].is_count]
        floats = [i for i in plain if dtypes.is_inexact(ordinary[i].dtype)]
        # A lone number beside tensors is a setting, such as a temperature.
        self._floats = [i for i in floats if ordinary[i].size > 1] or floats
        self._settings = [i for i in floats if i not in self._floats]
        self._integers = [i for i in plain if dtypes.is_integer(ordinary[i].dtype)]

    def _changed(self, positions: Sequence[int], change: Change) -> Feed:
        feed = list(self._ordinary)
        for i in positions:
            with np.errstate(all="ignore"):
                array = np.asarray(change(i, np.random.default_rng([len(feed), i])))
                array = np.abs(array) if self._inputs[i].is_unsigned else array
                feed[i] = np.asarray(array.astype(feed[i].dtype), order="C")
        return feed

    def _growable(self, positions: Sequence[int]) -> list[int]:
        return [i for i in positions if i not in self._boundaries.amounts]

    def zero(self) -> Feed:
        return self._changed(self._zeroable(), lambda i, _: np.zeros_like(self._ordinary[i]))

    def _zeroable(self) -> list[int]:
        numbers = self._growable([*self._floats, *self._integers])
        return [i for i in numbers if i not in self._boundaries.divisors]

    def scaled(self, scale: float) -> Feed:
        def change(i: int, rng: np.random.Generator) -> np.ndarray:
            array = self._ordinary[i]
            return scale * (_uneven(array.shape, rng) if self._is_normal else array)

        return self._changed(self._growable(self._floats), change)

    def pixels(self) -> Feed:
        def change(i: int, rng: np.random.Generator) -> np.ndarray:
            return np.clip(128 + 70 * _uneven(self._ordinary[i].shape, rng), 0, 255).round()

        shapes = {i: self._ordinary[i].shape for i in self._growable(self._floats)}
        images = [i for i, s in shapes.items() if len(s) == 4 and {s[1], s[3]} & {1, 3}]
        return self._changed(images, change)

    def unscaled(self) -> Iterator[Variant]:
        """The variants that do not depend on how large the activations get."""
        yield from self._paddings()
        lengths = [i for i, item in enumerate(self._inputs) if item.is_lengths]
        yield (
            "lengths in another order",
            self._changed(lengths, lambda i, _: np.roll(self._ordinary[i], 1)),
        )
        yield "shorter lengths", self._changed(lengths, lambda i, _: (self._ordinary[i] + 1) // 2)
        yield "zeros among the values", self._changed(self._zeroable(), self._with_zeros)
        yield "the first and last ids", self._changed(self._ids, self._with_special_ids)
        wide = [i for i in self._growable(self._integers) if self._ordinary[i].itemsize >= 4]
        wide = [i for i in wide if i not in self._boundaries.overflowing]
        yield "integers past 2**24", self._changed(wide, self._past(PAST_FLOAT32))
        rounded = self._boundaries.rounded
        wide = [i for i in wide if self._ordinary[i].itemsize == 8 and i not in rounded]
        yield "integers past 2**53", self._changed(wide, self._past(PAST_FLOAT64))
        yield from self._compared()

    def _paddings(self) -> Iterator[Variant]:
        def masks(pattern: Callable[[np.ndarray], np.ndarray]) -> Feed:
            shapes = [array.shape for array in self._ordinary]
            return self._changed(self._masks, lambda i, _: pattern(values.padding_mask(shapes[i])))

        yield "padding on the right", masks(lambda kept: kept)
        yield "padding on the left", masks(lambda kept: kept[..., ::-1])
        yield "masks that are true at the end", masks(lambda kept: ~kept)
        yield "masks that are true at the start", masks(lambda kept: ~kept[..., ::-1])
        yield "masks that are all true", masks(np.ones_like)
        yield "one row of a mask all false, and one all true", masks(_with_whole_rows)

    def _with_zeros(self, i: int, rng: np.random.Generator) -> np.ndarray:
        """Zero single elements, and whole steps at both ends, as in a padded sequence."""
        array = np.where(rng.random(self._ordinary[i].shape) < 0.25, 0, self._ordinary[i])
        if array.ndim > 2 and array.shape[1] > 3:
            array[0, 0] = array[-1, -1] = 0
        return array

    def _with_special_ids(self, i: int, rng: np.random.Generator) -> np.ndarray:
        array = self._ordinary[i]
        rows = min(self._inputs[i].table_rows or 1, values.greatest(array.dtype))
        return _sprinkled(array, [*range(min(SPECIAL_IDS, rows)), rows - 1], rng)

    def _past(self, bound: int) -> Change:
        def change(i: int, rng: np.random.Generator) -> np.ndarray:
            array = self._ordinary[i]
            odd = 1 + 2 * rng.integers(bound // 2, 2 * bound, array.shape)
            return np.where(array < 0, -odd, odd)

        return change

    def _compared(self) -> Iterator[Variant]:
        for i in (*self._floats, *self._settings, *self._ids, *self._integers):
            array, label = self._ordinary[i], repr(self._inputs[i].label)
            stated = self._boundaries.compared.get(i, ())
            numbers = [x for x in stated if self._fits(i, x)]
            special = [x for x in numbers if not math.isfinite(x)]
            numbers = [x for x in numbers if math.isfinite(x)]
            around = [y for x in numbers for y in _around(x, array) if self._fits(i, y)]
            for group, named in ((list(dict.fromkeys(around)), numbers), (special, special)):
                text = f"{', '.join(f'{x:g}' for x in named)} among the values of {label}"
                for start in range(0, len(group), array.size):
                    yield text, self._among(i, group[start : start + array.size])
            for number in numbers if array.ndim > 1 and not dtypes.is_inexact(array.dtype) else ():
                yield f"{label} padded with {number:g}", self._padded(i, number)

    def _fits(self, i: int, number: float) -> bool:
        dtype, rows = self._ordinary[i].dtype, self._inputs[i].table_rows
        if i in self._boundaries.amounts and not abs(number) <= 64:
            return False
        if not dtypes.is_integer(dtype):
            return not rows
        if not math.isfinite(number) or (number == 0 and i in self._boundaries.divisors):
            return False
        limits = dtypes.iinfo(dtype)
        return limits.min <= number <= limits.max and not (rows and number >= rows)

    def _among(self, i: int, numbers: Sequence[float]) -> Feed:
        return self._changed([i], lambda i, rng: _sprinkled(self._ordinary[i], numbers, rng))

    def _padded(self, i: int, number: float) -> Feed:
        """Pad one row on the right and the next on the left."""
        array = self._ordinary[i]
        kept = values.padding_mask(array.shape)
        kept[1::2] = kept[1::2, ..., ::-1]
        return self._changed([i], lambda *_: np.where(kept, array, array.dtype.type(number)))


def _uneven(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Normal values whose channels and rows differ in mean, so pooling cannot flatten them."""
    field = rng.standard_normal(shape, np.float32)
    for axis, size in enumerate(shape if len(shape) > 2 else ()):
        means = rng.standard_normal(size, np.float32) / math.sqrt(len(shape))
        field = field + means.reshape(-1, *[1] * (len(shape) - axis - 1))
    return field


def _around(number: float, array: np.ndarray) -> list[float]:
    if dtypes.is_inexact(array.dtype):
        return [number, number / 2, 2 * number]
    return [int(number) + step for step in ((0, 1, -1) if number else (0, 1))]


def _sprinkled(array: np.ndarray, numbers: Sequence[float], rng: np.random.Generator) -> np.ndarray:
    """Write the numbers in turn over a third of the elements, and each at least once."""
    flat = array.flatten()
    places = rng.permutation(flat.size)[: max(len(numbers), flat.size // 3)]
    flat[places] = np.resize(np.array(numbers, array.dtype), len(places))
    return flat.reshape(array.shape)


def _with_whole_rows(kept: np.ndarray) -> np.ndarray:
    rows = kept.reshape(-1, kept.shape[-1]).copy()
    rows[-1], rows[0] = True, False
    return rows.reshape(kept.shape)
