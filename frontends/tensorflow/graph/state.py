"""Turns the variables that each run updates, such as a stateful RNN's, into inputs and outputs."""

from __future__ import annotations

import itertools

import tensorflow as tf

from irconv.frontends.tensorflow.body import (
    Body,
    NodeDef,
    become,
    become_placeholder,
    controls,
    operands,
)

_UPDATES = {
    "AssignVariableOp": "Identity",
    "AssignAddVariableOp": "AddV2",
    "AssignSubVariableOp": "Sub",
}


def make_ports(body: Body) -> list[str]:
    """Append an input and an output for each such variable, and return the variables' names.

    A variable is left alone, and refused later, unless the order of its uses is certain.
    """
    found: list[str] = []
    while True:  # one state may only feed another
        read, readers = body.upstream(body.outputs), body.readers()
        variables = (node for node in body.find("VarHandleOp") if node.name in read)
        ordered = ((node, _in_order(body, readers[node.name])) for node in variables)
        if (chosen := next((pair for pair in ordered if pair[1]), None)) is None:
            return found
        _rewrite(body, *chosen)
        found.append(chosen[0].name)


def _in_order(body: Body, uses: list[NodeDef]) -> list[NodeDef]:
    """A variable's reads and updates as they run. Empty if it has no update, or another use."""
    kinds = {node.op for node in uses} - {"ReadVariableOp"}
    if not kinds or not kinds <= set(_UPDATES):
        return []
    earlier = {node.name: body.upstream([node.name], control=True) for node in uses}
    uses = sorted(uses, key=lambda node: len(earlier[node.name]))
    is_certain = all(
        first.name in earlier[second.name] or first.op == second.op == "ReadVariableOp"
        for first, second in itertools.combinations(uses, 2)
    )
    return uses if is_certain else []


def _rewrite(body: Body, variable: NodeDef, uses: list[NodeDef]) -> None:
    dtype, value = variable.attr["dtype"].type, f"{variable.name}:0"
    become_placeholder(variable, dtype, tf.TensorShape(variable.attr["shape"].shape))
    body.inputs.append(value)
    for node in uses:
        operator, given = _UPDATES.get(node.op, "Identity"), operands(node)[1:]
        inputs = given if node.op == "AssignVariableOp" else [value, *given]
        become(node, operator, [*inputs, *controls(node)], T=dtype)
        value = f"{node.name}:0" if given else value
    body.outputs.append(value)
