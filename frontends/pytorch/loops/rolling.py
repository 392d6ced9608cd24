"""Makes one loop of the two iterations that `ranges` traced, in a functional graph.

Both iterations are walked together, backwards from their results. Each pair of nodes must be one
node from before the loop, the two indices, a variable's two values, or the same call.
"""

from __future__ import annotations

import json
import operator
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree

from irconv.frontends.pytorch import graphs
from irconv.frontends.pytorch.loops.operators import (
    BOUNDARY,
    JOINED,
    STACKED,
    IrregularLoop,
    repeat,
)

aten = torch.ops.aten
Pair = tuple[Node, Node]


class _State(NamedTuple):
    """A tensor that the loop carries."""

    initial: Node
    current: Node  # a placeholder of the body
    following: Node  # in the body
    final: Node  # in the two iterations, for the loop's result to replace


def roll(program: ExportedProgram) -> None:
    """Replace each traced loop of a decomposed program, in place."""
    module = program.graph_module
    boundaries = [node for node in graphs.calls(module) if node.target is BOUNDARY]
    if any(node.graph is not module.graph for node in boundaries):
        raise IrregularLoop("lies inside a branch")
    for number in reversed(range(len(boundaries) // 3)):
        _Loop(module, *boundaries[3 * number : 3 * number + 3]).replace(f"loop_{number}")
    graphs.rename_outputs(program)


class _Loop:
    def __init__(self, module: GraphModule, *boundaries: Node) -> None:
        self._module, self._boundaries = module, boundaries
        self._places = {node: index for index, node in enumerate(module.graph.nodes)}
        self._before, self._between, self._after = map(_state, boundaries)
        self._body = Graph()
        self._index = self._placeholder(boundaries[1])
        self._copies: dict[Pair, Node] = {(boundaries[0], boundaries[1]): self._index}
        self._fixed: dict[Node, Node] = {}  # nodes from outside, and their placeholders
        self._carried: dict[str, Node] = {}  # variables, and their placeholders

    def replace(self, name: str) -> None:
        """Put the loop after its last boundary, and remove the two iterations."""
        last = self._boundaries[2]
        self._check_aliases()
        self._remove_unread()
        collectors = list(last.users)
        finals = {node: self._variable_of(node) for node in self._escaping()}
        # A variable that the loop creates has no initial value, so its values are stacked.
        created = [node for node, key in finals.items() if key not in self._before]
        stacks = [node for node in collectors if node.target is STACKED]
        items = [self._copy(*node.args[:2]) for node in stacks]
        items += [self._copy(self._between[finals[node]], node) for node in created]
        for node in (node for node in finals if node not in created):
            self._carry(finals[node])
        state = [self._growing(node) for node in collectors if node.target is JOINED]
        done: list[str] = []
        while key := next((key for key in self._carried if key not in done), None):
            following = self._copy(self._between[key], self._after[key])
            state.append(_State(self._before[key], self._carried[key], following, self._after[key]))
            done.append(key)

        loop = self._insert(name, state, items)
        olds = [*(entry.final for entry in state), *stacks, *created]
        with self._module.graph.inserting_before(loop.next):
            for index, old in enumerate(olds):
                new = _call(loop, loop.meta["val"][index], operator.getitem, loop, index)
                if index >= len(olds) - len(created):
                    new = _call(old, old.meta["val"], aten.select.int, new, 0, -1)
                if old in collectors or old in finals:
                    old.replace_all_uses_with(new, self._is_later)
        for node in (*collectors, *reversed(self._boundaries)):
            self._remove_unread()
            if node.users:
                raise IrregularLoop("has an index or a size that is used after it")
            self._module.graph.erase_node(node)
        self._remove_unread()

    def _check_aliases(self) -> None:
        """Variables that the two iterations cannot tell apart must stay equal after them."""
        following: dict[Pair, Node] = {}
        for key in self._before.keys() & self._between.keys() & self._after.keys():
            old, new = self._before[key], self._between[key]
            expected = following.setdefault((old, new), old if old is new else self._after[key])
            if self._after[key] is not expected:
                raise IrregularLoop(f"changes {key} only after the first iteration")

    def _escaping(self) -> list[Node]:
        """The tensors of the two iterations that are read after the loop."""
        last = self._boundaries[2]
        inner = (x for x in self._module.graph.nodes if self._is_inner(x) and x is not last)
        return [
            node
            for node in inner
            if torch.is_tensor(node.meta.get("val"))
            and any(self._is_later(user) and not self._is_collected(user) for user in node.users)
        ]

    def _is_collected(self, node: Node) -> bool:
        """Whether the node collects the loop's items, or only gives them their new axis."""
        if node.target is aten.unsqueeze.default:
            return all(map(self._is_collected, node.users))
        return node in self._boundaries[2].users

    def _is_inner(self, node: Node) -> bool:
        first, _, last = self._boundaries
        return self._places[first] <= self._places[node] <= self._places[last]

    def _is_later(self, node: Node) -> bool:
        return self._places.get(node, -1) > self._places[self._boundaries[2]]

    def _variable_of(self, node: Node) -> str:
        keys = [key for key in self._between if self._after.get(key) is node]
        keys = [key for key in keys if self._between[key] is not node]
        if not keys:
            raise IrregularLoop("keeps a tensor of an earlier iteration")
        return max(keys, key=lambda key: _is_alike(self._before.get(key), node))

    def _copy(self, first: Any, second: Any) -> Any:
        """The body's operand for what the first iteration and the second have in one place."""
        if not isinstance(first, Node) or not isinstance(second, Node):
            if isinstance(first, Node) or isinstance(second, Node) or repr(first) != repr(second):
                raise IrregularLoop("does not do the same in each iteration")
            return first
        if (first, second) not in self._copies:
            self._copies[first, second] = self._new_copy(first, second)
        return self._copies[first, second]

    def _new_copy(self, first: Node, second: Node) -> Node:
        if first is second and not self._is_inner(first):
            self._hoist(first)
            self._fixed[first] = self._placeholder(first)
            return self._fixed[first]
        for key, value in self._before.items():
            if value is first and self._between.get(key) is second and key in self._after:
                return self._carry(key)
        (ones, form), (others, other_form) = (
            pytree.tree_flatten((node.args, node.kwargs)) for node in (first, second)
        )
        is_same_call = first.op == "call_function" and first.target == second.target
        if not is_same_call or first.target is BOUNDARY or form != other_form:
            raise IrregularLoop("does not do the same in each iteration")
        args, kwargs = pytree.tree_unflatten(map(self._copy, ones, others), form)
        made = self._body.create_node("call_function", second.target, args, kwargs, second.name)
        made.meta = dict(second.meta)
        return made

    def _carry(self, key: str) -> Node:
        if key not in self._carried:
            if not _is_alike(self._before[key], self._after[key]):
                raise IrregularLoop(f"changes the rank or the dtype of {key}")
            self._carried[key] = self._placeholder(self._between[key])
        return self._carried[key]

    def _growing(self, join: Node) -> _State:
        """The state for items of unequal lengths, which are joined one by one."""
        first, second, _, empty, dim = join.args
        assert isinstance(empty, Node)
        self._hoist(empty)
        so_far = self._placeholder(join)
        longer = self._body.call_function(
            aten.cat.default, ([so_far, self._copy(first, second)], dim)
        )
        longer.meta = dict(join.meta)
        return _State(empty, so_far, longer, join)

    def _hoist(self, node: Node) -> None:
        """Move a node from after the loop ahead of it, as one that computes a size."""
        if self._is_inner(node) and torch.is_tensor(node.meta["val"]):
            raise IrregularLoop("has items that change after it")
        if self._is_later(node) or self._is_inner(node):
            for operand in node.all_input_nodes:
                self._hoist(operand)
            self._boundaries[0].prepend(node)
            self._places[node] = -1

    def _placeholder(self, like: Node) -> Node:
        with self._body.inserting_before():
            made = self._body.placeholder(f"{like.name}_in")
        made.meta["val"] = like.meta["val"]
        return made

    def _insert(self, name: str, state: list[_State], items: list[Node]) -> Node:
        """Finish the body, and call it after the last boundary."""
        last = self._boundaries[2]
        inputs = [self._index, *(entry.current for entry in state), *self._fixed.values()]
        for placeholder in reversed(inputs):
            next(iter(self._body.nodes)).prepend(placeholder)
        results = [*(entry.following for entry in state), *items]
        # Each result of an ONNX function needs a node of its own.
        self._body.output([_call(x, x.meta["val"], aten.alias.default, x) for x in results])
        self._module.add_submodule(name, GraphModule(torch.nn.Module(), self._body))
        count: Any = last.args[2]
        trips = count if isinstance(count, int) else count.meta["val"]
        values = [entry.final.meta["val"] for entry in state]
        with last.meta["val"].fake_mode:
            values += [x.meta["val"].new_empty(trips, *x.meta["val"].shape) for x in items]
        with self._module.graph.inserting_before(last.next):
            body, initial = self._module.graph.get_attr(name), [entry.initial for entry in state]
            dtypes = [item.meta["val"].dtype for item in items]
            return _call(last, values, repeat, body, count, initial, [*self._fixed], dtypes)

    def _remove_unread(self) -> None:
        graph = self._module.graph
        for node in reversed(graph.nodes):
            is_marker = node.target in (BOUNDARY, STACKED, JOINED)
            if node.op == "call_function" and not node.users and not is_marker:
                graph.erase_node(node)


def _state(boundary: Node) -> dict[str, Node]:
    tensors, names, *_ = boundary.args
    return dict(zip(json.loads(str(names)), tensors, strict=True))  # type: ignore[arg-type]


def _is_alike(first: Node | None, second: Node) -> bool:
    if first is None:
        return False
    a, b = first.meta["val"], second.meta["val"]
    return (a.ndim, a.dtype) == (b.ndim, b.dtype)


def _call(like: Node, value: Any, function: Any, *operands: Any) -> Node:
    """Add a call to the graph of `like`, in that node's module."""
    made = like.graph.call_function(function, operands)
    made.meta = {**like.meta, "val": value}
    made.meta.pop("unbacked_bindings", None)
    return made
