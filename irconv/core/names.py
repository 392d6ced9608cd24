"""Names that are unique, and identifiers that are safe, made from a model's own text."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable

import onnx_ir as ir

from irconv.core import provenance
from irconv.core.graph import present

LONGEST = 64


def identifier(text: str, fallback: str = "x") -> str:
    """An ASCII identifier that recalls `text`, with no underscore at either end."""
    name = re.sub(r"[^0-9A-Za-z]+", "_", text)[-LONGEST:].strip("_")
    if not name:
        return fallback
    return f"{fallback}_{name}" if name[0].isdigit() or keyword.iskeyword(name) else name


class Namespace:
    """Hands out each name once. Case does not count, as in a TensorFlow graph."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {name.lower() for name in taken}
        self._counts: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        """`wanted` if it is free, else `wanted_2`, `wanted_3`, ..."""
        name = wanted
        while name.lower() in self._taken:
            self._counts[wanted] = self._counts.get(wanted, 1) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name.lower())
        return name


_WEIGHT_SUFFIX = re.compile(
    r"([./_](weights?|kernel|w|gamma|scale|s|bias|b|embeddings|depthwise_(kernel|weights)))"
    r"([./_:]\d+)?(/read|/ReadVariableOp.*)?(:0)?$"
)
_MADE_UP = re.compile(r"(onnx::|val_|const|_v_|node_|n\d|lifted_).*|.*/Const(ant)?[^/]*|[\W\d_]*")


def is_made_up(name: str) -> bool:
    """Whether an exporter numbered the name, so that it says nothing."""
    return bool(_MADE_UP.fullmatch(name))


def layer_name(node: ir.Node, usual: str) -> str:
    """What the source called the layer, going by its weights, scope or name; else `usual`."""
    origin = provenance.node_origin(node)
    held = (provenance.weight_origin(value) for value in present(node))
    stems = [_WEIGHT_SUFFIX.sub("", w.name) for w in held if w and _WEIGHT_SUFFIX.search(w.name)]
    for text in (*stems, ".".join(origin.scope), origin.name):
        if len(text) > 2 and not is_made_up(text):
            return identifier(text, usual)
    return usual


def weight_name(value: ir.Value) -> str:
    origin = provenance.weight_origin(value)
    return (
        "constant"
        if origin is None or is_made_up(origin.name)
        else identifier(origin.name, "constant")
    )
