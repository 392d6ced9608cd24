"""Replaces the random numbers of Keras and TensorFlow by fixed ones, in the calling thread."""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from irconv.core import dtypes
from irconv.core.host.patching import replaced
from irconv.core.interfaces.trainee import LOW, Recorder
from irconv.frontends.keras import internals
from irconv.frontends.keras.versions import Keras, derives_from, dtype_of

Given = dict[str, Any]
Fix = Callable[[Given], Any]  # gives the result without a draw, or None

_OTHERS = ("beta", "binomial", "categorical", "gamma", "randint", "shuffle", "truncated_normal")


class FixedDraws:
    """Answers each random draw with the value that the recorder prescribes."""

    def __init__(self, keras: Keras, recorder: Recorder) -> None:
        self._keras, self._recorder = keras, recorder
        self._thread = threading.get_ident()
        self._last: Any = None  # what the latest dropout got

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Patch the frameworks' random functions while the block runs."""
        with contextlib.ExitStack() as stack:
            for owner, name, fix in self._targets():
                stack.enter_context(replaced(owner, name, self._fixed(getattr(owner, name), fix)))
            yield

    def _targets(self) -> Iterator[tuple[Any, str, Fix]]:
        random = internals.random_functions(self._keras.is_2)
        prefix = "random_" if self._keras.is_2 else ""
        yield random, "dropout", self._dropout
        yield random, f"{prefix}uniform", self._uniform
        yield random, f"{prefix}normal", self._normal
        if not self._keras.is_2:
            yield from ((random, name, self._other(name)) for name in _OTHERS)
        if self._keras.back_end() == "tensorflow":
            for tf in (sys.modules["tensorflow"], sys.modules["tensorflow"].compat.v2):
                yield tf.nn, "dropout", self._dropout
                yield tf.random, "uniform", self._uniform
                yield tf.random, "normal", self._normal

    def _fixed(self, function: Callable[..., Any], fix: Fix) -> Callable[..., Any]:
        def fixed(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == self._thread:
                given = inspect.signature(function).bind(*args, **kwargs)
                given.apply_defaults()
                if (result := fix(given.arguments)) is not None:
                    return result
            return function(*args, **kwargs)

        return fixed

    def _dropout(self, given: Given) -> Any:
        x, rate = given["inputs" if "inputs" in given else "x"], float(given["rate"])
        if not 0 < rate < 1:
            return x * 0 if rate else x
        noise = list(x.shape if given["noise_shape"] is None else given["noise_shape"])
        pairs = zip(noise[::-1], list(x.shape)[::-1], strict=False)
        count = _count(own if size is None else size for size, own in pairs)
        # A recurrent cell draws a mask for each gate, even where it uses only the first.
        is_cell = any(hasattr(layer, "recurrent_dropout") for layer in self._recorder.callers()[:1])
        level = self._recorder.level("mask", count, is_cell and x is self._last, rate=rate)
        self._last = x
        return x * (0.0 if level == LOW else 1 / (1 - rate))

    def _uniform(self, given: Given) -> Any:
        if dtypes.is_integer(given["dtype"]):
            return self._other("randint")(given)
        zeros = self._zeros(given)
        layers = [x for x in self._recorder.callers()[:1] if derives_from(x, "AlphaDropout")]
        if layers:
            level = self._recorder.level("mask", _count(zeros.shape), rate=float(layers[0].rate))
        else:
            level = self._recorder.level("uniform", _count(zeros.shape))
        low, high = given["minval"], 1.0 if given["maxval"] is None else given["maxval"]
        return zeros + low + (high - low) * level

    def _normal(self, given: Given) -> Any:
        zeros = self._zeros(given)
        value = self._recorder.normal(_count(zeros.shape))
        return zeros + given["mean"] + given["stddev"] * value

    def _zeros(self, given: Given) -> Any:
        element = dtype_of(given["dtype"] or self._keras.module.backend.floatx())
        return self._keras.to_tensor(np.zeros([int(size) for size in given["shape"]], element))

    def _other(self, name: str) -> Fix:
        def note(given: Given) -> None:
            self._recorder.level("other", 0, name=name)

        return note


def _count(shape: Any) -> int:
    return math.prod(map(int, shape))
