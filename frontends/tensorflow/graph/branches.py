"""Resolves each `tf.cond` whose condition is constant, such as a fixed `is_training`."""

from __future__ import annotations

import numpy as np

from irconv.frontends.tensorflow.body import Body, NodeDef, become, controls, node_name, operands
from irconv.frontends.tensorflow.graph import folding, functions
from irconv.frontends.tensorflow.graph.freezing import BRANCHES

_SWITCHES = ("Switch", "RefSwitch")
_MERGES = ("Merge", "RefMerge")


def take_constant_branches(body: Body) -> None:
    """Keep only the branch taken, for both TensorFlow 1 and 2 control flow."""
    while True:
        conditions = {node.name: node.input[1] for node in body.find(*_SWITCHES)}
        conditions |= {node.name: node.input[0] for node in body.find(*BRANCHES)}
        foldable = folding.foldable(body) if conditions else set()
        settled = {name: t for name, t in conditions.items() if node_name(t) in foldable}
        if not settled:
            return
        values = folding.evaluate(body, list(dict.fromkeys(settled.values())))
        taken = {}
        for name, tensor in settled.items():
            if body.nodes[name].op in _SWITCHES:
                taken[name] = int(values[tensor])
            else:
                _inline_branch(body, body.nodes[name], values[tensor])
        functions.inline_calls(body)
        body.prune()
        _drop_dead(body, taken)


def _inline_branch(body: Body, node: NodeDef, condition: np.ndarray) -> None:
    if "branches" in node.attr:
        branches = node.attr["branches"].list.func
        chosen = branches[int(condition) if 0 <= condition < len(branches) else -1]
    else:
        is_true = bool(condition.size if condition.ndim else condition)
        chosen = node.attr["then_branch" if is_true else "else_branch"].func
    functions.inline(body, node, chosen.name, operands(node)[1:])


def _drop_dead(body: Body, taken: dict[str, int]) -> None:
    """Remove dead nodes. A node is dead if any input is, and a Merge if all inputs are."""
    dead: set[str] = {f"{name}:{1 - side}" for name, side in taken.items()}

    def is_dead(tensor: str) -> bool:
        return tensor in dead or node_name(tensor) in dead

    count = -1
    while count != len(dead):  # a loop takes more than one round
        count = len(dead)
        for node in body.nodes.values():
            if node.op in _MERGES:
                entries = [t for t in operands(node) if body.producer(t).op != "NextIteration"]
                if all(map(is_dead, entries)):
                    dead.add(node.name)
            elif any(map(is_dead, node.input)):
                dead.add(node.name)
    for node in body.find(*_MERGES):
        live = [tensor for tensor in operands(node) if not is_dead(tensor)]
        if len(live) == 1:
            waits = [tensor for tensor in controls(node) if not is_dead(tensor)]
            become(node, "Identity", [*live, *waits], T=node.attr["T"].type)
    switches = [body.nodes[name] for name in taken if name in body.nodes]
    for node in switches:
        # The condition stays a control input: it ties the node to any branch around this one.
        waits = [*controls(node), f"^{node_name(node.input[1])}"]
        become(node, "Identity", [node.input[0], *waits], T=node.attr["T"].type)
    body.redirect({f"{node.name}:1": f"{node.name}:0" for node in switches})
    body.effects = [effect for effect in body.effects if not is_dead(effect)]
    body.prune()
