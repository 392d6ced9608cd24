"""Made-up inputs. They are seeded, so a verdict can be repeated."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from irconv.core import dtypes
from irconv.verification.inputs.roles import Input

Feed = list[np.ndarray]  # one array for each input, in the source's layout
Shape = tuple[int, ...]


class Distribution(NamedTuple):
    floats: Callable[[np.random.Generator, Shape], np.ndarray]
    integers: tuple[int, int]  # the least and the greatest


# In the order tried: later ones serve operators with a domain, and outputs that saturate.
DISTRIBUTIONS = (
    Distribution(lambda rng, shape: rng.standard_normal(shape), (-16, 16)),
    Distribution(lambda rng, shape: rng.uniform(0.05, 0.95, shape), (1, 7)),
    Distribution(lambda rng, shape: rng.uniform(1.1, 4, shape), (0, 1)),
    Distribution(lambda rng, shape: rng.uniform(-0.95, -0.05, shape), (0, 0)),
    Distribution(lambda rng, shape: rng.uniform(0, 255, shape), (1, 127)),
    Distribution(lambda rng, shape: 30 * rng.standard_normal(shape), (-127, 127)),
    Distribution(lambda rng, shape: 0.01 * rng.standard_normal(shape), (1, 1)),
)


def shape_at(item: Input, sizes: Mapping[str, int]) -> Shape:
    assert item.shape is not None
    return tuple(sizes[dim] if isinstance(dim, str) else dim for dim in item.shape)


def generate(
    inputs: Sequence[Input], sizes: Mapping[str, int], distribution: int, turn: int
) -> Feed:
    """Make inputs. Each `turn` gives other values and another setting of the flags."""
    rng = np.random.default_rng([distribution, turn])
    feed = []
    values: np.ndarray
    for item in inputs:
        assert item.dtype is not None
        shape = shape_at(item, sizes)
        if item.table_rows:
            values = rng.integers(0, min(item.table_rows, greatest(item.dtype)), shape)
        elif item.choices and not distribution:
            values = rng.choice(item.choices, shape)
        elif is_padding_mask(item, inputs):
            values = padding_mask(shape)
        elif item.is_lengths and not distribution and (steps := _steps(item, inputs, sizes)):
            values = np.linspace(steps, 1 + steps // 4, shape[0]).round()  # longest first
        elif is_flag(item):
            values = np.full(shape, _flag(inputs, item, turn))
        else:
            values = _plain(item, shape, rng, distribution)
        feed.append(np.asarray(values).astype(item.dtype))
    return feed


def _steps(lengths: Input, inputs: Sequence[Input], sizes: Mapping[str, int]) -> int:
    """Guess how long the sequences are: the axis beside the batch, in another input."""
    for shape in (item.shape[:2] for item in inputs if item.shape and len(item.shape) > 1):
        if lengths.shape and lengths.shape[0] in shape:
            size = shape[1 - shape.index(lengths.shape[0])]
            return sizes[size] if isinstance(size, str) else size
    return 0


def is_padding_mask(item: Input, inputs: Sequence[Input]) -> bool:
    """Whether the input is used as a mask, or is an integer with the tokens' shape."""
    token_shapes = [x.shape for x in inputs if x.table_rows and len(x.shape or ()) > 1]
    is_whole = item.dtype is not None and dtypes.is_integral(item.dtype)
    return not item.table_rows and (item.is_mask or (is_whole and item.shape in token_shapes))


def is_flag(item: Input) -> bool:
    return item.dtype == np.bool_ and all(dim == 1 for dim in item.shape or ())


def _flag(inputs: Sequence[Input], flag: Input, turn: int) -> bool:
    """Turns 0 and 1 set all flags alike. Each later one sets one flag alone."""
    return turn == 0 or turn - 2 == list(filter(is_flag, inputs)).index(flag)


def greatest(dtype: np.dtype) -> int:
    return int(dtypes.iinfo(dtype).max) if dtypes.is_integer(dtype) else 2**24


def padding_mask(shape: Shape) -> np.ndarray:
    """Ones, then zeros at the end of each row. No row is all zeros, which would give NaN."""
    length = shape[-1]
    rows = np.arange(int(np.prod(shape[:-1]))).reshape(*shape[:-1], 1)
    return np.arange(length) < np.maximum(1, length - (1 + rows % 3) * max(1, length // 5))


def _plain(item: Input, shape: Shape, rng: np.random.Generator, distribution: int) -> np.ndarray:
    assert item.dtype is not None
    if dtypes.is_bool(item.dtype):
        return rng.random(shape) < (0.5, 0.9, 0.1)[distribution % 3]
    if not dtypes.is_integer(item.dtype):
        floats = DISTRIBUTIONS[distribution].floats(rng, shape)
        return np.abs(floats) if item.is_unsigned else floats
    least, most = DISTRIBUTIONS[distribution].integers
    if item.is_count:
        least, most = 1, max(1, 4 - distribution)
    elif distribution == 0 and item.dtype in (np.int8, np.uint8):  # pixels, or quantised values
        least, most = dtypes.iinfo(item.dtype).min, dtypes.iinfo(item.dtype).max
    if dtypes.is_unsigned(item.dtype):
        least = max(least, 0)
    values = rng.integers(least, most + 1, shape)
    return np.where(values == 0, 1, values) if distribution == 0 else values  # it may be a divisor


def stretch(inputs: Sequence[Input], feed: Feed, sizes: Mapping[str, int]) -> Feed:
    """Real inputs repeated or cut to other sizes, so that their ids and lengths stay valid."""
    stretched = []
    for item, array in zip(inputs, feed, strict=True):
        wanted = array.shape if item.shape is None else shape_at(item, sizes)
        for axis, size in enumerate(wanted):
            if size != array.shape[axis]:
                array = array.take(range(size), axis, mode="wrap")
        stretched.append(array)
    return stretched
