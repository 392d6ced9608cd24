"""The names that Keras makes up for unnamed layers and operations, and that ours must avoid."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from typing import Any

from irconv.backends.printer.nesting import Routine

# Layers that get a name if they have weights. Their usual names are free in most models.
_USUALLY_NAMED = (
    r"(depthwise)?conv\w*|dense|\w*normalization|embedding|prelu|lstm|gru|bidirectional"
)
# The custom layers of control flow.
_CUSTOM = r"if|iftraining|istraining|loop|trainableloop"


class AutomaticNames:
    """Keras names an object after its class, plus a count that depends on the process."""

    def __init__(self) -> None:
        import keras

        kinds = set(_classes(keras.Operation))
        self._stems = {_stem(kind.__name__) for kind in kinds}
        self._free = {stem for stem in self._stems if re.fullmatch(_USUALLY_NAMED, stem)}
        self._operations = {_stem(x.__name__) for x in kinds if not issubclass(x, keras.Layer)}

    def __contains__(self, name: object) -> bool:
        stem = re.sub(r"_\d+$", "", str(name)).replace("_", "")
        is_stock = stem in self._stems and stem not in self._free
        return is_stock or bool(re.fullmatch(_CUSTOM, stem))

    def reserve(self, models: Iterable[Routine], classes: Iterable[str]) -> bool:
        """Reserve the names of what this code leaves unnamed. True if any was free until now."""
        routines = (item for model in models for item in (model, *model.descendants()))
        trees = (statement.tree for routine in routines for statement in routine.statements)
        used = self._free & {stem for tree in trees for stem in self._unnamed(tree)}
        own = set(map(_stem, classes)) - (self._stems - self._free)
        self._stems |= own
        self._free -= used | own
        return bool(used or own)

    def _unnamed(self, tree: ast.AST) -> Iterator[str]:
        match tree:
            case ast.Call(ast.Attribute(ast.Name("layers"), kind), keywords=keywords):
                if all(keyword.arg != "name" for keyword in keywords):
                    yield _stem(kind)
                return  # a layer among its arguments is not in the model's graph
            case ast.Call(ast.Attribute(ast.Name("ops"), function)):
                yield from self._operations & {_stem(function)}
        for child in ast.iter_child_nodes(tree):
            yield from self._unnamed(child)


def _stem(name: str) -> str:
    return name.replace("_", "").lower()


def _classes(kind: Any) -> Iterator[type]:
    """The class and Keras's own subclasses. Other ones would make names depend on the caller."""
    yield kind
    for child in kind.__subclasses__():
        if child.__module__.startswith("keras."):
            yield from _classes(child)
