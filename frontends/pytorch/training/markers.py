"""Operators that carry training behaviour through PyTorch's exporter, and the marks they become."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.fx import Node

from irconv.core import training
from irconv.core.graph import walk
from irconv.core.training import Behaviour, Kind
from irconv.frontends.pytorch.aten.registry import Value, op, translation
from irconv.frontends.pytorch.training import branches, graphs

BEHAVIOUR = "irconv.behaviour"  # an annotation: its number in the `Findings`
LAYER_DROPOUT = "irconv.layer_dropout"  # an annotation: the rate between recurrent layers

_SCOPE_KEYS = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy"


@torch.library.custom_op("irconv::marked", mutates_args=())
def _marked(x: Tensor, behaviour: int) -> Tensor:
    return x.clone()


@torch.library.custom_op("irconv::by_mode", mutates_args=())
def _by_mode(in_training: Tensor, in_inference: Tensor, behaviour: int) -> Tensor:
    return in_inference.clone()


for _operator in (_marked, _by_mode):
    _operator.register_fake(lambda x, *_: torch.empty_like(x))

MARKED = torch.ops.irconv.marked.default
BY_MODE = torch.ops.irconv.by_mode.default
DROPOUT = torch.ops.irconv.idle_dropout.default
IDLE = frozenset({MARKED, DROPOUT})  # in inference they give their first operand


@translation(MARKED)
def _identity(x: Value, behaviour: int) -> Value:
    return op.Identity(x)


@translation(BY_MODE)
def _choice(in_training: Value, in_inference: Value, behaviour: int) -> Value:
    """It only holds both operands, until `branches` puts an If in its place."""
    return op.Add(in_training, in_inference)


@dataclass
class Findings:
    """The behaviours of one model. An FX node can hold only their numbers."""

    root: str  # the name of the model's class
    numbered: list[Behaviour] = field(default_factory=list)
    others: dict[tuple[str, str], Behaviour] = field(default_factory=dict)

    def copy(self) -> Findings:
        """For a trace that may be thrown away."""
        return Findings(self.root, list(self.numbered), dict(self.others))

    def owner(self, path: str) -> str:
        return path or self.root

    def number(self, kind: Kind, path: str, **settings: Any) -> int:
        self.numbered.append(Behaviour(kind, self.owner(path), settings))
        return len(self.numbered) - 1

    def note(self, node: Node, kind: Kind, **settings: Any) -> None:
        """For the standard node that this one becomes."""
        graphs.annotate(node, BEHAVIOUR, self.number(kind, graphs.module_path(node), **settings))

    def mark(self, x: Node, place: Node, kind: Kind, **settings: Any) -> Node:
        """`x` after the behaviour, which belongs to the module of `place`."""
        number = self.number(kind, graphs.module_path(place), **settings)
        return graphs.insert(place, MARKED, x, number, like=x)

    def other(self, path: str, detail: str) -> None:
        self.others[path, detail] = Behaviour(Kind.OTHER, self.owner(path), detail=detail)


def carry_over(model: ir.Model, findings: Findings, statistics: Kind) -> None:
    """Mark the translated graph. `statistics` is for a BatchNorm without a note."""
    bodies = (model.graph, *(function.graph for function in model.functions.values()))
    every = [node for body in bodies for node in walk(body)]
    nodes = [node for node in every if "node" in node.meta]
    for node in every:
        if node.op_type == "BatchNormalization" and "node" not in node.meta:  # it was inlined
            training.mark(node, Behaviour(statistics, findings.root))
    choices = {}
    for node in nodes:
        traced = node.meta["node"]
        number = graphs.annotation(traced, BEHAVIOUR)
        noted = None if number is None else findings.numbered[number]
        if traced.target in IDLE and not (result := node.outputs[0]).is_graph_output():
            result.name = f"val_{result.name}"  # so that no layer is named after the marker
        if traced.target is MARKED:
            training.mark(node, behaviour := findings.numbered[traced.args[1]])
            for key in _SCOPE_KEYS if behaviour.kind is Kind.STOP_GRADIENT else ():
                node.metadata_props.pop(key, None)  # it is no part of the layer that reads it
        elif traced.target is BY_MODE:
            choices[node] = findings.numbered[traced.args[2]]
        elif node.op_type == "BatchNormalization":
            owner = findings.owner(graphs.module_path(traced))
            training.mark(node, noted or Behaviour(statistics, owner))
        elif node.op_type == "Gather" and noted and noted.kind is Kind.PADDING_ROW:
            training.mark(node, noted)
    _drop_between_layers(node for node in nodes if node.op_type in ("GRU", "LSTM", "RNN"))
    branches.build(model.graph, choices)
    training.Training.of(model).behaviours += findings.others.values()


def _drop_between_layers(layers: Iterable[ir.Node]) -> None:
    for traced, stack in itertools.groupby(layers, lambda node: node.meta["node"]):
        rate = graphs.annotation(traced, LAYER_DROPOUT)
        for layer in list(stack)[1:] if rate else ():
            ratio = ir.node("Constant", [], {"value_float": float(rate)})
            dropout = ir.node("Dropout", [layer.inputs[0], ratio.outputs[0]])
            dropout.metadata_props.update(layer.metadata_props)
            layer.prepend([ratio, dropout])
            layer.replace_input_with(0, dropout.outputs[0])
