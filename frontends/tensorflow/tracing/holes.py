"""A traced function with holes: nodes that the caller lowers itself, such as inner layers."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from irconv.frontends.tensorflow.body import Body, NodeDef, become, become_placeholder

HOLE = "IrconvHole"  # the operator of a hole's node


@dataclass(frozen=True)
class Hole:
    """A step that is left out of a trace, with the types of its operands and results."""

    step: Any  # a layer call, noise or a choice
    operands: Sequence[tf.TensorSpec]
    results: Sequence[tf.TensorSpec]
    key: Hashable = None  # equal for holes that compute the same in inference
    is_identity: bool = False  # whether its results are its operands in inference
    is_inference: bool = False  # whether it never runs in training


@dataclass
class Trace:
    """A traced body, the types of its results, and its holes."""

    body: Body
    results: Sequence[tf.TensorSpec]
    holes: dict[str, Hole] = field(default_factory=dict)  # by node, in the order of the calls

    def copy(self) -> Trace:
        return replace(self, body=copy.deepcopy(self.body), holes=dict(self.holes))

    def become_hole(self, node: NodeDef, hole: Hole, operands: Sequence[str]) -> None:
        """Rewrite a node in place as a hole that reads these operands."""
        become(node, HOLE, operands)
        node.attr["_output_shapes"].list.shape.extend(x.shape.as_proto() for x in hole.results)
        self.holes[node.name] = hole

    def ordered(self, with_unread: bool = True) -> dict[str, NodeDef]:
        """The needed nodes in topological order. `with_unread` keeps holes that nothing reads."""
        body = self.body
        if with_unread:
            return body.upstream([*body.inputs, *self.holes, *body.outputs])
        needed = body.upstream(body.outputs)
        return body.upstream([*body.inputs, *filter(needed.get, self.holes), *body.outputs])

    def cut(self, with_unread: bool) -> list[Hole]:
        """Turn each hole's operands into outputs of the body, and its results into inputs."""
        body = self.body
        body.nodes = self.ordered(with_unread)
        nodes, replacements = body.find(HOLE), {}
        for node in nodes:
            body.outputs += node.input
            for index, spec in enumerate(self.holes[node.name].results):
                result = body.add(f"{node.name}_result")
                become_placeholder(result, spec.dtype.as_datatype_enum, spec.shape)
                body.inputs.append(f"{result.name}:0")
                replacements[f"{node.name}:{index}"] = body.inputs[-1]
        body.redirect(replacements)
        body.prune()
        return [self.holes[node.name] for node in nodes]
