"""Writes the code that recreates a Keras object from its config, using only checked names."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from irconv.backends.printer.calls import number, tuple_of

_SET_ELSEWHERE = ("name", "trainable", "dtype")


def find(module: str, name: object) -> type | None:
    """The class of this name in `keras.layers`, `keras.regularizers` or `keras.constraints`."""
    import keras

    is_plain = isinstance(name, str) and name.isascii() and name.isidentifier()
    found = getattr(getattr(keras, module), str(name), None) if is_plain else None
    return found if isinstance(found, type) else None


def arguments(kind: type, config: Mapping[str, Any]) -> dict[str, str] | None:
    """The code of each non-default argument. None if the config has one that the class lacks."""
    defaults: dict[str, Any] = {}
    for base in reversed(kind.__mro__[:-1]):
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            defaults |= {item.name: item.default for item in parameters}
    given = {}
    for name, value in config.items():
        if name in _SET_ELSEWHERE or (name, value) == ("data_format", "channels_last"):
            continue
        if name not in defaults:
            return None
        if defaults[name] is inspect.Parameter.empty or literal(value) != literal(defaults[name]):
            given[name] = literal(value)
    return given


def literal(value: object) -> str:
    """Write a JSON value as a Python literal."""
    if isinstance(value, list | tuple):
        return tuple_of(map(literal, value))
    if isinstance(value, dict):
        if value.get("class_name") == "__tuple__":
            return literal(value["config"]["value"])
        return f"{{{', '.join(f'{key!a}: {literal(item)}' for key, item in value.items())}}}"
    return number(value, float) if isinstance(value, float) else ascii(value)
