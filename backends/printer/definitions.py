"""Gives the routines that are alike one definition, from the innermost blocks outwards."""

from __future__ import annotations

import abc
import ast
import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import onnx_ir as ir

from irconv.backends.printer import naming, settings, variants
from irconv.backends.printer.body import Body
from irconv.backends.printer.function import RESERVED
from irconv.backends.printer.literals import call, unless
from irconv.backends.printer.nesting import MEMBER, Member, Routine
from irconv.backends.printer.settings import SETTING, Setting
from irconv.backends.printer.statements import Statement
from irconv.backends.printer.steps import ArgumentNames
from irconv.backends.printer.variants import Template
from irconv.core import modules
from irconv.core.blocks import Block
from irconv.core.graph import subgraphs
from irconv.core.names import Namespace, words

MOST_SETTINGS = 8
LONG = 16  # statements
DEFINITION_LINES = 6  # what a definition must save


@dataclass(eq=False)
class Definition:
    """A class or a function. Its code has stand-ins for members and settings."""

    name: str
    routines: list[Routine]
    statements: list[Statement]
    members: dict[str, dict[Routine, Member]]
    settings: dict[str, Setting] = field(default_factory=dict)
    conditions: dict[Statement, tuple[str, str]] = field(default_factory=dict)  # flag and bypass
    # Each routine's own statement for one of the definition's.
    twins: dict[Statement, dict[Routine, Statement]] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, routine: Routine) -> Definition:
        """Its members are in the order of their use."""
        trees = (node for statement in routine.statements for node in ast.walk(statement.tree))
        used = [node.id for node in trees if getattr(node, "id", None) in routine.members]  # type: ignore[attr-defined]
        members = {key: {routine: routine.members[key]} for key in (*used, *routine.members)}
        twins = {statement: {routine: statement} for statement in routine.statements}
        return cls(name, [routine], routine.statements, members, twins=twins)

    def member(self, key: str) -> Member:
        """The one whose code is the definition's."""
        return next(iter(self.members[key].values()))

    def arguments(self) -> list[Setting]:
        return [setting for setting in self.settings.values() if setting.formula is None]

    def preamble(self) -> list[str]:
        """Statements for the settings that follow from others."""
        formulas = ((s.name, *s.formula) for s in self.settings.values() if s.formula)
        return [f"{name} = {code.format(base.name)}" for name, base, code in formulas]

    def parameters(self) -> list[str]:
        """The settings, as a signature has them."""
        return [
            f"{item.name}: {item.annotation}" + f" = {item.default}" * (item.default is not None)
            for item in self.arguments()
        ]

    def call(self, routine: Routine, *tensors: str, **more: object) -> ast.expr:
        given = {s: s.values.get(routine, s.default) for s in self.arguments()}
        placed = [text for item, text in given.items() if item.is_positional]
        named = {
            s.name: text if s.default is None else unless(text, s.default)
            for s, text in given.items()
            if not s.is_positional
        }
        return ast.parse(call(self.name, *tensors, *placed, **named, **more), mode="eval").body

    def places(self) -> Iterator[tuple[ir.Value, ast.expr, dict[str, Any]]]:
        """Each value's expression here. Ask before the statements are changed or finished."""
        made: dict[int, list[tuple[ir.Value, int | None]]] = collections.defaultdict(list)
        for routine in self.routines:
            for value, (tree, index) in routine.expressions.items():
                made[id(tree)].append((value, index))
        for statement in self.statements:
            if not isinstance(statement.tree, ast.Assign):
                continue
            twins = self.twins[statement]
            is_skipped = statement in self.conditions
            running = [routine for routine in self.routines if routine in twins or not is_skipped]
            for number, routine in enumerate(running):
                own = twins[routine].tree.value if routine in twins else None  # type: ignore[attr-defined]
                for value, index in made.get(id(own), ()):
                    details = {} if index is None else {"result": index}
                    counted = {"call": number, "calls": len(running)} if running[1:] else {}
                    yield value, statement.tree.value, details | counted

    def finish(self, code: Callable[[str], str], taken: Sequence[str] = ()) -> list[ast.stmt]:
        """`code` gives what a stand-in becomes. No variable gets a name that is `taken`."""
        for statement in self.statements:
            tree = statement.tree
            named = (getattr(node, "id", "") for node in ast.walk(tree))
            used = [self.member(key) for key in named if key in self.members]
            statement.calls_layer |= any(member.is_layer for member in used)
            if statement in self.conditions:
                assert isinstance(tree, ast.Assign)
                flag, bypass = (ast.Name(name, ast.Load()) for name in self.conditions[statement])
                tree.value, statement.may_inline = ast.IfExp(flag, tree.value, bypass), False
            substitute(tree, code)
        return Body(self.statements).finish(self.routines[0].parameters, taken)


