"""Packs values with dotted paths, such as `features.user`, into the containers of `forward`."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from irconv.core.errors import UsageError
from irconv.core.wording import listed


class Style(NamedTuple):
    """The containers to use where no annotation names one."""

    named: Callable[..., Any] = dict
    numbered: Callable[[Any], Any] = list


def _by_number(items: Any) -> dict[int, Any]:
    return dict(enumerate(items))


def _by_digits(items: Any) -> dict[str, Any]:
    return {str(index): item for index, item in enumerate(items)}


PLAIN = Style()
OTHER_STYLES = (
    Style(named=types.SimpleNamespace),
    Style(numbered=tuple),
    Style(numbered=_by_digits),
    Style(numbered=_by_number),
)


def grouped(leaves: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Group by the first part of each path. The path "" stands for that part itself."""
    groups: dict[str, dict[str, Any]] = {}
    for path, leaf in leaves.items():
        head, _, rest = path.partition(".")
        groups.setdefault(head, {})[rest] = leaf
    return groups


def are_paths_into(names: Sequence[str], takes: Sequence[str], needed: Sequence[str]) -> bool:
    """Whether these are nested inputs of those parameters, unlike an exporter's `input.1`."""
    groups = grouped(dict.fromkeys(names))
    starts = ({rest.partition(".")[0] for rest in group} for group in groups.values())
    are_containers = all("0" in keys or not all(map(str.isdecimal, keys)) for keys in starts)
    is_dotted = any("." in name for name in names)
    return is_dotted and are_containers and set(needed) <= groups.keys() <= set(takes)


def packed(path: str, leaves: Mapping[str, Any], annotation: Any, style: Style) -> Any:
    """Build the value at `path` from the leaves under it."""
    if "" in leaves:
        if inner := [f"{path}.{rest}" for rest in leaves if rest]:
            raise UsageError(f"{path!r} is given as a whole, and also in parts: {listed(inner)}.")
        return leaves[""]
    kind, arguments = _container(annotation)
    groups = grouped(leaves)
    is_numbered = all(key.isdecimal() for key in groups)
    items = {
        key: packed(f"{path}.{key}", groups[key], _annotation_of(key, kind, arguments), style)
        for key in (sorted(groups, key=int) if is_numbered else groups)
    }
    if issubclass(kind, Mapping):
        return {int(k): x for k, x in items.items()} if arguments[:1] == (int,) else items
    if is_numbered and list(items) != [str(index) for index in range(len(items))]:
        if kind is not object:
            given = listed(f"{path}.{key}" for key in items)
            raise UsageError(f"The items of {path!r} count from 0 without gaps, but got {given}.")
        # These can only be the keys of a dict. A list would move the items.
        return {int(k): x for k, x in items.items()} if style.numbered is _by_number else items
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        try:
            return kind(*items.values()) if is_numbered else kind(**items)
        except TypeError as error:
            raise UsageError(
                f"{path!r} is a {kind.__name__}, which cannot be made from {listed(items)}: "
                f"{error}.\nGive each field with --input or --fix."
            ) from error
    if is_numbered:
        return (kind if kind in (list, tuple) else style.numbered)(items.values())
    return style.named(**items)


def with_types(function: Any) -> inspect.Signature:
    """The function's signature, in which annotations that are text are evaluated if they can be."""
    signature = inspect.signature(function)
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    parameters = []
    for item in signature.parameters.values():
        holder = types.SimpleNamespace(__annotations__={"type": item.annotation})
        annotation = item.annotation
        with contextlib.suppress(Exception):  # such as a name that only a type checker imports
            annotation = typing.get_type_hints(holder, scope)["type"]
        parameters.append(item.replace(annotation=annotation))
    return signature.replace(parameters=parameters)


def _container(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """The annotation's container class and its type arguments. `object` if it names none."""
    origin = typing.get_origin(annotation)
    if origin in (typing.Union, types.UnionType):
        options = (_container(option) for option in typing.get_args(annotation))
        found = [option for option in options if option[0] is not object]
        return found[0] if len(found) == 1 else (object, ())
    kind = origin or annotation
    if not isinstance(kind, type):
        return object, ()
    is_known = dataclasses.is_dataclass(kind) or issubclass(kind, Mapping | list | tuple)
    return kind if is_known or origin else object, typing.get_args(annotation)


def _annotation_of(key: str, kind: Any, arguments: tuple[Any, ...]) -> Any:
    if kind is tuple and key.isdecimal() and ... not in arguments:
        return arguments[int(key)] if int(key) < len(arguments) else None
    if arguments:
        return arguments[-1 if issubclass(kind, Mapping) else 0]
    try:
        return typing.get_type_hints(kind).get(key)
    except Exception:
        return None
