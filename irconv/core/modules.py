"""The module hierarchy and the state dict of a model that came from PyTorch."""

from __future__ import annotations

import ast
import collections
import contextlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from irconv.core import provenance
from irconv.core.graph import kind

_HIERARCHY = ("pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy")


@dataclass(frozen=True)
class Entry:
    """A tensor of the state dict."""

    tensor: ir.TensorProtocol
    weight: str  # its name in the graph, which tied entries have in common
    is_buffer: bool
    is_read: bool  # by the graph
    is_frozen: bool = False  # a parameter that the source does not train


def record(model: ir.Model) -> None:
    """Note each module's class before passes replace the nodes. Needs `provenance.record`."""
    _fill_scopes(list(model.graph))
    for node in model.graph:
        if kind(node) == "DynamicQuantizeLinear" and (readers := node.successors()):
            _place_among(node, readers)  # it is named after the module that made its operand
    found = model.meta["classes"] = {}
    for texts in dict.fromkeys(tuple(map(n.metadata_props.get, _HIERARCHY)) for n in model.graph):
        with contextlib.suppress(TypeError, ValueError, SyntaxError, AttributeError):
            paths, names = (ast.literal_eval(text or "()") for text in texts)
            for path, name in zip(paths[:-1], names, strict=False):
                found[tuple(path.split("."))] = name.rpartition(".")[2]


def _fill_scopes(nodes: Sequence[ir.Node]) -> None:
    """Place each node that an optimiser added in the module that holds its neighbours."""
    noted = [
        index
        for index, node in enumerate(nodes)
        if _HIERARCHY[0] in node.metadata_props or (node.name or "").startswith("/")
    ]
    for before, after in itertools.pairwise(noted):
        for node in nodes[before + 1 : after]:
            _place_among(node, [nodes[before], nodes[after]])


def _place_among(node: ir.Node, others: Sequence[ir.Node]) -> None:
    """Place the node in the innermost module that holds all the others."""
    levels = zip(*map(path, others), strict=False)
    common = tuple(names[0] for names in itertools.takewhile(lambda x: len(set(x)) == 1, levels))
    provenance.set_node_origin(node, replace(provenance.node_origin(node), scope=common))


def classes(model: ir.Model) -> dict[tuple[str, ...], str]:
    """The name of each module's class, by its path."""
    return model.meta.get("classes", {})


def nested_models(model: ir.Model) -> set[str]:
    """The names of the models that a Keras model uses as layers. Its front end adds them."""
    return model.meta.setdefault("nested_models", set())


def path(node: ir.Node) -> tuple[str, ...]:
    """The attributes and indices that lead to the node's module."""
    return provenance.node_origin(node).module_path


def twins(model: ir.Model, nodes: Iterable[ir.Node]) -> list[list[ir.Node]]:
    """Group the nodes that do the same step in the repeats of a module that has submodules."""
    parents = {own[:end] for own in classes(model) for end in range(len(own))}
    steps = collections.defaultdict(list)
    for node in nodes:
        if path(node) in parents:
            steps[path(node)].append(node)
    repeats = collections.defaultdict(list)
    for own, found in steps.items():
        repeats[classes(model).get(own, own), *map(kind, found)].append(found)
    return [list(x) for alike in repeats.values() if alike[1:] for x in zip(*alike, strict=True)]


def keeps_keys(model: ir.Model) -> bool:
    """Whether a PyTorch result must have the source's state dict keys."""
    return bool(model.meta.get("trainable")) and model.producer_name == "pytorch"


def set_state(model: ir.Model, entries: dict[str, Entry]) -> None:
    """Attach the source's state dict to the model, in a front end."""
    model.meta["state"] = entries


def state(model: ir.Model) -> dict[str, Entry]:
    """The source's state dict. It is empty for an exported file, which has lost some of it."""
    return model.meta.get("state", {})
