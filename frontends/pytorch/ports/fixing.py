"""Reads a value of `--fix`, and tells whether its parameter takes a tensor or a Python value."""

from __future__ import annotations

import ast
import enum
import re
import typing
from inspect import Parameter
from typing import Any

import numpy as np
import torch

from irconv.core.errors import UsageError

_PLAIN_NAMES = frozenset({"bool", "int", "float", "str", "Literal"})
_SPELLINGS = {"true": True, "false": False}


class Kind(enum.Enum):
    """What a parameter takes."""

    PYTHON = enum.auto()
    TENSOR = enum.auto()
    EITHER = enum.auto()  # as far as the signature tells


def declared_kind(parameter: Parameter | None) -> Kind:
    """What the annotation and the default say."""
    if parameter is None:
        return Kind.EITHER
    names = _type_names(parameter)
    if isinstance(parameter.default, bool | int | float | str):
        return Kind.PYTHON
    if any(name.endswith("Tensor") for name in names):
        return Kind.TENSOR
    is_sequence = isinstance(parameter.default, tuple | list)
    return Kind.PYTHON if names & _PLAIN_NAMES or is_sequence else Kind.EITHER


def read(name: str, given: Any, parameter: Parameter | None) -> tuple[Any, Kind]:
    """The value as Python has it, and how to pass it."""
    if isinstance(given, np.generic):
        given = given.item()
    if type(given) in (str, int) and (choices := _enum_of(parameter)):
        return _member(name, given, choices), Kind.PYTHON
    kind = declared_kind(parameter)
    if isinstance(given, np.ndarray | torch.Tensor):
        is_number = kind is Kind.PYTHON and given.ndim == 0
        return (given.item(), kind) if is_number else (given, Kind.TENSOR)
    value = _parsed(name, given, parameter) if isinstance(given, str) else given
    if value is None or isinstance(value, str):
        return value, Kind.PYTHON
    if kind is Kind.PYTHON and isinstance(value, list) and parameter is not None:
        if isinstance(parameter.default, tuple):  # a built folder stores a tuple as a list
            return tuple(value), kind
        if isinstance(parameter.default, int | float) and not _type_names(parameter):
            kind = Kind.EITHER
    return value, Kind.PYTHON if kind is Kind.EITHER and not _is_numeric(value) else kind


def as_tensor(name: str, value: Any, usual: torch.dtype) -> torch.Tensor:
    """The value as a new tensor. Floats get the dtype `usual`."""
    try:
        is_tensor = torch.is_tensor(value)
        tensor = value.detach().cpu().clone() if is_tensor else torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise UsageError(f"--fix {name}: {value!r} is not a number or a list of them.") from error
    return tensor.to(usual) if tensor.is_floating_point() else tensor


def _parsed(name: str, text: str, parameter: Parameter | None) -> Any:
    """Text is a Python literal, or else a word if the parameter may take one."""
    names = _type_names(parameter) if parameter else set()
    if parameter and parameter.default is not Parameter.empty:
        names.add(type(parameter.default).__name__)
    takes_number = names & {"bool", "int", "float"} or any(x.endswith("Tensor") for x in names)
    try:
        value = ast.literal_eval(_Spelling().visit(ast.parse(text.strip(), mode="eval")))
    except (ValueError, SyntaxError, TypeError, RecursionError) as error:
        if takes_number and not names & {"str", "Literal"}:  # a mistyped False would be true
            message = f"--fix {name}: {text!r} is not a number, a flag, a list or None."
            raise UsageError(message, option="fix") from error
        return text
    is_text = "str" in names and not takes_number
    return text if is_text and isinstance(value, int | float) else value


def _enum_of(parameter: Parameter | None) -> type[enum.Enum] | None:
    """The parameter's enumeration, if it has one. An annotation may still be text."""
    if parameter is None:
        return None
    if isinstance(parameter.default, enum.Enum):
        return type(parameter.default)
    known, names = list(enum.Enum.__subclasses__()), _type_names(parameter)
    for kind in known:
        known += kind.__subclasses__()
    named = [kind for kind in dict.fromkeys(known) if kind.__name__ in names and len(kind)]
    own = (parameter.annotation, *typing.get_args(parameter.annotation))
    is_text = isinstance(parameter.annotation, str)
    return next((kind for kind in named[::-1] if is_text or kind in own), None)


def _member(name: str, given: Any, kind: type[enum.Enum]) -> enum.Enum | None:
    """The member with this name or this value. Text would equal none, and take another branch."""
    word = str(given).removeprefix(f"{kind.__name__}.")
    by_value = {str(member.value): member for member in kind}
    members = {"None": None, **by_value, **kind.__members__}
    if word in members:
        return members[word]
    choices = ", ".join(kind.__members__)
    raise UsageError(f"--fix {name}: {given!r} is no {kind.__name__}: {choices}.", option="fix")


class _Spelling(ast.NodeTransformer):
    """Reads `true`, `false`, `inf` and `nan`, which are names to Python."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if (word := node.id.lower()) in ("inf", "nan"):
            return ast.Constant(float(word))
        return ast.Constant(_SPELLINGS[word]) if word in _SPELLINGS else node


def _type_names(parameter: Parameter) -> set[str]:
    """The words of the annotation, which may be a type or still be text."""
    if (annotation := parameter.annotation) is Parameter.empty:
        return set()
    is_class = type(annotation) in (type, enum.EnumType)
    text = annotation.__name__ if is_class else str(annotation)
    return set(re.findall(r"\w+", text))


def _is_numeric(value: Any) -> bool:
    """Whether it could be a tensor."""
    try:
        array = np.array(value)
    except (TypeError, ValueError, RuntimeError):
        return False
    return array.size > 0 and (array.dtype == bool or np.issubdtype(array.dtype, np.number))
