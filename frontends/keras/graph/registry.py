"""The tables that map Keras's layers and operations to their lowerings.

A lowering is used only if it handles every setting and call argument that is not at its default,
so nothing is ever ignored.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx_ir as ir

from irconv.core.graph import is_float
from irconv.frontends.keras.graph.builder import Unhandled
from irconv.frontends.keras.versions import stock_name

Function = TypeVar("Function", bound=Callable[..., Any])

_NO_EFFECT = re.compile(
    r"name|trainable|dtype|seed|autocast|batch_input_shape|weights|"
    r".*_(initializer|regularizer|constraint)"
)
ALL_SETTINGS = "*"  # for a layer that does nothing in inference, whatever they are


@dataclass(frozen=True)
class Entry:
    """The lowering of a stock layer, and the settings and dtypes that it handles."""

    function: Callable[..., Any]
    reads: frozenset[str]
    mask_rule: Callable[..., Any] | None
    integers: bool

    def takes(self, layer: Any) -> bool:
        """Whether every setting that the lowering does not read is at its default."""
        if getattr(layer, "quantization_mode", None) and "quantization_config" not in self.reads:
            return False
        if ALL_SETTINGS in self.reads:
            return True
        defaults = constructor_defaults(layer)
        # `get_config` leaves some of the constructor's arguments out.
        named = inspect.signature(type(layer).__init__).parameters
        own = {key: vars(layer)[key] for key in defaults if key in named and key in vars(layer)}
        return all(
            key in self.reads or _NO_EFFECT.fullmatch(key) or is_same(value, defaults.get(key))
            for key, value in (own | layer.get_config()).items()
        )

    def takes_inputs(self, values: Iterable[ir.Value]) -> bool:
        return self.integers or all(map(is_float, values))


_LAYERS: dict[str, Entry] = {}
OPERATIONS: dict[str, Callable[..., Any]] = {}


def lowering(
    *names: str, reads: str = "", mask: Callable[..., Any] | None = None, integers: bool = False
) -> Callable[[Function], Function]:
    """Register `function(b, layer, inputs, *, other arguments of the call)` for stock layers.

    `reads` lists the settings that it handles. `mask(b, layer, inputs, mask)` replaces
    the layer's `compute_mask`; without it the mask is passed on. `integers` says that it also
    handles inputs that are not floats.
    """

    def register(function: Function) -> Function:
        entry = Entry(function, frozenset(reads.split()), mask, integers)
        _LAYERS.update(dict.fromkeys(names, entry))
        return function

    return register


def operation(*names: str) -> Callable[[Function], Function]:
    """Register `function(b, *arguments)` for classes of `keras.ops` and TensorFlow's symbols."""

    def register(function: Function) -> Function:
        OPERATIONS.update(dict.fromkeys(names, function))
        return function

    return register


def each_rank(*patterns: str) -> list[str]:
    """The class names for one to three dimensions: "Conv{}" gives Conv1D, Conv2D and Conv3D."""
    return [pattern.format(f"{count}D") for pattern in patterns for count in (1, 2, 3)]


def entry_for(layer: Any) -> Entry:
    """The entry for a stock layer. Raises `Unhandled` if none covers its settings."""
    entry = _LAYERS.get(stock_name(layer) or "")
    if entry is None or not entry.takes(layer):
        raise Unhandled
    return entry


def invoke(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a lowering. Raises `Unhandled` if it does not accept these arguments."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        raise Unhandled from None
    return function(*args, **kwargs)


def operation_settings(item: Any) -> dict[str, Any]:
    """The arguments that a Keras 3 operation was constructed with."""
    try:
        given = item.get_config()
    except NotImplementedError:  # one of them is an array, or another object that JSON lacks
        names = list(inspect.signature(type(item).__init__).parameters)[1:]
        if not all(hasattr(item, name) for name in names):
            raise Unhandled from None
        given = {name: getattr(item, name) for name in names}
    return {key: x for key, x in (constructor_defaults(item) | given).items() if key != "name"}


def constructor_defaults(item: Any) -> dict[str, Any]:
    """The default arguments of the object's class and of all its bases."""
    return _defaults(type(item))  # type: ignore[arg-type]


@functools.cache
def _defaults(kind: type) -> dict[str, Any]:
    return {
        name: parameter.default
        for base in reversed(kind.__mro__[:-1])
        for name, parameter in inspect.signature(base.__init__).parameters.items()  # type: ignore[misc]
        if parameter.default is not parameter.empty
    }


def is_same(value: Any, default: Any) -> bool:
    """Whether a value equals its default. Tensors are not compared, and are never a default."""
    return value is default or (isinstance(value, str | int | float) and value == default)
