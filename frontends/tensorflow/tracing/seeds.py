"""Rewrites stateless random operators that a generator seeds as ordinary random operators."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from irconv.frontends.tensorflow.body import Body, NodeDef, operands

# The operator without a seed, and the operands that it keeps.
_SEEDLESS = {
    "StatelessRandomUniformV2": ("RandomUniform", (0,)),
    "StatelessRandomNormalV2": ("RandomStandardNormal", (0,)),
    "StatelessRandomUniformIntV2": ("RandomUniformInt", (0, 4, 5)),
}


def forget_seeds(body: Body, generators: Collection[str]) -> None:
    """Only draws seeded by `generators` are rewritten. A fixed seed repeats its numbers."""
    seeds = {node.name: _seed(body, node) for node in body.find(*_SEEDLESS)}
    counts = Counter(seeds.values())
    for name, seed in seeds.items():
        if seed is None or counts[seed] > 1 or not set(generators) & set(body.upstream([seed])):
            continue
        node = body.nodes[name]
        operator, kept = _SEEDLESS[node.op]
        node.op, node.input[:] = operator, [node.input[index] for index in kept]
        node.attr["T"].type = node.attr["Tshape"].type
        del node.attr["Tshape"]
        if operator == "RandomUniformInt":
            node.attr["Tout"].type = node.attr["dtype"].type
            del node.attr["dtype"]


def _seed(body: Body, draw: NodeDef) -> str | None:
    """The last node that reads a variable on the way to the draw's key."""
    nodes = body.upstream(operands(draw)[1:3])
    reads = [name for name, n in nodes.items() if n.op in ("ReadVariableOp", "RngReadAndSkip")]
    return reads[-1] if reads else None
