"""Joins the inference trace into the training trace. Both are decomposed, so nothing is written.

Each node of inference is paired with one of training that makes the same call, or else copied.
Where the operands of a pair differ, a choice by mode stands between them. So any pairing is exact,
and a good one only keeps the choices few and small.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils import _pytree as pytree

from irconv.core.training import NOISE, Kind
from irconv.frontends.pytorch.training import graphs, markers
from irconv.frontends.pytorch.training.markers import Findings

aten = torch.ops.aten

_COPYING = "alias", "clone", "detach", "lift_fresh_copy"
_RESHAPES = aten._unsafe_view.default, aten.reshape.default, aten.view.default
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


class OutputsDiffer(Exception):
    """No If can choose between the results of the two modes."""


def merge(
    training: ExportedProgram, inference: ExportedProgram, findings: Findings, called: set[str]
) -> None:
    """Afterwards `training` computes both modes. `called` has the modules that run in both."""
    ends = list(itertools.zip_longest(_results(training), _results(inference)))
    if any(_type(ours) != _type(theirs) for ours, theirs in ends):
        raise OutputsDiffer
    merger = _Merger(training, inference, findings, called)
    for node in _needed(inference):
        merger.pair(node)
    output = training.graph.output_node()
    returned: Any = output.args[0]
    first = len(returned) - len(ends)  # the inputs that it writes to come before
    chosen = [merger.chosen(ours, theirs, output) for ours, theirs in ends]
    output.args = ((*returned[:first], *chosen),)
    graphs.remove_unread(training.graph)
    graphs.rename_outputs(training)


class _Merger:
    def __init__(
        self,
        training: ExportedProgram,
        inference: ExportedProgram,
        findings: Findings,
        called: set[str],
    ) -> None:
        self._module, self._findings, self._called = training.graph_module, findings, called
        self._places = {node: index for index, node in enumerate(training.graph.nodes)}
        self._unpaired: dict[Hashable, list[Node]] = collections.defaultdict(list)
        for node in training.graph.nodes:
            if node.op == "call_function" and _through_idle(node) is node:
                self._unpaired[_call(node)].append(node)
        self._constants = _constants(training) | _constants(inference)
        own = {_input_key(training, spec): spec.arg.name for spec in _inputs(training)}
        holders = {node.name: node for node in training.graph.find_nodes(op="placeholder")}
        others = {node.name: node for node in inference.graph.find_nodes(op="placeholder")}
        self._pairs: dict[Node, Node] = {  # by the node of inference
            others[spec.arg.name]: holders[own[key]]
            for spec in _inputs(inference)
            if (key := _input_key(inference, spec)) in own
        }
        self._paired = set(self._pairs.values())
        self._copies: dict[Node, Node] = {}
        self._ready: dict[Node, int] = {}  # the last place in training that such a node needs
        self._choices: dict[tuple[Node, Node], Node] = {}

    def pair(self, node: Node) -> None:
        """Find the partner of a node of inference. Its operands have been seen."""
        ready = max((self._ready.get(x, -1) for x in node.all_input_nodes), default=-1)
        if node.op == "call_function" and (partner := self._partner(node, ready)) is not None:
            self._unpaired[_call(node)].remove(partner)
            self._pairs[node], ready = partner, max(ready, self._places[partner])
            self._paired.add(partner)
            theirs = iter(_operands(node))
            partner.args, partner.kwargs = torch.fx.map_arg(
                (partner.args, partner.kwargs), lambda x: self.chosen(x, next(theirs, x), partner)
            )
        self._ready[node] = ready

    def _partner(self, node: Node, ready: int) -> Node | None:
        """Inference has lost the modules of a `no_grad` region, so those are only a hint."""
        best, best_score = None, (False, False, False, 0)
        for other in self._unpaired.get(_call(node), ()):
            pairs = list(zip(_operands(other), _operands(node), strict=True))
            differing = [pair for pair in pairs if not self._is_same(*pair)]
            is_near = graphs.module_path(other) == graphs.module_path(node)
            if is_near and not differing:
                return other
            shared = [x for x, y in pairs if (x, y) not in differing and graphs.is_float(x)]
            is_same_line = graphs.site(other) == graphs.site(node)
            is_likely = is_same_line or any(is_near or x.op == "placeholder" for x in shared)
            is_possible = self._places[other] > ready and all(_can_choose(*x) for x in differing)
            score = not differing, is_same_line, is_near, len(shared)
            if (not differing or (is_likely and is_possible)) and score > best_score:
                best, best_score = other, score
        return best

    def _is_same(self, ours: Node, theirs: Node) -> bool:
        """Whether a node of training has the value of this one in inference."""
        ours, theirs = _through_idle(ours), _through_idle(theirs)
        if self._pairs.get(theirs) is ours:
            return True
        if ours in self._constants and theirs in self._constants:
            a, b = self._constants[ours], self._constants[theirs]
            return a.dtype == b.dtype and torch.equal(a, b)
        if ours.op == theirs.op == "get_attr":
            return _code(ours) == _code(theirs)
        size = ours.meta.get("val")
        is_plain_size = isinstance(size, _SYMBOLIC) and not has_free_unbacked_symbols(size)
        return is_plain_size and _type(ours) == _type(theirs)

    def chosen(self, ours: Any, theirs: Any, reader: Node) -> Any:
        """What the reader takes in either mode."""
        if not isinstance(ours, Node) or ours is theirs or self._is_same(ours, theirs):
            return ours
        if not _can_choose(ours, theirs):
            raise OutputsDiffer
        is_read_once = len(ours.users) == 1 and _operands(reader).count(ours) == 1
        if is_read_once and self._is_noise_layer(ours):
            reader.prepend(ours)
            self._places[ours] = self._places[reader]
            ours.update_arg(0, self.chosen(ours.args[0], theirs, ours))
            return ours
        key = ours, _through_idle(theirs)
        if key not in self._choices or self._choices[key] > reader:
            path, model = self._owner(ours, theirs, reader)
            operands = ours, self._copy(theirs, reader), self._findings.number(Kind.MODE, path)
            self._choices[key] = choice = graphs.insert(
                reader, markers.BY_MODE, *operands, like=ours
            )
            stack = model.meta.get("nn_module_stack", {})
            depth = graphs.scopes(model).index(path) + 1 if path else 1
            choice.meta["nn_module_stack"] = dict(list(stack.items())[:depth])
            self._places[choice] = self._places[reader]
        return self._choices[key]

    def _copy(self, node: Node, reader: Node) -> Node:
        """A node of inference in the merged graph, somewhere before the reader."""
        missing = self._own_part(node, self._pairs)
        for item in sorted(missing):
            if item not in self._copies or self._copies[item] > reader:
                with self._module.graph.inserting_before(reader):
                    self._copies[item] = made = self._adopt(item, reader)
                self._places[made] = self._places[reader]
        return self._merged(node, reader)

    def _adopt(self, node: Node, reader: Node) -> Node:
        if node.op != "placeholder":
            return graphs.adopt(self._module, node, lambda x: self._merged(x, reader))
        name = f"lifted_tensor_{len(self._constants) + len(self._places)}"
        self._module.register_buffer(name, self._constants[node])
        made = self._module.graph.get_attr(name)
        made.meta["val"] = self._constants[node]
        return made

    def _merged(self, node: Node, reader: Node) -> Node:
        """After any dropout layers that follow it, so that those stay out of the branches."""
        if (node := _through_idle(node)) not in self._pairs:
            return self._copies[node]
        last = self._pairs[node]
        while len(users := [x for x in last.users if not _is_size(x)]) == 1:
            if not self._is_noise_layer(users[0]) or users[0] >= reader:
                break
            last = users[0]
        return last

    def _is_noise_layer(self, node: Node) -> bool:
        """One that runs in both modes belongs outside any branch."""
        if graphs.module_path(node) not in self._called:
            return False
        if node.target is markers.MARKED:
            return self._findings.numbered[node.args[1]].kind in NOISE  # type: ignore[index]
        return node.target is markers.DROPOUT

    def _own_part(self, node: Node, paired: Any) -> set[Node]:
        """The nodes behind this one that the other mode lacks."""
        found, pending = set(), [node]
        while pending:
            item = _through_idle(pending.pop())
            if item not in paired and item not in found and item.target is not markers.BY_MODE:
                found.add(item)
                pending += item.all_input_nodes
        return found

    def _owner(self, ours: Node, theirs: Node, reader: Node) -> tuple[str, Node]:
        """The innermost module of both modes that holds the difference, and a node in it."""
        nodes = [*self._own_part(ours, self._paired), *self._own_part(theirs, self._pairs)]
        nodes = [x for x in nodes if x.op == "call_function" and not _is_size(x)]
        nodes = nodes or [x for x in (ours, theirs, reader) if x.op == "call_function"] or [reader]
        common = self._called.intersection(*(set(graphs.scopes(x)) for x in nodes))
        return [x for x in ("", *graphs.scopes(nodes[0])) if not x or x in common][-1], nodes[0]


def _needed(program: ExportedProgram) -> Iterator[Node]:
    """The nodes that the results depend on, in order."""
    needed = {node for node in _results(program) if isinstance(node, Node)}
    for node in reversed(program.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return (node for node in program.graph.nodes if node in needed)


def _results(program: ExportedProgram) -> list[Any]:
    returned: Any = program.graph.output_node().args[0]
    pairs = zip(program.graph_signature.output_specs, returned, strict=True)
    return [node for spec, node in pairs if spec.kind is OutputKind.USER_OUTPUT]


def _inputs(program: ExportedProgram) -> list[Any]:
    """But for the constants, whose names depend on the trace."""
    specs = program.graph_signature.input_specs
    return [spec for spec in specs if spec.kind is not InputKind.CONSTANT_TENSOR]


def _input_key(program: ExportedProgram, spec: Any) -> Hashable:
    return spec.kind, spec.target or spec.arg.name


def _constants(program: ExportedProgram) -> dict[Node, Any]:
    names = program.graph_signature.inputs_to_lifted_tensor_constants
    holders = program.graph.find_nodes(op="placeholder")
    return {node: program.constants[names[node.name]] for node in holders if node.name in names}


def _through_idle(node: Node) -> Node:
    while node.target in markers.IDLE or graphs.name(node) in _COPYING:
        node = node.all_input_nodes[0]
    return node


def _operands(node: Node) -> list[Node]:
    if _is_plain_reshape(node):
        return node.all_input_nodes[:1]
    found: list[Node] = []
    torch.fx.map_arg((node.args, node.kwargs), found.append)
    return found


def _call(node: Node) -> Hashable:
    """All that two nodes must have in common, but for their operands."""
    if _is_plain_reshape(node):
        return "reshape", _type(node)
    settings = repr(torch.fx.map_arg((node.args, node.kwargs), lambda _: ""))
    return node.target, settings, _type(node)


def _is_plain_reshape(node: Node) -> bool:
    """Strides choose its spelling, and they differ between the modes. Its result says all."""
    return node.target in _RESHAPES and not has_free_unbacked_symbols(node.meta["val"])


def _type(item: Any) -> str:
    def text(x: Any) -> str:
        return f"{x.dtype}{list(x.shape)}" if torch.is_tensor(x) else repr(x)

    return str(pytree.tree_map(text, item.meta.get("val") if isinstance(item, Node) else item))


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), _SYMBOLIC)


def _can_choose(ours: Node, theirs: Node) -> bool:
    return torch.is_tensor(ours.meta.get("val")) and _type(ours) == _type(theirs)


def _code(holder: Node) -> list[str]:
    """Of the subgraph that the node names."""
    body = getattr(holder.graph.owning_module, str(holder.target))
    return [part.code for part in (body, *graphs.subgraphs(body))]
