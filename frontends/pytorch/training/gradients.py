"""Follows gradients through a trace, and inserts a marker wherever the source stops one.

The marker goes where a stopped tensor meets one that has a gradient, so a `no_grad` region needs
one for each result. Unlike `detach` it makes a copy, so nothing can write through it.
"""

from __future__ import annotations

import enum
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from irconv.core.training import Kind
from irconv.frontends.pytorch import graphs
from irconv.frontends.pytorch.aten.training_ops import MARKED
from irconv.frontends.pytorch.tracing import upcasts
from irconv.frontends.pytorch.training.markers import Findings

aten = torch.ops.aten

FUNCTION = "irconv.function"  # an annotation: the name of the autograd.Function that was running
UNSEEN_WRITE = "a write that autograd does not see"

_DETACHING = "detach", "detach_", "detach_copy"
_TO_NUMBER = "_local_scalar_dense", "item"  # in the graph, the number stays a tensor
_RETURNING_SELF = "contiguous", "flatten", "to", "type_as"  # if there is nothing to do
_SHAPED_BY_SECOND = "expand_as", "reshape_as", "type_as", "view_as"


class _Flow(enum.IntEnum):
    NONE = 0  # the tensor depends on no weight or input
    STOPPED = 1
    OPEN = 2


@dataclass(eq=False)
class _Base:
    """A tensor together with its views. Autograd gives them one history."""

    node: Node
    flow: _Flow
    stopper: str  # the module that stopped the gradient
    sharers: list[_Base] = field(default_factory=list)  # all bases of the same memory
    overwriter: Node | None = None  # a write to it that autograd did not see


def mark_stops(program: ExportedProgram, findings: Findings) -> None:
    """Insert the markers in place. The program must come from `graphs.editable`."""
    kinds = InputKind.PARAMETER, InputKind.USER_INPUT
    starts = {spec.arg.name for spec in program.graph_signature.input_specs if spec.kind in kinds}
    follower = _Follower(findings)
    for node in list(program.graph.nodes):
        if node.op == "placeholder":
            follower.start(node, _Flow.OPEN if node.name in starts else _Flow.NONE)
        else:
            follower.step(node)
    for body in graphs.subgraphs(program.graph_module):
        for node in filter(stops, body.graph.nodes):
            findings.unsupported(
                graphs.module_path(node), "a stopped gradient in a branch or a loop"
            )


def written_weights(program: ExportedProgram) -> list[str]:
    """The parameters and buffers that the program writes to, directly or through a view."""
    signature = program.graph_signature
    names = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    found = []
    for target in (x for node in program.graph.nodes for x in _written(node)):
        while (earlier := next(iter(_written(target)), None) or _viewed(target)) is not None:
            target = earlier
        found += [names[target.name]] if target.name in names else []
    return list(dict.fromkeys(found))


def stops(node: Node) -> bool:
    """Whether the node's result has no gradient, whatever its operands have."""
    if graphs.name(node) in _DETACHING:  # `torch.tensor` is traced with one
        return graphs.name(node.all_input_nodes[0]) not in ("lift_fresh", "lift_fresh_copy")
    if graphs.name(node) == "normal":  # its translation has a gradient for the mean
        return True
    return bool(graphs.annotation(node, graphs.WITHOUT_GRADIENT)) and not _returns_operand(node)


def has_views(x: Node) -> bool:
    """Whether another tensor of the trace may share its memory."""
    while _written(x):
        x = _written(x)[0]
    return _viewed(x) is not None or any(_viewed(user) is x for user in x.users)


