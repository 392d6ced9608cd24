"""Fixes the random numbers of either Keras and of TensorFlow, for the calling thread."""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from irconv.core.patching import replaced
from irconv.core.trainee import LOW, Recorder
from irconv.frontends.keras.versions import Keras, derives_from

Given = dict[str, Any]
Fix = Callable[[Any, Given], Any]  # of the real result and the arguments

_OTHERS = ("beta", "binomial", "categorical", "gamma", "randint", "shuffle", "truncated_normal")


class FixedDraws:
    def __init__(self, keras: Keras, recorder: Recorder) -> None:
        self._keras, self._recorder = keras, recorder
        self._thread: int | None = threading.get_ident()
        self._last: Any = None  # what the latest dropout got

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, name, fix in self._targets():
                stack.enter_context(replaced(owner, name, self._fixed(getattr(owner, name), fix)))
            yield

    def _targets(self) -> Iterator[tuple[Any, str, Fix]]:
        if self._keras.is_2:
            generator = sys.modules["tf_keras.src.backend"].RandomGenerator
            yield generator, "dropout", self._dropout
            yield generator, "random_uniform", self._uniform
            yield generator, "random_normal", self._normal
        else:
            random = sys.modules["keras.src.backend"].random
            yield random, "dropout", self._dropout
            yield random, "uniform", self._uniform
            yield random, "normal", self._normal
            yield from ((random, name, self._other(name)) for name in _OTHERS)
        if self._keras.back_end() == "tensorflow":
            for tf in (sys.modules["tensorflow"], sys.modules["tensorflow"].compat.v2):
                yield tf.nn, "dropout", self._dropout
                yield tf.random, "uniform", self._uniform
                yield tf.random, "normal", self._normal

    def _fixed(self, function: Callable[..., Any], fix: Fix) -> Callable[..., Any]:
        def fixed(*args: Any, **kwargs: Any) -> Any:
            if (thread := self._thread) != threading.get_ident():
                return function(*args, **kwargs)
            self._thread = None  # one of these functions may call another
            try:
                result = function(*args, **kwargs)
            finally:
                self._thread = thread
            given = inspect.signature(function).bind(*args, **kwargs)
            given.apply_defaults()
            return fix(result, given.arguments)

        return fixed

    def _dropout(self, result: Any, given: Given) -> Any:
        if not 0 < (rate := float(given["rate"])) < 1:
            return result
        noise = given["noise_shape"]
        pairs = zip(
            reversed(list(() if noise is None else noise)), result.shape[::-1], strict=False
        )
        sizes = result.shape if noise is None else [own if n is None else n for n, own in pairs]
        # A recurrent cell draws a mask for each gate, even where it uses only the first.
        is_cell = any(hasattr(layer, "recurrent_dropout") for layer in self._recorder.callers()[:1])
        x, last = given.get("inputs", given.get("x")), self._last
        level = self._recorder.level("mask", _count(sizes), is_cell and x is last, rate=rate)
        self._last = x
        return x * (0.0 if level == LOW else 1 / (1 - rate))

    def _uniform(self, result: Any, given: Given) -> Any:
        if "float" not in str(result.dtype):
            return self._other("randint")(result, given)
        count, layer = _count(result.shape), next(iter(self._recorder.callers()), None)
        if derives_from(layer, "AlphaDropout"):
            level = self._recorder.level("mask", count, rate=float(layer.rate))  # type: ignore[union-attr]
        else:
            level = self._recorder.level("uniform", count)
        low, high = given["minval"], 1.0 if given["maxval"] is None else given["maxval"]
        return result * 0 + (low + (high - low) * level)

    def _normal(self, result: Any, given: Given) -> Any:
        value = self._recorder.normal(_count(result.shape))
        return result * 0 + (given["mean"] + given["stddev"] * value)

    def _other(self, name: str) -> Fix:
        def note(result: Any, given: Given) -> Any:
            self._recorder.level("other", 0, name=name)
            return result

        return note


def _count(shape: Any) -> int:
    return math.prod(int(size) for size in shape)
