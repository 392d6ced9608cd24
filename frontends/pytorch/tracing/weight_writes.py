"""Tells harmless writes to parameters and buffers from state, which a converted model lacks.

A write is harmless if no output reads what an earlier call wrote, or if every call sees the same
numbers, as after `weight *= mask`. The graph then computes the new value and stores nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from irconv.core.errors import SourceError
from irconv.frontends.pytorch import graphs

TOLERANCE = 1e-5
MOST_CALLS = 8  # a normalised weight may take a few to settle in its last bits

_Values = dict[Node, Any]


def written(decomposed: ExportedProgram) -> dict[str, str]:
    """The name of each weight that is written to, by the node of its new value."""
    signature = decomposed.graph_signature
    return {**signature.buffers_to_mutate, **signature.parameters_to_mutate}


def refusal(names: Iterable[str], reason: str = "which changes later results") -> SourceError:
    """The error for a model that keeps state in these weights."""
    return SourceError(
        f"forward writes to {', '.join(sorted(names)[:5])}, {reason}, and a converted model keeps "
        "no state.\nExport the model in eval mode, and pass any state in and out as tensors."
    )


def check(decomposed: ExportedProgram) -> None:
    """Raise a `SourceError` unless every call of the program gives what the first one does."""
    if not (targets := written(decomposed)):
        return
    signature, nodes = decomposed.graph_signature, {x.name: x for x in decomposed.graph.nodes}
    held = {**decomposed.state_dict, **decomposed.constants}
    holders = {x.target: nodes[x.arg.name] for x in signature.input_specs if x.target in held}
    updates = {holders[target]: nodes[name] for name, target in targets.items()}
    outputs = [nodes[name] for name in signature.user_outputs if name in nodes]
    needed = _needed(outputs, updates)
    if not (
        updates := {
            old: new for old, new in updates.items() if old in needed and not _is_lookup(old, new)
        }
    ):
        return
    varying = _varying(decomposed.graph.nodes, set(holders.values()))
    read = {x for node in needed & varying for x in _reads(node)} | set(outputs)
    names = {node: str(name) for name, node in holders.items()}
    if state := [names[old] for old, new in updates.items() if new in varying or old in read]:
        raise refusal(state)
    weights = {node: held[name] for name, node in holders.items() if node in needed}
    if not _settles(weights, updates, read - varying):
        raise refusal(names[old] for old in updates)


def _is_lookup(old: Node, new: Node) -> bool:
    """Whether an embedding with `max_norm` scales the rows that it reads, and nothing else does."""
    readers = [
        x for user in old.users for x in (user.users if user in new.all_input_nodes else [user])
    ]
    names = {graphs.name(x) for x in (new, *readers, *new.users) if x.op != "output"}
    return all(name.lstrip("_").startswith("embedding") for name in names - {"detach", "alias"})


def _reads(node: Node) -> list[Node]:
    """The operands whose numbers matter. A copy takes only the shape of its target."""
    if graphs.name(node) == "copy":
        return node.all_input_nodes[-1:]
    return [] if graphs.name(node) in ("fill", "zeros_like", "full_like") else node.all_input_nodes


def _needed(outputs: Iterable[Node], updates: Mapping[Node, Node]) -> set[Node]:
    """The nodes that the outputs depend on, in this call or through a write of an earlier one."""
    found = set(pending := list(outputs))
    while pending:
        node = pending.pop()
        operands = [updates[node]] if node in updates else _reads(node)
        pending += [x for x in operands if x not in found]
        found.update(operands)
    return found


def _varying(nodes: Iterable[Node], weights: set[Node]) -> set[Node]:
    found: set[Node] = set()
    for node in nodes:
        is_input = node.op in ("placeholder", "get_attr") and node not in weights
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_input or is_random or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _settles(weights: _Values, updates: Mapping[Node, Node], read: set[Node]) -> bool:
    """Repeat the writes until the weights recur. Meanwhile, what is read of them must not move."""
    states, first = [{old: weights[old] for old in updates}], None
    for _ in range(MOST_CALLS):
        values = weights | states[-1]
        seen = [_evaluate(node, values) for node in sorted(read)]
        first = first or seen
        if not all(map(_is_close, seen, first)):
            return False
        state = {old: _evaluate(new, values) for old, new in updates.items()}
        if any(all(torch.equal(state[x], other[x]) for x in updates) for other in states):
            return True
        states.append(state)
    return False


def _evaluate(node: Node, values: _Values) -> Any:
    if node not in values:
        if node.op == "placeholder":  # only its shape is read
            return torch.zeros(node.meta["val"].shape, dtype=node.meta["val"].dtype)
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: _evaluate(x, values))
        with torch.no_grad():
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return values[node]


def _is_close(a: Any, b: Any) -> bool:
    if a is b or not torch.is_tensor(a):
        return a is b or a == b
    if a.is_floating_point() and a.shape == b.shape:
        return torch.allclose(a, b, TOLERANCE, 0, equal_nan=True)
    return torch.equal(a, b)
