"""Merges the runs that `paths` traced into one graph with Ifs. The graph is functional by now.

    choose(c, head(scale(body(x))), head(body(x)))    ->    y = body(x); head(If(c, scale(y), y))

First, equal calls on equal operands become one. Then each choice moves toward the inputs, past the
calls that both sides make. Last, what only one side needs goes into that side's subgraph.
"""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node, map_arg

from irconv.frontends.pytorch import graphs
from irconv.frontends.pytorch.tracing.paths import BEGIN, CHOOSE

_Pair = tuple[Node, Node]


def join(program: ExportedProgram) -> None:
    """Rewrite a decomposed program in place."""
    graph = program.graph
    _merge_equal_calls(program)
    branches: dict[Any, list[Node]] = {}
    for node in sorted(graph.find_nodes(op="call_function", target=CHOOSE)):
        branches.setdefault(node.args[3], []).append(node)
    numbers = itertools.count(-1, -1)
    for choices in branches.values():  # the inner ones come first
        _Joiner(choices, collections.defaultdict(numbers.__next__)).run()
    holders = list(graph.find_nodes(op="placeholder"))
    returned: Any = graph.output_node().args[0]
    module = _Scope(returned, set(holders), holders).module
    module.meta.update(program.graph_module.meta)
    program._graph_module = module
    graphs.rename_outputs(program)


def _merge_equal_calls(program: ExportedProgram) -> None:
    """Calls within one run stay apart, since they may be random. Their count tells them apart."""
    firsts: dict[Hashable, Node] = {}
    counts: collections.Counter[Hashable] = collections.Counter()
    constants = program.graph_signature.inputs_to_lifted_tensor_constants
    for node in list(program.graph.nodes):
        if node.target is BEGIN:
            counts.clear()
            graphs.replace(node, node.args[0])
        elif node.op == "call_function" and node.target is not CHOOSE:
            key = _call(node), *_operands(node)
            counts[key] += 1
            if (first := firsts.setdefault((key, counts[key]), node)) is not node:
                graphs.replace(node, first)
        elif node.name in constants and torch.is_tensor(
            x := program.constants[constants[node.name]]
        ):
            is_literal = "lifted_tensor" in node.name  # each run makes its own `torch.tensor(...)`
            contents = x.dtype, x.shape, repr(x.tolist()) if is_literal else node
            node.replace_all_uses_with(firsts.setdefault(contents, node))


def _call(node: Node) -> Hashable:
    """All that tells the call apart, but for its operands."""
    arguments = node.args[:3] if node.target is CHOOSE else node.args
    site = None if node.target is operator.getitem else graphs.site(node)
    return node.target, repr(map_arg((arguments, node.kwargs), lambda _: "%")), site


def _operands(node: Node) -> list[Node]:
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found


class _Joiner:
    """Moves the choices of one branch toward the inputs. Any pairing of equal calls is exact."""

    def __init__(self, choices: list[Node], numbers: dict[Any, int]) -> None:
        self._choices, self._numbers = choices, numbers
        self._made: dict[_Pair, Node] = {}

    def run(self) -> None:
        last = self._choices[-1]
        ends: list[Any] = [choice.args[1:3] for choice in self._choices]
        pending, pairs = list(ends), dict[_Pair, None]()
        while pending:
            a, b = pair = pending.pop()
            if a is not b and pair not in pairs:
                pairs[pair] = None
                pending += _operand_pairs(a, b) if _is_same_call(a, b) else ()
        own = dict(zip(ends, self._choices, strict=True))
        with last.graph.inserting_before(last.next):
            for a, b in sorted(pairs, key=lambda pair: pair[0]):
                self._made[a, b] = self._joined(a, b, own.get((a, b)))
        for choice, pair in zip(self._choices, ends, strict=True):
            graphs.replace(choice, self._made.get(pair, pair[0]))

    def _joined(self, a: Node, b: Node, choice: Node | None) -> Node:
        first = self._choices[0]
        if not _is_same_call(a, b):
            made = a.graph.call_function(CHOOSE, (first.args[0], a, b, first.args[3]))
            made.meta = {**first.args[0].meta, "val": (choice or a).meta["val"]}  # type: ignore[union-attr]
            return made
        operands = iter([self._made.get(pair, pair[0]) for pair in _operand_pairs(a, b)])
        made = a.graph.node_copy(a, lambda _: next(operands))
        if a.target is CHOOSE:
            made.update_arg(3, self._numbers[a.args[3], b.args[3]])
        return made


