"""Outlining: gives similar routines one class or function, from the innermost blocks outwards."""

from __future__ import annotations

import abc
import ast
import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import onnx_ir as ir

from irconv.backends.printer import naming, settings, trees, variants
from irconv.backends.printer.block_loops import Spelling
from irconv.backends.printer.body import Body
from irconv.backends.printer.calls import call, unless
from irconv.backends.printer.function import RESERVED
from irconv.backends.printer.nesting import MEMBER, Member, Routine
from irconv.backends.printer.patterns import ArgumentNames
from irconv.backends.printer.settings import SETTING, Setting
from irconv.backends.printer.statements import Statement
from irconv.backends.printer.variants import Template
from irconv.core import modules
from irconv.core.blocks import Block
from irconv.core.graph import subgraphs
from irconv.core.names import Namespace, words

MOST_SETTINGS = 8
LONG = 16  # statements
DEFINITION_LINES = 6  # a definition must save at least this many lines


@dataclass(eq=False)
class Definition:
    """A generated class or function. Its code has placeholders for members and settings."""

    name: str
    routines: list[Routine]
    statements: list[Statement]
    members: dict[str, dict[Routine, Member]]
    settings: dict[str, Setting] = field(default_factory=dict)
    conditions: dict[Statement, tuple[str, str]] = field(default_factory=dict)  # (flag, else-value)
    # For each statement of the definition, the matching statement in each routine.
    originals: dict[Statement, dict[Routine, Statement]] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, routine: Routine) -> Definition:
        """The definition of a single routine, with its members in order of use."""
        named = (name for statement in routine.statements for name in trees.names(statement.tree))
        used = filter(routine.members.__contains__, named)
        members = {key: {routine: routine.members[key]} for key in (*used, *routine.members)}
        originals = {statement: {routine: statement} for statement in routine.statements}
        return cls(name, [routine], routine.statements, members, originals=originals)

    def member(self, key: str) -> Member:
        """The member in the first routine that has it. The definition prints that one's code."""
        return next(iter(self.members[key].values()))

    def arguments(self) -> list[Setting]:
        """The settings that a caller passes, as opposed to those computed from others."""
        return [setting for setting in self.settings.values() if setting.formula is None]

    def preamble(self) -> list[str]:
        """Assignments for the settings that are computed from others."""
        formulas = ((s.name, *s.formula) for s in self.settings.values() if s.formula)
        return [f"{name} = {code.format(base.name)}" for name, base, code in formulas]

    def parameters(self, annotated: bool = True) -> list[str]:
        """The parameters for the definition's signature."""
        texts = {s: f"{s.name}: {s.annotation}" if annotated else s.name for s in self.arguments()}
        return [text if s.default is None else f"{text}={s.default}" for s, text in texts.items()]

    def call(self, routine: Routine, *tensors: str, **more: object) -> ast.expr:
        """The call that creates or runs one routine, with that routine's settings."""
        given = {s: s.values.get(routine, s.default) for s in self.arguments()}
        placed = [text for item, text in given.items() if item.is_positional]
        named = {
            s.name: text if s.default is None else unless(text, s.default)
            for s, text in given.items()
            if not s.is_positional
        }
        return trees.parsed(call(self.name, *tensors, *placed, **named, **more))

    def places(self) -> Iterator[tuple[ir.Value, ast.expr, dict[str, Any]]]:
        """Each value with its expression. Call this before the statements are changed."""
        made: dict[int, list[tuple[ir.Value, int | None]]] = collections.defaultdict(list)
        for routine in filter(lambda routine: routine.runs_once, self.routines):
            for value, (tree, index) in routine.expressions.items():
                made[id(tree)].append((value, index))
        for statement in self.statements:
            if not isinstance(statement.tree, ast.Assign):
                continue
            originals = self.originals[statement]
            is_skipped = statement in self.conditions
            running = [
                routine for routine in self.routines if routine in originals or not is_skipped
            ]
            for number, routine in enumerate(running):
                own = originals[routine].tree.value if routine in originals else None  # type: ignore[attr-defined]
                for value, index in made.get(id(own), ()):
                    details = {} if index is None else {"result": index}
                    counted = {"call": number, "calls": len(running)} if running[1:] else {}
                    yield value, statement.tree.value, details | counted

    def finish(
        self, code: Callable[[str], str], spell_loop: Spelling, taken: Sequence[str] = ()
    ) -> list[ast.stmt]:
        """Replace each placeholder by `code(placeholder)`, and name variables to avoid `taken`."""
        for statement in self.statements:
            tree = statement.tree
            used = [self.member(key) for key in trees.names(tree) if key in self.members]
            statement.calls_layer |= any(member.is_layer for member in used)
            if statement in self.conditions:
                assert isinstance(tree, ast.Assign)
                flag, bypass = (ast.Name(name, ast.Load()) for name in self.conditions[statement])
                tree.value, statement.may_inline = ast.IfExp(flag, tree.value, bypass), False
            substitute(tree, code)
        parameters = self.routines[0].parameters
        return Body(self.statements).finish(parameters, [*RESERVED, *taken], spell_loop)


def substitute(tree: ast.AST, code: Callable[[str], str]) -> Any:
    """Replace each placeholder for a member or a setting by `code(placeholder)`, in place."""

    def replacement(name: str) -> ast.expr | None:
        is_placeholder = name[:2] in (MEMBER, SETTING) and name[2:3].isdigit()
        return trees.parsed(code(name)) if is_placeholder else None

    return trees.replace_names(tree, replacement)


