"""Gives a command a flag for each option of its public function, and reads their values."""

import ast
import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from irconv.core.errors import UsageError
from irconv.core.host import privacy
from irconv.options import FLAGS, Flag, Form

Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else.")]
Debug = Annotated[bool, Option("--debug", help="Show tracebacks and the frameworks' logs.")]

_TYPES = {
    Form.SWITCH: bool,
    Form.NUMBER: float | None,
    Form.TEXT: str | None,
    Form.PATH: Path | None,
}
_FLAGS = FLAGS | {
    "into_arguments": replace(
        FLAGS["arguments"], name="--into-argument", help="A Python literal for SPEC."
    ),
    "mapping": Flag(
        "--mapping",
        Form.PATH,
        "FILE.toml",
        "Which layer is which, where the dataflow does not say.",
    ),
    "random_weights": Flag(
        "--random-weights", Form.SWITCH, "", "Leave no weight or name of a private model in it."
    ),
}
_FLAGS |= {
    f"other_{name}": replace(flag, name=f"--other{flag.name[1:]}", help=f"{flag.name} for OTHER.")
    for name, flag in FLAGS.items()
}


def like(function: Callable[..., Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Decorates a command, whose `**given` then has a flag for each keyword of `function`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = inspect.signature(command).parameters.values()
        public = inspect.signature(function).parameters.values()
        parameters = [item for item in own if item.kind is item.POSITIONAL_OR_KEYWORD]
        parameters += [_parameter(item) for item in public if item.kind is item.KEYWORD_ONLY]
        parameters += [item for item in own if item.kind is item.KEYWORD_ONLY]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def _parameter(keyword: inspect.Parameter) -> inspect.Parameter:
    flag = _FLAGS[keyword.name]
    kind: Any = Literal[flag.choices] if flag.choices else _TYPES.get(flag.form, list[str] | None)
    text = flag.help if flag.form in _TYPES else f"{flag.help} Repeatable."
    option = Option(flag.name, metavar=flag.metavar or None, help=text)
    default = keyword.default if flag.choices else False if flag.form is Form.SWITCH else None
    return keyword.replace(annotation=Annotated[kind, option], default=default)


def keywords(given: dict[str, Any]) -> dict[str, Any]:
    """The public function's keywords, from the flags that were given."""
    found = {}
    for name, value in given.items():
        flag = _FLAGS[name]
        if value is None or value is False:
            continue
        if flag.form is Form.SWITCH:
            value = not flag.name.startswith("--no-")
        elif flag.form is Form.NAMES:
            value = [word.strip() for text in value for word in text.split(",") if word.strip()]
        elif flag.form is Form.PAIRS:
            value = _pairs(flag.name, value, str.rpartition)
        elif flag.form is Form.LITERALS:
            read = functools.partial(_literal, flag.name)
            value = {
                key: read(key, x) for key, x in _pairs(flag.name, value, str.partition).items()
            }
        found[name] = value
    return found


def _literal(flag: str, name: str, text: str) -> Any:
    """A bare word is a string, since the shell has eaten its quotes."""
    if text in ("true", "false", "none", "null"):  # as strings, all would count as true
        raise UsageError(f"{flag} {name}: write True, False or None, or \"'{text}'\".")
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError) as error:
        if not re.fullmatch(r"[\w./-]+", text):
            shown = "its value" if privacy.is_secret(name, text) else repr(text)
            raise UsageError(f"{flag} {name}: {shown} is no Python literal.") from error
        return text


def _pairs(
    flag: str, texts: list[str], split: Callable[[str, str], tuple[str, str, str]]
) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts:
        name, sign, value = split(text, "=")
        if not (name and sign):
            raise UsageError(f"{flag} takes a name, an equals sign and a value, not {text!r}.")
        if name in found:
            raise UsageError(f"{flag} names {name!r} twice.")
        found[name] = value
    return found