def _operand_pairs(a: Node, b: Node) -> list[_Pair]:
    return list(zip(_operands(a), _operands(b), strict=True))


def _is_same_call(a: Node, b: Node) -> bool:
    """Whether one call can stand for both, if its operands are chosen."""
    if a.op != "call_function" or b.op != "call_function" or _call(a) != _call(b):
        return False
    return all(x is y or _can_choose(x, y) or _is_same_call(x, y) for x, y in _operand_pairs(a, b))


def _can_choose(a: Node, b: Node) -> bool:
    x, y = a.meta.get("val"), b.meta.get("val")
    if not (torch.is_tensor(x) and torch.is_tensor(y)):
        return False
    return x.dtype == y.dtype and graphs.dimensions(a) == graphs.dimensions(b)


class _Scope:
    """Copies into a graph the nodes that these results always need, with an If for each branch."""

    def __init__(self, results: Sequence[Any], outer: set[Node], inputs: Sequence[Node]) -> None:
        self.module = GraphModule(torch.nn.Module(), Graph())
        self._copies = {node: self._input(node) for node in inputs}
        own = _reached([x for x in results if isinstance(x, Node)], outer, is_lazy=True) - outer
        self._visible = outer | own
        self._branches: dict[Any, list[Node]] = collections.defaultdict(list)
        for node in sorted(node for node in own if node.target is CHOOSE):
            self._branches[node.args[3]].append(node)
        for node in sorted(own):
            self._copy(node)
        ends = map_arg(list(results), self._copies.__getitem__)
        self.module.graph.output(tuple(ends))
        self.module.recompile()

    def _input(self, node: Node) -> Node:
        made = self.module.graph.placeholder(node.name)
        made.meta = dict(node.meta)
        return made

    def _copy(self, node: Node) -> Node:
        if node in self._copies:
            return self._copies[node]
        if node.target is CHOOSE:
            self._branch(self._branches[node.args[3]])
        else:
            self._copies[node] = graphs.adopt(self.module, node, self._copy)
        return self._copies[node]

    def _branch(self, choices: list[Node]) -> None:
        graph = self.module.graph
        sides: list[Any] = [[choice.args[index] for choice in choices] for index in (1, 2)]
        read = sorted(_reached([*sides[0], *sides[1]], self._visible) & self._visible)
        condition, *operands = map(self._copy, [choices[0].all_input_nodes[0], *read])
        bodies = []
        for word, side in zip(("true", "false"), sides, strict=True):
            body = _Scope(side, set(read), read).module
            _give_own_nodes(body)
            setattr(self.module, name := f"{word}_{choices[0].name}", body)
            bodies.append(graph.get_attr(name))
        branch = graph.call_function(torch.ops.higher_order.cond, (condition, *bodies, operands))
        branch.meta = {**choices[0].meta, "val": [choice.meta["val"] for choice in choices]}
        for index, choice in enumerate(choices):
            self._copies[choice] = graph.call_function(operator.getitem, (branch, index))
            self._copies[choice].meta = dict(choice.meta)


def _give_own_nodes(body: GraphModule) -> None:
    """In ONNX, a subgraph cannot return an outer value, or one value twice."""
    end = body.graph.output_node()
    results: Any = end.args[0]
    end.args = (
        tuple(graphs.insert(end, torch.ops.aten.clone.default, x, like=x) for x in results),
    )
    body.recompile()


def _reached(starts: Iterable[Node], ends: Collection[Node], is_lazy: bool = False) -> set[Node]:
    """The nodes and all that they read, up to `ends`. `is_lazy` leaves out the sides of choices."""
    found = set(pending := list(starts))
    while pending:
        if (node := pending.pop()) not in ends:
            operands = node.all_input_nodes[: 1 if is_lazy and node.target is CHOOSE else None]
            pending += [x for x in operands if x not in found]
            found.update(operands)
    return found