class Outliner(abc.ABC):
    """Merges routines into definitions. A target's subclass says how a block is called."""

    argument_names: ArgumentNames
    member_names: Sequence[str] = ()  # reserved names
    makes_classes = False  # if so, settings go to `__init__` and share a namespace with members

    def __init__(self) -> None:
        self.definitions: list[Definition] = []  # inner ones first
        self.definition_of: dict[Routine, Definition] = {}
        self.to_inline: set[Block] = set()  # blocks to inline before the next attempt
        self._known = dict(self.argument_names)

    @abc.abstractmethod
    def claim(self, kinds: Sequence[str]) -> str:
        """Reserve a name for a definition: the first of these that is free, or else a number."""

    @abc.abstractmethod
    def prepare(self, routine: Routine) -> None:
        """Fill in the routine's calls of its inner blocks, which have definitions by now."""

    def can_skip(self, statement: Statement) -> bool:
        """Whether the statement may become optional, behind a flag."""
        return True

    def is_required(self, routine: Routine) -> bool:
        """Whether to keep a block that saves no lines. A long module of the source is kept."""
        block = routine.block
        return block.is_model or (bool(block.path) and len(routine.statements) > LONG)

    def outline(self, root: Routine, name: str) -> Definition:
        """Define every block inside `root`, and return the definition of `root` itself."""
        pending = list(root.descendants())
        order = {routine: number for number, routine in enumerate(pending)}
        while pending:
            for routine in (group := _ready(pending)):
                _find_path(routine)
                self.prepare(routine)
            for template in self._templates(group):
                self._define(template, order)
            pending = [routine for routine in pending if routine not in self.definition_of]
        self.prepare(root)
        definition = self.definition_of[root] = Definition.of(name, root)
        self.name_members(definition, is_root=True)
        return definition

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
        names = naming.class_names(routines[0].block.kind, [item.block.path for item in routines])
        definition = Definition(self.claim(names), routines, [], {}, found)
        for slot in template.slots:
            definition.statements.append(slot.statement)
            definition.originals[slot.statement] = {r: own for r, (own, _) in slot.patterns.items()}
            for routine, (_, pattern) in slot.patterns.items():
                for name, own in zip(slot.names, pattern.names, strict=True):
                    if name.startswith(MEMBER):
                        definition.members.setdefault(name, {})[routine] = routine.members[own.id]
        for slot in template.slots:
            for name, own in zip(slot.names, slot.pattern.names, strict=True):
                own.id = name
        for routine in routines:
            self.definition_of[routine], routine.parameters = definition, template.parameters
        _name_shortcuts(definition, template)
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
            # Keep them for now if an inner block gets inlined, since they may merge then.
            inner = (child.block for routine in routines for child in routine.descendants())
            if self.to_inline.isdisjoint(inner):
                self.to_inline |= {routine.block for routine in routines}

    def name_members(self, definition: Definition, is_root: bool) -> None:
        """Give each unnamed member a short name, based on its path in the source."""
        groups = list(definition.members.values())
        taken = Namespace([*self.member_names, *(m.name for g in groups for m in g.values())])
        nameless = [group for group in groups if not next(iter(group.values())).name]
        wanted = []
        for group in nameless:
            paths = [naming.relative(m.path, routine.path) for routine, m in group.items()]
            default_name = next(iter(group.values())).default_name
            wanted.append((naming.agreed(paths), naming.snake_case(default_name)))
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
            elif setting.name == "size" and setting.holes:
                setting.name = setting.holes[0][0].axis_name()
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
    """The next routines to define: preferably all of one kind, whose inner blocks are defined."""
    kinds, waiting = collections.defaultdict(list), set(pending)
    for routine in pending:
        kinds[_kind(routine)].append(routine)

    def is_ready(routine: Routine) -> bool:
        return waiting.isdisjoint(routine.children)

    whole = (group for group in kinds.values() if all(map(is_ready, group)))
    return next(whole, None) or list(filter(is_ready, kinds[_kind(pending[0])]))


def _kind(routine: Routine) -> tuple[str, bool]:
    """Verification counts the calls of a block, so one in a branch or a loop stays apart."""
    return routine.block.kind, routine.runs_once


def _find_path(routine: Routine) -> None:
    """Set the routine's path. A block that is no module gets the common prefix of its members."""
    paths = [member.path for member in routine.members.values() if member.is_layer]
    scopes = {".".join(modules.path(i)) for i in routine.block.items if isinstance(i, ir.Node)}
    common = naming.common_path(paths)
    around = [scope for scope in scopes if scope and common.startswith(scope)]
    routine.path = ".".join(routine.block.path) or min(around, key=len, default=common)
    routine.member.path = routine.path


def _name_shortcuts(definition: Definition, template: Template) -> None:
    """Name an optional layer `shortcut` if it reads the block's input, unless it comes first."""
    for slot in template.slots[1:]:
        if slot.bypass is not None and slot.names[slot.bypass] in template.parameters:
            for key in filter(definition.members.__contains__, slot.names):
                for member in definition.members[key].values():
                    member.default_name = "shortcut"


def outline_until_stable(
    tree: Block,
    print_tree: Callable[[], Printed],
    is_in_place: Callable[[ir.Node], bool] = lambda node: False,
) -> Printed:
    """Print repeatedly, and inline the blocks that proved too small, until none is left.

    A block with a subgraph is inlined at the start, unless the target prints that subgraph in
    place.
    """

    def needs_functions(node: ir.Node) -> bool:
        inner = (own for graph in subgraphs(node) for own in graph)
        return bool(subgraphs(node)) and (not is_in_place(node) or any(map(needs_functions, inner)))

    tree.dissolve(lambda block: any(map(needs_functions, block.nodes())))
    while to_inline := (result := print_tree()).to_inline:
        tree.dissolve(to_inline.__contains__)
    return result
