"""Prints each block as a routine of its own, which the routine around it calls."""

from __future__ import annotations

import abc
import ast
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from irconv.backends.printer import roles, trees
from irconv.backends.printer.function import RESERVED, FunctionPrinter
from irconv.backends.printer.statements import Statement
from irconv.core.blocks import Block
from irconv.core.graph import Dim, is_constant, is_float, made_by, only_reader, present, required
from irconv.core.names import Namespace, weight_path
from irconv.core.ops import families
from irconv.core.ops.support import Table

MEMBER = "_m"  # the prefix of a member's placeholder, until the member is named
_numbers = itertools.count()


@dataclass(eq=False)
class Member:
    """Something in a routine that needs a name: a layer, a stored tensor or an inner block."""

    path: str  # its name in the source, or ""
    default_name: str  # such as `conv`
    code: ast.expr | None = None  # creates it, if the target does that in `__init__`
    weights: dict[str, ir.Value] = field(default_factory=dict)
    routine: Routine | None = None
    parts: list[Member] = field(default_factory=list)  # the items, if it is a container
    name: str = ""
    is_layer: bool = True  # true for blocks too, and false for stored tensors
    results: list[ir.Value] = field(default_factory=list)  # its outputs, inside a container
    lacks: Sequence[str] = ()  # parameters to set to None after creating the layer

    def inside(self) -> Iterator[tuple[str, Member]]:
        """Every nested member, with its dotted name."""
        own = self.routine.members.values() if self.routine else ()
        for name, member in (*enumerate(self.parts), *((m.name, m) for m in own)):
            yield str(name), member
            yield from ((f"{name}.{key}", inner) for key, inner in member.inside())


def stored_tensor(value: ir.Value, **facts: Any) -> Member:
    """A member for a constant. Its default name describes its use, such as `offset`."""
    return Member(weight_path(value), roles.of_constant(value), is_layer=False, **facts)


def add_member(members: dict[str, Member], member: Member) -> str:
    """Add the member under a new placeholder, and return the placeholder."""
    key = f"{MEMBER}{next(_numbers)}"
    members[key] = member
    return key


def members_in(tree: ast.AST) -> list[str]:
    """The placeholders of members that the code uses."""
    return [name for name in trees.names(tree) if name.startswith(MEMBER)]


@dataclass(eq=False)
class Routine:
    """The code of one block, before it is merged with similar blocks."""

    block: Block
    parameters: dict[str, str]  # the name of each variable that it is called with
    statements: list[Statement]
    members: dict[str, Member]  # by placeholder
    expressions: dict[ir.Value, tuple[ast.expr, int | None]]
    children: list[Routine]  # in the order in which they run
    member: Member  # this block, as a member of its caller
    path: str = ""  # the common prefix of its members' paths
    runs_once: bool = True  # in each call of the model, so not in a branch or a loop

    def may_repeat(self) -> None:
        """Note that it is a branch or a loop's body. Its tensors then get no places."""
        for routine in (self, *self.descendants()):
            routine.runs_once = False

    def descendants(self) -> Iterator[Routine]:
        """The nested routines, in post-order."""
        for child in self.children:
            yield from child.descendants()
            yield child


