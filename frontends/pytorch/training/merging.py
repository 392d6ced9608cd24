"""Merges the inference trace into the training trace. Both are decomposed, and so functional.

Each inference node is paired with a training node that makes the same call, or else copied. Where
the operands of a pair differ, a choice by mode is inserted. So any pairing is exact, and a good one
only keeps the choices few and small.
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
from irconv.frontends.pytorch import graphs
from irconv.frontends.pytorch.aten.training_ops import BY_MODE, DROPOUT, IDLE, MARKED
from irconv.frontends.pytorch.training.markers import Findings

aten = torch.ops.aten

_COPYING = "alias", "clone", "detach", "lift_fresh_copy"
_RESHAPES = aten._unsafe_view.default, aten.reshape.default, aten.view.default
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


class OutputsDiffer(Exception):
    """The results of the two modes differ in type, so no If can choose between them."""


def merge(
    training: ExportedProgram, inference: ExportedProgram, findings: Findings, called: set[str]
) -> None:
    """Make `training` compute both modes. `called` has the modules that run in both."""
    ends = list(itertools.zip_longest(_results(training), _results(inference)))
    if any(_type(train_node) != _type(eval_node) for train_node, eval_node in ends):
        raise OutputsDiffer
    merger = _Merger(training, inference, findings, called)
    for node in _needed(inference):
        merger.pair(node)
    output = training.graph.output_node()
    returned: Any = output.args[0]
    first = len(returned) - len(ends)  # the inputs that it writes to come before
    chosen = [merger.chosen(train_node, eval_node, output) for train_node, eval_node in ends]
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
        own = {_input_key(spec): spec.arg.name for spec in _inputs(training)}
        holders = {node.name: node for node in training.graph.find_nodes(op="placeholder")}
        others = {node.name: node for node in inference.graph.find_nodes(op="placeholder")}
        self._pairs: dict[Node, Node] = {  # by inference node
            others[spec.arg.name]: holders[own[key]]
            for spec in _inputs(inference)
            if (key := _input_key(spec)) in own
        }
        self._paired = set(self._pairs.values())
        self._copies: dict[Node, Node] = {}
        self._ready: dict[Node, int] = {}  # the last training position that a node needs
        self._choices: dict[tuple[Node, Node], Node] = {}

    def pair(self, node: Node) -> None:
        """Find the partner of an inference node whose operands have already been visited."""
        ready = max((self._ready.get(x, -1) for x in node.all_input_nodes), default=-1)
        if node.op == "call_function" and (partner := self._partner(node, ready)) is not None:
            self._unpaired[_call(node)].remove(partner)
            self._pairs[node], ready = partner, max(ready, self._places[partner])
            self._paired.add(partner)
            eval_operands = iter(_operands(node))
            partner.args, partner.kwargs = torch.fx.map_arg(
                (partner.args, partner.kwargs),
                lambda x: self.chosen(x, next(eval_operands, x), partner),
            )
        self._ready[node] = ready

    def _partner(self, node: Node, ready: int) -> Node | None:
        """The unpaired training node that matches best, by operands, line and module."""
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

    def _is_same(self, train_node: Node, eval_node: Node) -> bool:
        """Whether a training node has the same value as an inference node, in inference."""
        train_node, eval_node = _through_idle(train_node), _through_idle(eval_node)
        if self._pairs.get(eval_node) is train_node:
            return True
        if train_node in self._constants and eval_node in self._constants:
            a, b = self._constants[train_node], self._constants[eval_node]
            return a.dtype == b.dtype and torch.equal(a, b)
        if train_node.op == eval_node.op == "get_attr":
            return _code(train_node) == _code(eval_node)
        size = train_node.meta.get("val")
        is_plain_size = isinstance(size, _SYMBOLIC) and not has_free_unbacked_symbols(size)
        return is_plain_size and _type(train_node) == _type(eval_node)

    def chosen(self, train_node: Any, eval_node: Any, reader: Node) -> Any:
        """The operand for `reader`: the training node if both agree, or else a choice by mode."""
        if (
            not isinstance(train_node, Node)
            or train_node is eval_node
            or self._is_same(train_node, eval_node)
        ):
            return train_node
        if not _can_choose(train_node, eval_node):
            raise OutputsDiffer
        is_read_once = len(train_node.users) == 1 and _operands(reader).count(train_node) == 1
        if is_read_once and self._is_noise_layer(train_node):
            reader.prepend(train_node)
            self._places[train_node] = self._places[reader]
            train_node.update_arg(0, self.chosen(train_node.args[0], eval_node, train_node))
            return train_node
        key = train_node, _through_idle(eval_node)
        if key not in self._choices or self._choices[key] > reader:
            path, model = self._owner(train_node, eval_node, reader)
            operands = (
                train_node,
                self._copy(eval_node, reader),
                self._findings.add(Kind.MODE, path),
            )
            self._choices[key] = choice = graphs.insert(reader, BY_MODE, *operands, like=train_node)
            stack = model.meta.get("nn_module_stack", {})
            depth = graphs.scopes(model).index(path) + 1 if path else 1
            choice.meta["nn_module_stack"] = dict(list(stack.items())[:depth])
            self._places[choice] = self._places[reader]
        return self._choices[key]

    def _copy(self, node: Node, reader: Node) -> Node:
        """Copy an inference node and its unpaired inputs into the merged graph, before `reader`."""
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
        """The node's counterpart, after any dropout that follows it and must stay outside."""
        if (node := _through_idle(node)) not in self._pairs:
            return self._copies[node]
        last = self._pairs[node]
        while len(users := [x for x in last.users if not _is_size(x)]) == 1:
            if not self._is_noise_layer(users[0]) or users[0] >= reader:
                break
            last = users[0]
        return last

    def _is_noise_layer(self, node: Node) -> bool:
        """Whether it is dropout or noise that runs in both modes, and so belongs in no branch."""
        if graphs.module_path(node) not in self._called:
            return False
        if node.target is MARKED:
            return self._findings.numbered[node.args[1]].kind in NOISE  # type: ignore[index]
        return node.target is DROPOUT

    def _own_part(self, node: Node, paired: Any) -> set[Node]:
        """The nodes that this one depends on and that the other mode lacks."""
        found, pending = set(), [node]
        while pending:
            item = _through_idle(pending.pop())
            if item not in paired and item not in found and item.target is not BY_MODE:
                found.add(item)
                pending += item.all_input_nodes
        return found

    def _owner(self, train_node: Node, eval_node: Node, reader: Node) -> tuple[str, Node]:
        """The innermost module of both modes that holds the difference, and a node in it."""
        nodes = [*self._own_part(train_node, self._paired), *self._own_part(eval_node, self._pairs)]
        nodes = [x for x in nodes if x.op == "call_function" and not _is_size(x)]
        nodes = (
            nodes
            or [x for x in (train_node, eval_node, reader) if x.op == "call_function"]
            or [reader]
        )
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
    """The input specs without the constants, whose names depend on the trace."""
    specs = program.graph_signature.input_specs
    return [spec for spec in specs if spec.kind is not InputKind.CONSTANT_TENSOR]