class _Follower:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._bases: dict[Node, _Base] = {}
        self._markers: dict[Node, Node] = {}  # they hold until the next write

    def start(self, node: Node, flow: _Flow, stopper: str = "", shares: Node | None = None) -> None:
        sharers = self._bases[shares].sharers if shares else []
        base = _Base(node, flow if _is_differentiable(node) else _Flow.NONE, stopper, sharers)
        sharers.append(base)
        self._bases[node] = base

    def step(self, node: Node) -> None:
        operands = _operands(node)
        bases = [self._bases[x] for x in operands]
        flow = max((base.flow for base in bases), default=_Flow.NONE)
        stopper = next((base.stopper for base in bases if base.flow is _Flow.STOPPED), "")
        if stops(node) and flow is _Flow.OPEN:
            flow, stopper = _Flow.STOPPED, graphs.module_path(node)
        written, viewed = _written(node), _viewed(node)
        if graphs.name(node) in _TO_NUMBER and flow:
            node.replace_input_with(operands[0], self._marker(operands[0], node))
        elif node.op == "output" or (flow is _Flow.OPEN and _is_differentiable(node)):
            self._pass_gradient(node, operands, written)
        for target in written:
            self._write(node, self._bases[target], flow, stopper)
        if written and not isinstance(node.meta.get("val"), tuple | list):
            self._bases[node] = self._bases[written[0]]
        elif viewed and not stops(node):
            self._bases[node] = self._bases[viewed]
        else:
            self.start(node, flow, stopper, shares=viewed)
        if graphs.name(node) == "detach_":
            node.target = aten.detach.default

    def _pass_gradient(self, node: Node, operands: list[Node], written: list[Node]) -> None:
        if (function := graphs.annotation(node, FUNCTION)) is not None:
            self._findings.unsupported(*function)
        for x in operands:
            base = self._bases[x]
            if base.overwriter is not None:
                is_renorm = graphs.name(base.overwriter) == "embedding_renorm_"
                detail = "an embedding with max_norm" if is_renorm else UNSEEN_WRITE
                self._findings.unsupported(graphs.module_path(base.overwriter), detail)
            if base.flow is not _Flow.STOPPED:
                continue
            if x in written:
                past = self._marker(base.node, node)
                graphs.insert(node, aten.copy_.default, base.node, past, like=past)
            elif graphs.is_float(x):
                node.replace_input_with(x, self._marker(x, node))
            else:
                self._findings.unsupported(base.stopper, "a stopped gradient of complex numbers")

    def _marker(self, x: Node, place: Node) -> Node:
        if x not in self._markers:
            base = self._bases[x]
            stopper = base.stopper if base.flow is _Flow.STOPPED else graphs.module_path(place)
            number = self._findings.add(Kind.STOP_GRADIENT, stopper)
            self._markers[x] = marker = graphs.insert(place, MARKED, x, number, like=x)
            marker.meta.update({k: x.meta[k] for k in ("nn_module_stack",) if k in x.meta})
        return self._markers[x]

    def _write(self, node: Node, target: _Base, flow: _Flow, stopper: str) -> None:
        for base in target.sharers:
            is_seen = base is target and not stops(node)
            if base.flow is _Flow.OPEN and not is_seen:
                base.overwriter = node
            elif base.flow is not _Flow.OPEN and flow and _is_differentiable(base.node):
                base.flow = flow if is_seen else _Flow.STOPPED
                base.stopper = stopper or base.stopper
        self._markers = {
            x: marker for x, marker in self._markers.items() if self._bases[x] not in target.sharers
        }


def _is_differentiable(node: Node) -> bool:
    results = filter(torch.is_tensor, pytree.tree_leaves(node.meta.get("val")))
    return any(x.is_floating_point() or x.is_complex() for x in results)


def _operands(node: Node) -> list[Node]:
    """The operands whose values the node reads, and not only their shape or dtype."""
    name = graphs.name(node)
    if name.endswith("_like") or name.startswith(("new_", "_assert")):
        return []
    return node.all_input_nodes[:1] if name in _SHAPED_BY_SECOND else node.all_input_nodes


def _written(node: Node) -> list[Node]:
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.is_mutable or _changes_only_layout(node):
        return []
    given = graphs.arguments(node)
    targets = [given[x.name] for x in schema.arguments if x.alias_info and x.alias_info.is_write]
    return [x for x in pytree.tree_leaves(targets) if isinstance(x, Node)]


def _changes_only_layout(node: Node) -> bool:
    tags: Any = getattr(node.target, "tags", ())
    return torch.Tag.inplace_view in tags or graphs.name(node) in ("detach_", "requires_grad_")


def _viewed(node: Node) -> Node | None:
    """The operand whose memory the node's result may share."""
    if node.target is operator.getitem:
        return node.all_input_nodes[0] if _viewed(node.all_input_nodes[0]) else None
    if graphs.name(node) in ("to", "type_as"):
        return node.all_input_nodes[0] if _returns_operand(node) else None
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.returns or schema.returns[0].alias_info is None:
        return None
    return None if _written(node) else node.all_input_nodes[0]


def _returns_operand(node: Node) -> bool:
    """Whether the node returns its operand itself, which keeps its gradient under `no_grad`."""
    if upcasts.starts(node):
        return True
    if graphs.name(node) not in _RETURNING_SELF or graphs.arguments(node).get("copy"):
        return False
    x = node.all_input_nodes[0]
    before, after = x.meta["val"], node.meta["val"]
    is_laid_out_alike = str(before.stride()) == str(after.stride())
    return before.dtype == after.dtype and before.ndim == after.ndim and is_laid_out_alike