class NestingPrinter(FunctionPrinter):
    """Prints blocks too. It finds a block's inputs and outputs lazily, as code asks for tensors."""

    inlines_blocks = False  # whether a block's call may stand inside another expression

    def __init__(self, table: Table, inputs: Sequence[ir.Value], names: Iterable[str] = ()) -> None:
        super().__init__(table, inputs, names)
        self.members: dict[str, Member] = {}
        self.outer: NestingPrinter | None = None
        self._results: list[ir.Value] = []
        self._will_read: list[ir.Value] = []  # from outside the block
        self._calls: list[_Call] = []
        self._makers: dict[ir.Node, _Call] = {}

    @abc.abstractmethod
    def for_block(self, block: Block, first_input: ir.Value) -> NestingPrinter:
        """A printer for a block inside this one."""

    def add_member(self, member: Member) -> str:
        return add_member(self.members, member)

    def print_items(self, items: Sequence[ir.Node | Block]) -> None:
        self._nodes = dict.fromkeys(item for item in items if isinstance(item, ir.Node))
        for item in items:
            if isinstance(item, Block):
                self.print_block(item)
            else:
                self._reading = present(item)
                self.print_node(item)
                self._reading = []
                for value, name in zip(present(item), _roles(item), strict=False):
                    self.body.hint(self._variables.get(value, ""), name)

    def reads(self, node: ir.Node) -> list[ir.Value]:
        """The values that the node's code needs."""
        return present(node)

    def print_block(self, block: Block) -> None:
        nodes = list(block.nodes())
        made = {value for node in nodes for value in node.outputs}
        read = [v for node in nodes for v in self.reads(node) if v not in made]
        read = [value for value in read if not self.is_sizes(value)]
        floats = sorted(filter(is_float, read), key=_is_table)
        inner = self.for_block(block, [*floats, *read, *self.inputs][0])
        inner.outer = self
        inner._elements, inner._axes = self._elements, self._axes
        inner._axis_numbers, inner._formulas = self._axis_numbers, self._formulas
        inner._will_read = [value for value in read if not is_constant(value)]
        inner.print_items(block.items)
        member = Member(".".join(block.path), block.kind)
        code = f"{self.add_member(member)}({', '.join([self[value] for value in inner.inputs])})"
        for value, name in zip(inner.inputs, inner.parameters.values(), strict=True):
            if name in ("mask", "cos", "sin"):
                self.body.hint(self[value], name)
        self.body.assign(["_"], code, self.inlines_blocks)
        self.body.statements[-1].calls_block = True
        self._calls.append(_Call(block, inner, member, self.body.statements[-1]))
        self._makers |= dict.fromkeys(nodes, self._calls[-1])

    def __getitem__(self, value: ir.Value) -> str:
        if is_constant(value) or value in self._variables or value in self._elements:
            return super().__getitem__(value)
        variable = self._variables[value] = self.body.variable()
        if (made := self._makers.get(value.producer())) is not None:  # type: ignore[arg-type]
            made.printer._results.append(value)
            made.statement.values[len(made.targets)] = value
            made.targets.append(variable)
            self._latest |= {dim: value for dim in value.shape or () if not isinstance(dim, int)}
        else:
            assert self.outer, f"{value.name} is read before it is made"
            self.inputs.append(value)
            taken, wanted = (
                Namespace([*RESERVED, "name", *self.parameters.values()]),
                [*roles.names(value)],
            )
            self.parameters[variable] = taken.claim(next(filter(taken.is_free, wanted), wanted[0]))
        return variable

    def tensor_with(self, dim: Dim) -> ir.Value | None:
        own = super().tensor_with(dim)
        own = own or next((x for x in self._will_read if dim in (x.shape or ())), None)
        return own or (self.outer.tensor_with(dim) if self.outer else None)

    def print_return(self, results: Sequence[ir.Value]) -> None:
        self.body.add(f"return {', '.join([self[value] for value in results])}")

    def routine(self, block: Block, member: Member | None = None) -> Routine:
        """Package what was printed. Call this after the function's last statement."""
        children = []
        for value, variable in self._variables.items():
            self.body.describe(variable, value)
        for made in self._calls:
            inner = made.printer
            inner.print_return(inner._results or inner.inputs[:1])
            (assignment,) = trees.parsed_statements(f"{', '.join(made.targets) or '_'} = None")
            made.statement.tree.targets = assignment.targets  # type: ignore[attr-defined]
            made.statement.may_inline &= len(made.targets) == 1
            children.append(inner.routine(made.block, made.member))
        own = member or Member("", block.kind)
        code = self.parameters, self.body.statements, self.members, self.expressions
        own.routine = Routine(block, *code, children, own)
        return own.routine


@dataclass
class _Call:
    block: Block
    printer: NestingPrinter
    member: Member
    statement: Statement
    targets: list[str] = field(default_factory=list)


def _is_table(value: ir.Value) -> bool:
    """Whether it only repeats a constant, and so is not the block's main input."""
    while node := made_by(value, "Expand", "Tile", *families.RESHAPES):
        value = required(node)
    return is_constant(value)


def _roles(node: ir.Node) -> Sequence[str]:
    """Names for a node's inputs, where x, y and z would be hard to follow."""
    if "Attention" in node.op_type:
        return "q", "k", "v", "mask"
    is_wide = node.op_type == "Concat" and 2 < len(node.inputs) < 9
    is_wide = is_wide and all(is_float(v) and only_reader(v) for v in present(node))
    return [f"branch{number}" for number in range(1, 9)] if is_wide else ()