def _input_key(spec: Any) -> Hashable:
    return spec.kind, spec.target or spec.arg.name


def _constants(program: ExportedProgram) -> dict[Node, Any]:
    names = program.graph_signature.inputs_to_lifted_tensor_constants
    holders = program.graph.find_nodes(op="placeholder")
    return {node: program.constants[names[node.name]] for node in holders if node.name in names}


def _through_idle(node: Node) -> Node:
    while node.target in IDLE or graphs.name(node) in _COPYING:
        node = node.all_input_nodes[0]
    return node


def _operands(node: Node) -> list[Node]:
    if _is_plain_reshape(node):
        return node.all_input_nodes[:1]
    found: list[Node] = []
    torch.fx.map_arg((node.args, node.kwargs), found.append)
    return found


def _call(node: Node) -> Hashable:
    """A key for pairing nodes: the operator, its settings and its result type."""
    if _is_plain_reshape(node):
        return "reshape", _type(node)
    settings = repr(torch.fx.map_arg((node.args, node.kwargs), lambda _: ""))
    return node.target, settings, _type(node)


def _is_plain_reshape(node: Node) -> bool:
    """Such a reshape is paired by result type, as its operator depends on the mode's strides."""
    return node.target in _RESHAPES and not has_free_unbacked_symbols(node.meta["val"])


def _type(item: Any) -> str:
    def text(x: Any) -> str:
        return f"{x.dtype}{list(x.shape)}" if torch.is_tensor(x) else repr(x)

    return str(pytree.tree_map(text, item.meta.get("val") if isinstance(item, Node) else item))


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), _SYMBOLIC)


def _can_choose(train_node: Node, eval_node: Node) -> bool:
    return torch.is_tensor(train_node.meta.get("val")) and _type(train_node) == _type(eval_node)


def _code(holder: Node) -> list[str]:
    """The code of the subgraph that a `get_attr` node refers to."""
    body = getattr(holder.graph.owning_module, str(holder.target))
    return [part.code for part in (body, *graphs.subgraphs(body))]
