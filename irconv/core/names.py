"""Names that are unique, and identifiers that are safe, made from a model's own text."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable

import onnx_ir as ir

from irconv.core import modules, provenance
from irconv.core.graph import present

LONGEST = 64


def words(text: str) -> str:
    """The last ASCII words of the text, joined by underscores."""
    joined = re.sub(r"[^0-9A-Za-z]+", "_", text).strip("_")
    if len(joined) <= LONGEST:
        return joined
    return joined[-LONGEST - 1 :].partition("_")[2] or joined[-LONGEST:]


def identifier(text: str, fallback: str = "x") -> str:
    """An ASCII identifier that recalls `text`, with no underscore at either end."""
    name = words(text)
    if not name:
        return fallback
    return f"{fallback}_{name}" if name[0].isdigit() or keyword.iskeyword(name) else name


class Namespace:
    """Hands out each name once. Case does not count, as in a TensorFlow graph."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {name.lower() for name in taken}
        self._counts: dict[str, int] = {}

    def is_free(self, name: str) -> bool:
        """Whether `claim` would return the name unchanged."""
        return name.lower() not in self._taken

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
# What TensorFlow puts between a layer's name and a tensor's.
_OPERATION = re.compile(r"/(convolution|depthwise)$|[./](batchnorm|BiasAdd|Conv\dD|MatMul)\b.*")
_MADE_UP = re.compile(
    r"(onnx::|val_|const|_v_|node_|n\d|lifted_|p2o\.).*|.*/Const(ant)?[^/]*|\w+__\d+(:0)?"
    r"|.*/constant(_\d+)?|[\W\d_]*"
)


def is_made_up(name: str) -> bool:
    """Whether an exporter generated the name, as with `val_12`, so that it says nothing."""
    return bool(_MADE_UP.fullmatch(name))


def is_weight_name(name: str) -> bool:
    """Whether the name ends in a word such as `weight`, `kernel` or `bias`."""
    return bool(_WEIGHT_SUFFIX.search(name))


def layer_path(node: ir.Node) -> str:
    """The source's dotted name for the layer, from its weights, scope or name; else ""."""
    origin = provenance.node_origin(node)
    held = [w.name for w in map(provenance.weight_origin, present(node)) if w]
    stems = [_WEIGHT_SUFFIX.sub("", name) for name in held if _WEIGHT_SUFFIX.search(name)]
    scope = ".".join(modules.path(node))
    if scope and "/" not in origin.name:  # a tied weight is named after another module
        stems = [stem for stem in stems if stem.rpartition(".")[0] == scope.rpartition(".")[0]]
    folders = [name.rpartition("/")[0] for name in held]
    texts = (*stems, scope, *folders, origin.name)
    path = next((text for text in texts if len(text) > 2 and not is_made_up(text)), "")
    return _OPERATION.sub("", path.partition(";")[0]).replace("/", ".")


def weight_path(value: ir.Value) -> str:
    """The source's dotted name for a weight, or "" if it has no meaningful one."""
    origin = provenance.weight_origin(value)
    return "" if origin is None or is_made_up(origin.name) else origin.name.replace("/", ".")


def layer_name(node: ir.Node, usual: str) -> str:
    """An identifier for the node's layer, or `usual` if the source did not name it."""
    return identifier(layer_path(node), usual)


def weight_name(value: ir.Value) -> str:
    """An identifier for a weight, after its name in the source."""
    return identifier(weight_path(value), "constant")
