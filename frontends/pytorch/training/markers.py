"""Records training behaviour during tracing, and marks the ONNX nodes with it afterwards."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
from torch.fx import Node

from irconv.core import training
from irconv.core.training import Behaviour, Kind
from irconv.frontends.pytorch import graphs
from irconv.frontends.pytorch.aten.lowering import SCOPE_KEYS
from irconv.frontends.pytorch.aten.training_ops import BY_MODE, IDLE, MARKED
from irconv.frontends.pytorch.training import branches

BEHAVIOUR = "irconv.behaviour"  # an annotation: an index into `Findings.numbered`
LAYER_DROPOUT = "irconv.layer_dropout"  # an annotation: the rate between recurrent layers


@dataclass
class Findings:
    """The training behaviours of one model. An FX node refers to one by its index."""

    root: str  # the name of the model's class
    numbered: list[Behaviour] = field(default_factory=list)
    others: dict[tuple[str, str], Behaviour] = field(default_factory=dict)

    def copy(self) -> Findings:
        """Copy the findings, for a trace that may be discarded."""
        return Findings(self.root, list(self.numbered), dict(self.others))

    def owner(self, path: str) -> str:
        """The name for a module in messages: its path, or the class name for the root."""
        return path or self.root

    def add(self, kind: Kind, path: str, **settings: Any) -> int:
        """Record a behaviour of the module at `path`, and return its index."""
        self.numbered.append(Behaviour(kind, self.owner(path), settings))
        return len(self.numbered) - 1

    def annotate(self, node: Node, kind: Kind, **settings: Any) -> None:
        """Record a behaviour of the ONNX node that this node will become."""
        graphs.annotate(node, BEHAVIOUR, self.add(kind, graphs.module_path(node), **settings))

    def mark(self, x: Node, place: Node, kind: Kind, **settings: Any) -> Node:
        """Insert a marker that applies the behaviour to `x`, in the module of `place`."""
        number = self.add(kind, graphs.module_path(place), **settings)
        return graphs.insert(place, MARKED, x, number, like=x)

    def unsupported(self, path: str, detail: str) -> None:
        """Record a behaviour that no target can express."""
        self.others[path, detail] = Behaviour(Kind.OTHER, self.owner(path), detail=detail)


def mark_onnx(model: ir.Model, findings: Findings, statistics: Kind) -> None:
    """Mark the translated graph. A BatchNorm without an annotation gets the kind `statistics`."""
    nodes, choices = graphs.translated_nodes(model), {}
    for node in nodes:
        traced = node.meta["node"]
        number = graphs.annotation(traced, BEHAVIOUR)
        noted = None if number is None else findings.numbered[number]
        if traced.target in IDLE and not (result := node.outputs[0]).is_graph_output():
            result.name = f"val_{result.name}"  # so that no layer is named after the marker
        if traced.target is MARKED:
            training.mark(node, behaviour := findings.numbered[traced.args[1]])
            for key in SCOPE_KEYS if behaviour.kind is Kind.STOP_GRADIENT else ():
                node.metadata_props.pop(key, None)  # it is not part of the layer that reads it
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