def substitute(tree: ast.AST, code: Callable[[str], str]) -> Any:
    """Replace the stand-ins for members and settings."""

    class Substitute(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            is_stand_in = node.id[:2] in (MEMBER, SETTING) and node.id[2:3].isdigit()
            return ast.parse(code(node.id), mode="eval").body if is_stand_in else node

    return Substitute().visit(tree)


class Outliner(abc.ABC):
    """A target says how a routine calls its blocks, and what may be merged."""

    argument_names: ArgumentNames
    member_names: Sequence[str] = ()  # that no member may have
    makes_classes = False  # which take settings apart from tensors, and keep them beside members

    def __init__(self) -> None:
        self.definitions: list[Definition] = []  # each after those that it uses
        self.unwanted: set[Block] = set()  # to dissolve before the model is printed again
        self._known = dict(self.argument_names)

    @abc.abstractmethod
    def claim(self, kind: str) -> str:
        """A name for a definition."""

    @abc.abstractmethod
    def prepare(self, routine: Routine) -> None:
        """Write in the calls of the routine's blocks, which have their definitions by now."""

    def can_skip(self, statement: Statement) -> bool:
        return True

    def is_required(self, routine: Routine) -> bool:
        """Whether the block stays even if it saves nothing: a module with much code of its own."""
        return bool(routine.block.path) and len(routine.statements) > LONG

    def outline(self, root: Routine, name: str) -> Definition:
        pending = list(root.descendants())
        order = {routine: number for number, routine in enumerate(pending)}
        while pending:
            for routine in (group := _ready(pending)):
                _find_path(routine)
                self.prepare(routine)
            for template in self._templates(group):
                self._define(template, order)
            pending = [routine for routine in pending if routine.definition is None]
        self.prepare(root)
        root.definition = Definition.of(name, root)
        self.name_members(root.definition, is_root=True)
        return root.definition

    def _templates(self, routines: Sequence[Routine]) -> list[Template]:
        def fits(template: Template) -> bool:
            count = len(settings.find(template, self._known))
            return count <= min(MOST_SETTINGS, len(template.slots) + 2)

        alike = [
            part
            for template in variants.alike(routines)
            for part in ([template] if fits(template) else variants.alike(template.routines, True))
        ]
        return variants.merge(alike, self.can_skip, fits)

    def _define(self, template: Template, order: Mapping[Routine, int]) -> None:
        routines = sorted(template.routines, key=order.__getitem__)
        found = {f"{SETTING}{i}": s for i, s in enumerate(settings.find(template, self._known))}
        definition = Definition(self.claim(routines[0].block.kind), routines, [], {}, found)
        for slot in template.slots:
            definition.statements.append(slot.statement)
            definition.twins[slot.statement] = {r: own for r, (own, _) in slot.steps.items()}
            for routine, (_, step) in slot.steps.items():
                for name, own in zip(slot.names, step.names, strict=True):
                    if name.startswith(MEMBER):
                        definition.members.setdefault(name, {})[routine] = routine.members[own.id]
        for slot in template.slots:
            for name, own in zip(slot.names, slot.step.names, strict=True):
                own.id = name
        for routine in routines:
            routine.definition, routine.parameters = definition, template.parameters
        _call_shortcuts(definition, template)
        self.name_members(definition, is_root=False)
        self._name_settings(definition)
        for key, setting in found.items():
            for hole, code in setting.holes:
                hole.fill(code.format(key))
            for slot in setting.slots:
                definition.conditions[slot.statement] = key, slot.names[slot.bypass or 0]
        self.definitions.append(definition)
        saved = (len(routines) - 1) * (len(definition.statements) + len(definition.members) - 1)
        if saved < DEFINITION_LINES and not self.is_required(routines[0]):
            # With the blocks inside them gone, these may be alike after all.
            inner = (child.block for routine in routines for child in routine.descendants())
            if self.unwanted.isdisjoint(inner):
                self.unwanted |= {routine.block for routine in routines}

    def name_members(self, definition: Definition, is_root: bool) -> None:
        groups = list(definition.members.values())
        taken = Namespace([*self.member_names, *(m.name for g in groups for m in g.values())])
        nameless = [group for group in groups if not next(iter(group.values())).name]
        wanted = []
        for group in nameless:
            paths = [
                naming.relative(member.path, routine.path) for routine, member in group.items()
            ]
            wanted.append(
                (naming.agreed(paths), naming.snake_case(next(iter(group.values())).usual))
            )
        for group, name in zip(nameless, naming.shorten(wanted, taken), strict=True):
            for member in group.values():
                member.name = name

    def _name_settings(self, definition: Definition) -> None:
        inputs = definition.routines[0].parameters

        def member_name(key: str) -> str | None:
            return definition.member(key).name if key in definition.members else None

        found = list(definition.settings.values())
        for setting in found:
            if setting.slots:
                setting.name = settings.flag_name(setting.slots[0], list(inputs), member_name)
        if self.makes_classes:
            reserved = [*self.member_names, *(name for name in RESERVED if name != "size")]
            reserved += [definition.member(key).name for key in definition.members]
        else:
            reserved = [*RESERVED, *(other.name for other in self.definitions)]
        taken = Namespace([*reserved, *inputs.values(), "name"])
        names = naming.shorten([("", words(setting.name)) for setting in found], taken)
        for setting, name in zip(found, names, strict=True):
            setting.name = name
        placed = [setting.name for setting in definition.arguments() if setting.is_positional]
        self._known[definition.name] = placed if self.makes_classes else [*inputs.values(), *placed]


Printed = TypeVar("Printed", bound=Outliner)


def _ready(pending: Sequence[Routine]) -> list[Routine]:
    """The routines of one kind, all at once if the blocks inside them allow."""
    kinds = collections.defaultdict(list)
    for routine in pending:
        kinds[routine.block.kind].append(routine)

    def is_ready(routine: Routine) -> bool:
        return all(child.definition for child in routine.children)

    whole = (group for group in kinds.values() if all(map(is_ready, group)))
    return next(whole, None) or list(filter(is_ready, kinds[pending[0].block.kind]))


def _find_path(routine: Routine) -> None:
    """A block that was found by its wiring is called what its members' names start with."""
    paths = [member.path for member in routine.members.values() if member.is_layer]
    scopes = {".".join(modules.path(i)) for i in routine.block.items if isinstance(i, ir.Node)}
    common = naming.common_path(paths)
    around = [scope for scope in scopes if scope and common.startswith(scope)]
    routine.path = ".".join(routine.block.path) or min(around, key=len, default=common)
    routine.member.path = routine.path


def _call_shortcuts(definition: Definition, template: Template) -> None:
    """A nameless optional layer on the block's input is its shortcut, unless it is the first."""
    for slot in template.slots[1:]:
        if slot.bypass is not None and slot.names[slot.bypass] in template.parameters:
            for key in filter(definition.members.__contains__, slot.names):
                for member in definition.members[key].values():
                    member.usual = "shortcut"


def printed(
    tree: Block,
    print_tree: Callable[[], Printed],
    is_in_place: Callable[[ir.Node], bool] = lambda node: False,
) -> Printed:
    """Print until every block that is left has proved worth a definition.

    A block can hold a node with subgraphs only if the target prints those in place.
    """

    def needs_functions(node: ir.Node) -> bool:
        inner = (own for graph in subgraphs(node) for own in graph)
        return bool(subgraphs(node)) and (not is_in_place(node) or any(map(needs_functions, inner)))

    tree.dissolve(lambda block: any(map(needs_functions, block.nodes())))
    while unwanted := (result := print_tree()).unwanted:
        tree.dissolve(unwanted.__contains__)
    return result
