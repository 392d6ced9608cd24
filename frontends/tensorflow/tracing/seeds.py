"""Random operators that take their seed from a generator, as operators that need none."""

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
    """`generators` are the variables that the function advances. Other seeds repeat their draw."""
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
    """The last node on the way to its key that reads a variable."""
    nodes = body.upstream(operands(draw)[1:3])
    reads = [name for name, n in nodes.items() if n.op in ("ReadVariableOp", "RngReadAndSkip")]
    return reads[-1] if reads else None
