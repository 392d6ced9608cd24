"""The tables from Keras's layers and operations to their functions.

A function is used only if it provides for every setting and every argument of the call that is
not at its default, so nothing is ever ignored.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from irconv.frontends.keras.builder import Unhandled
from irconv.frontends.keras.versions import stock_name

Function = TypeVar("Function", bound=Callable[..., Any])

_NO_EFFECT = re.compile(
    r"name|trainable|dtype|seed|autocast|batch_input_shape|.*_(initializer|regularizer|constraint)"
)
ALL_SETTINGS = "*"  # for a layer that does nothing in inference, whatever they are


@dataclass(frozen=True)
class Entry:
    function: Callable[..., Any]
    reads: frozenset[str]
    mask_rule: Callable[..., Any] | None

    def takes(self, layer: Any) -> bool:
        if getattr(layer, "quantization_mode", None):
            return False
        defaults = constructor_defaults(layer)
        return ALL_SETTINGS in self.reads or all(
            key in self.reads or _NO_EFFECT.fullmatch(key) or is_same(value, defaults.get(key))
            for key, value in layer.get_config().items()
        )


_LAYERS: dict[str, Entry] = {}
OPERATIONS: dict[str, Callable[..., Any]] = {}


def lowering(
    *names: str, reads: str = "", mask: Callable[..., Any] | None = None
) -> Callable[[Function], Function]:
    """Register `function(b, layer, inputs, *, other arguments of the call)` for stock layers.

    `reads` lists the settings that it provides for. `mask(b, layer, inputs, mask)` stands for
    the layer's `compute_mask`; without it the mask is passed on.
    """

    def register(function: Function) -> Function:
        _LAYERS.update(dict.fromkeys(names, Entry(function, frozenset(reads.split()), mask)))
        return function

    return register


def operation(*names: str) -> Callable[[Function], Function]:
    """Register `function(b, *arguments)` for classes of `keras.ops` and TensorFlow's symbols."""

    def register(function: Function) -> Function:
        OPERATIONS.update(dict.fromkeys(names, function))
        return function

    return register


def ranked(*patterns: str) -> list[str]:
    return [pattern.format(f"{count}D") for pattern in patterns for count in (1, 2, 3)]


def entry_for(layer: Any) -> Entry:
    entry = _LAYERS.get(stock_name(layer) or "")
    if entry is None or not entry.takes(layer):
        raise Unhandled
    return entry


def invoke(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        raise Unhandled from None
    return function(*args, **kwargs)


def constructor_defaults(item: Any) -> dict[str, Any]:
    kind: type = type(item)
    return _defaults(kind)


@functools.cache
def _defaults(kind: type) -> dict[str, Any]:
    return {
        name: parameter.default
        for base in reversed(kind.__mro__[:-1])
        for name, parameter in inspect.signature(base.__init__).parameters.items()  # type: ignore[misc]
        if parameter.default is not parameter.empty
    }


def is_same(value: Any, default: Any) -> bool:
    """A tensor is never a default, and must not be compared."""
    return value is default or (isinstance(value, str | int | float) and value == default)
