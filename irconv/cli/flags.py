"""The flags that several commands take, and the reading of their values."""

import ast
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from irconv.core import privacy
from irconv.core.errors import UsageError

Repeated = list[str] | None


def repeated(flag: str, form: str, text: str) -> Any:
    return Option(flag, metavar=form, help=f"{text} Repeatable.")


Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else.")]
Debug = Annotated[bool, Option("--debug", help="Show tracebacks and the frameworks' logs.")]

Source = Annotated[
    Path,
    Argument(
        metavar="SOURCE",
        readable=False,
        help="An ONNX, Keras, TensorFlow or PyTorch model, or a class as in net.py:Net.",
    ),
]
Inputs = Annotated[
    Repeated,
    repeated(
        "--input",
        "NAME[:SHAPE[:DTYPE]]",
        "The inputs in order, as in x:Nx3x200x200. An inner tensor cuts the graph there.",
    ),
]
OutputTensors = Annotated[Repeated, repeated("--output-tensor", "NAME", "The outputs in order.")]
Fix = Annotated[Repeated, repeated("--fix", "NAME=VALUE", "Make an input a constant.")]
Rename = Annotated[Repeated, repeated("--rename", "OLD=NEW", "Rename an input or an output.")]
Weights = Annotated[
    Path | None,
    Option(
        "--weights", metavar="FILE", help="A state dict or safetensors file for a PyTorch class."
    ),
]
Arguments = Annotated[
    Repeated,
    repeated("--argument", "NAME=VALUE", "A Python literal for a PyTorch class or factory."),
]
CustomObjects = Annotated[
    Path | None,
    Option(
        "--custom-objects",
        metavar="FILE.py",
        help="Defines the classes and functions that a Keras file names.",
    ),
]
Trust = Annotated[bool, Option("--trust", help="Allow a file whose loading can run code.")]
Force = Annotated[bool, Option("--force", help="Replace a file even if it is of another kind.")]
Assume = Annotated[
    Repeated, repeated("--assume", "CONDITION", "Narrow the free sizes, as in 'H % 32 == 0'.")
]
Signature = Annotated[
    str | None,
    Option("--signature", metavar="NAME", help="Which signature of a SavedModel or TFLite file."),
]
Edit = Annotated[
    str | None,
    Option(
        "--edit", metavar="FILE.py:FUNCTION", help="Change the imported graph with graphsurgeon."
    ),
]
Html = Annotated[
    Path | None, Option("--html", metavar="FILE", help="Write a page that shows the result.")
]
Plugins = Annotated[
    Repeated, repeated("--plugin", "FILE.py", "Adds passes, decompositions or targets.")
]

Data = Annotated[
    Path | None, Option("--data", metavar="FILE.npz", help="Real inputs to verify with, by name.")
]
Tolerance = Annotated[
    float | None,
    Option(
        "--tolerance", metavar="X", help="The largest relative error: 1e-3, or 1e-2 for float16."
    ),
]
Device = Annotated[
    Literal["auto", "cpu", "cuda"], Option("--device", help="Where onnxruntime runs the source.")
]
Timeout = Annotated[
    float | None,
    Option("--timeout", metavar="SECONDS", help="When to give up on a verification run."),
]


def literals(flag: str, texts: Repeated) -> dict[str, Any]:
    """A bare word is a string, since the shell has eaten its quotes."""
    values = {}
    for name, text in pairs(flag, texts, str.partition).items():
        if text in ("true", "false", "none", "null"):  # as strings, all would count as true
            raise UsageError(f"{flag} {name}: write True, False or None, or \"'{text}'\".")
        try:
            values[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError) as error:
            if not re.fullmatch(r"[\w./-]+", text):
                shown = "its value" if privacy.is_secret(name, text) else repr(text)
                raise UsageError(f"{flag} {name}: {shown} is no Python literal.") from error
            values[name] = text
    return values


def pairs(
    flag: str, texts: Repeated, split: Callable[[str, str], tuple[str, str, str]] = str.rpartition
) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts or ():
        name, sign, value = split(text, "=")
        if not (name and sign):
            raise UsageError(f"{flag} takes a name, an equals sign and a value, not {text!r}.")
        if name in found:
            raise UsageError(f"{flag} names {name!r} twice.")
        found[name] = value
    return found


def names(texts: Repeated) -> list[str]:
    """Each text may list several, with commas."""
    return [name.strip() for text in texts or () for name in text.split(",") if name.strip()]
