"""Finds blocks from the module paths that the exporter recorded."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from irconv.core import modules, weights
from irconv.core.blocks import Block
from irconv.core.graph import is_constant, present
from irconv.core.names import identifier
from irconv.passes.structure.forms import class_name, is_layer, is_weight_layer, label

DEEPEST = 24  # modules within one another
Path = tuple[str, ...]
_VAGUE = re.compile(
    r"(layer|block|stage|unit|module|feature|model|net|sequential|modulelist)s?|self|.?"
)


def find(nodes: Sequence[ir.Node], classes: Mapping[Path, str]) -> Block:
    """Make a block of each run of consecutive nodes that belong to one module."""
    paths = [modules.path(node)[:DEEPEST] for node in nodes]

    def items(indices: Sequence[int], depth: int) -> list[ir.Node | Block]:
        found: list[ir.Node | Block] = []
        for path, group in itertools.groupby(indices, lambda index: paths[index][: depth + 1]):
            if len(path) <= depth:
                found += [nodes[index] for index in group]
                continue
            for inside in _calls(list(group), nodes):
                kind = _kind(path, classes, [nodes[index] for index in inside])
                found.append(Block(kind, path, _unlisted(items(inside, depth + 1), path, classes)))
        return found

    return Block("Model", (), items(range(len(nodes)), 0))


def mark_models(tree: Block, model: ir.Model) -> None:
    """Mark the models inside the source, such as a backbone under a new head.

    Keras knows which they are. A PyTorch module counts if it has a good share of the layers, in
    a trainable build.
    """
    parts = [item for item in tree.items if isinstance(item, Block)]
    calls = collections.Counter(part.path for part in parts)
    total = sum(map(is_weight_layer, tree.nodes()))
    for part in parts:
        count, name = sum(map(is_weight_layer, part.nodes())), part.path[0]
        is_large = modules.keeps_keys(model) and 3 * count > total and not name.isdigit()
        is_list = all(isinstance(x, Block) and x.path[-1].isdigit() for x in part.items)
        is_nested = name in modules.nested_models(model) or (is_large and not is_list)
        part.is_model = is_nested and calls[part.path] == 1 and 1 < count < total


def _unlisted(
    items: list[ir.Node | Block], path: Path, classes: Mapping[Path, str]
) -> list[ir.Node | Block]:
    """A module that holds only a ModuleList gets that list's items, so that its class stays."""
    match items:
        case [Block() as only] if path in classes and only.path not in classes:
            return only.items
    return items


def _calls(indices: Sequence[int], nodes: Sequence[ir.Node]) -> list[Sequence[int]]:
    """Split a run into the calls of its module, told by the weights being read again."""
    operands = (present(nodes[index]) if is_layer(nodes[index]) else () for index in indices)
    read = [[weights.identity(x) for x in values if is_constant(x)] for values in operands]
    count = read.count(next(filter(None, read), None))  # type: ignore[arg-type]
    length = len(indices) // max(count, 1)
    if count < 2 or read != read[:length] * count:
        return [indices]
    return [indices[start : start + length] for start in range(0, len(indices), length)]


def _kind(path: Path, classes: Mapping[Path, str], nodes: Sequence[ir.Node]) -> str:
    name = classes.get(path) or re.sub(r"\d+", "", path[-1]).strip("_")
    if _VAGUE.fullmatch(name.lower()) and not (path in classes and name in ("Block", "Layer")):
        return class_name(nodes)
    return "".join(word[:1].upper() + word[1:] for word in identifier(name, "Block").split("_"))


def is_no_class(block: Block, classes: Mapping[Path, str]) -> bool:
    """Whether a module is a container, a stock layer, or too small for a class of its own."""
    nodes = list(block.nodes())
    below = [modules.path(node)[len(block.path) :] for node in nodes]
    if (classes and block.path not in classes) or any(p and p[0].isdigit() for p in below):
        return True
    layers = [label(node) for node in nodes if is_layer(node)]
    if not any(below) and (len(layers) == 1 or set(layers) in ({"GRU"}, {"LSTM"}, {"RNN"})):
        return True
    # A class keeps a Sequential whole, where its steps would otherwise break the chain.
    return not layers and (len(nodes) == 1 or not block.path[-1].isdigit())
