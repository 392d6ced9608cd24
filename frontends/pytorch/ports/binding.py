"""Passes named values to `forward`: by position, by keyword, or through `*args` and `**kwargs`."""

from __future__ import annotations

import inspect
from inspect import Parameter
from typing import Any

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def bind(
    signature: inspect.Signature, values: dict[str, Any], keywords: set[str], by_position: bool
) -> Arguments:
    """Place the arguments. `keywords` go by name where they can, as decorators look there."""
    parameters = signature.parameters
    star, double_star = ([n for n, x in parameters.items() if x.kind is k] for k in VARIADIC)
    extras = [name for name in values if name not in parameters]
    rest = [values.pop(name) for name in extras if star and not (double_star and name in keywords)]
    if star and star[0] in values:
        is_list = isinstance(given := values.pop(star[0]), list | tuple)
        rest += given if is_list else [given]
    if double_star and isinstance(values.get(double_star[0]), dict):
        values |= values.pop(double_star[0])

    names = [name for name, x in parameters.items() if x.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    count = len(names) if rest else 0
    for index, name in enumerate(names):
        is_next = index == count and name not in keywords
        if name in values and (
            by_position or is_next or parameters[name].kind is Parameter.POSITIONAL_ONLY
        ):
            count = max(count, index + 1)
    placed = [values.pop(name, parameters[name].default) for name in names[:count]]
    return (*placed, *rest), {n: values[n] for n in (*parameters, *values) if n in values}
