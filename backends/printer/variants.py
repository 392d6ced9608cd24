"""Merges routines that are equal but for their literals and a few optional steps.

    y = conv(x); z = y + x              y = conv(x); s = shortcut(x) if project else x
    y = conv(x); s = shortcut(x); ...   ->  z = y + s

A merge counts only if leaving out the optional steps gives back each routine's own signature.
"""

from __future__ import annotations

import ast
import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from irconv.backends.printer import patterns
from irconv.backends.printer.nesting import MEMBER, Routine
from irconv.backends.printer.patterns import Pattern
from irconv.backends.printer.statements import PREFIX, Statement

MOST_OPTIONAL, MOST_FLAGS = 4, 3
LONGEST = 100  # statements of a routine whose variants are looked for
MOST_TRIES = 12  # templates that one variant is tried against

CanSkip = Callable[[Statement], bool]


@dataclass(frozen=True)
class Slot:
    """One statement of a merged routine, which some of the routines may lack."""

    structure: object
    names: tuple[str, ...]
    patterns: dict[Routine, tuple[Statement, Pattern]]  # for the routines that have it
    bypass: int | None = None  # the index in `names` of the result when it is skipped

    @property
    def statement(self) -> Statement:
        """The statement in the first routine that has it."""
        return next(iter(self.patterns.values()))[0]

    @property
    def pattern(self) -> Pattern:
        """The pattern of `statement`."""
        return next(iter(self.patterns.values()))[1]


@dataclass(frozen=True)
class Template:
    """Routines that can share one definition, with their statements aligned."""

    routines: list[Routine]
    slots: list[Slot]

    @property
    def parameters(self) -> dict[str, str]:
        """The name of each input variable."""
        return self.routines[0].parameters

    def signature(self, routine: Routine) -> object:
        """The template's signature without the optional statements that `routine` lacks."""
        skipped: dict[str, str] = {}
        kept = []
        for slot in self.slots:
            names = [skipped.get(name, name) for name in slot.names]
            if routine in slot.patterns:
                kept.append((slot.structure, names))
            elif slot.bypass is not None:
                skipped[names[0]] = names[slot.bypass]
        return patterns.signature(self.parameters, kept)


def alike(routines: Sequence[Routine], by_literals: bool = False) -> list[Template]:
    """Group routines by signature. With `by_literals`, their literals must be equal too."""
    found: dict[object, Template] = {}
    for routine in routines:
        own = [Pattern(statement.tree, routine.members) for statement in routine.statements]
        named = [(pattern.structure, tuple(name.id for name in pattern.names)) for pattern in own]
        texts = [hole.text for pattern in own for hole in pattern.holes if by_literals]
        key = patterns.signature(routine.parameters, named), *texts
        if key not in found:
            found[key] = Template([], [Slot(structure, names, {}) for structure, names in named])
        found[key].routines.append(routine)
        for slot, statement, pattern in zip(found[key].slots, routine.statements, own, strict=True):
            slot.patterns[routine] = statement, pattern
    return list(found.values())


def merge(
    variants: Sequence[Template], can_skip: CanSkip, fits: Callable[[Template], bool]
) -> list[Template]:
    """Merge templates that differ by a few optional statements, if the result `fits`."""
    merged: list[Template] = []
    for variant in sorted(variants, key=lambda item: -len(item.routines)):
        for index, template in enumerate(merged[:MOST_TRIES]):
            if (union := _union(template, variant, can_skip)) is not None and fits(union):
                merged[index] = union
                break
        else:
            merged.append(variant)
    return merged


def _union(template: Template, variant: Template, can_skip: CanSkip) -> Template | None:
    if len(template.parameters) != len(variant.parameters) or len(variant.slots) > LONGEST:
        return None
    own, other = (collections.Counter(s.structure for s in t.slots) for t in (template, variant))
    if (own - other).total() + (other - own).total() > MOST_OPTIONAL:
        return None
    start = _Alignment(dict(zip(variant.parameters, template.parameters, strict=True)))
    search = _Search(template, variant, can_skip)
    for slots in itertools.islice(search.slots(0, 0, own - other, other - own, start), 8):
        union = Template([*template.routines, *variant.routines], slots)
        optional = [frozenset(slot.patterns) for slot in slots if slot.bypass is not None]
        if len(optional) > min(MOST_OPTIONAL, len(slots) // 3) or len(set(optional)) > MOST_FLAGS:
            continue
        one_of_each = {tuple(r in slot.patterns for slot in slots): r for r in template.routines}
        checked = [(variant, variant.routines[0]), *((template, r) for r in one_of_each.values())]
        if all(union.signature(routine) == part.signature(routine) for part, routine in checked):
            return union
    return None


@dataclass(frozen=True)
class _Alignment:
    bound: dict[str, str]  # the merged routine's name for each of the variant's
    skipped: dict[str, str] = field(default_factory=dict)  # results that the variant skips
    added: dict[str, str] = field(default_factory=dict)  # results that the template skips


Spare = collections.Counter[object]


class _Search:
    """Aligns two templates. A statement may be optional only if one has more like it."""

    def __init__(self, template: Template, variant: Template, can_skip: CanSkip) -> None:
        self._own, self._other, self._can_skip = template.slots, variant.slots, can_skip
        self._suffix = f"_{len(template.routines)}"

    def slots(
        self, i: int, j: int, to_skip: Spare, to_add: Spare, so_far: _Alignment
    ) -> Iterator[list[Slot]]:
        own = self._own[i] if i < len(self._own) else None
        other = self._other[j] if j < len(self._other) else None
        if own is None and other is None:
            yield []
        is_alike = own and other and own.structure == other.structure
        if own and other and is_alike and (found := _match(own, other, so_far)):
            for rest in self.slots(i + 1, j + 1, to_skip, to_add, found[1]):
                yield [found[0], *rest]
        for bypass in self._bypasses(own, to_skip):
            assert own is not None
            source = so_far.skipped.get(own.names[bypass], own.names[bypass])
            state = replace(so_far, skipped=so_far.skipped | {own.names[0]: source})
            left = to_skip - collections.Counter([own.structure])
            for rest in self.slots(i + 1, j, left, to_add, state):
                yield [replace(own, bypass=bypass), *rest]
        for bypass in self._bypasses(other, to_add):
            assert other is not None
            bound = {name: name + self._suffix for name in other.names} | so_far.bound
            names = tuple(bound[name] for name in other.names)
            source = so_far.added.get(names[bypass], names[bypass])
            state = _Alignment(bound, so_far.skipped, so_far.added | {names[0]: source})
            left = to_add - collections.Counter([other.structure])
            for rest in self.slots(i, j + 1, to_skip, left, state):
                yield [replace(other, names=names, bypass=bypass), *rest]

    def _bypasses(self, slot: Slot | None, spare: Spare) -> list[int]:
        if slot is None or not spare[slot.structure]:
            return []
        if slot.bypass is not None:
            return [slot.bypass]
        tree = slot.statement.tree
        if not (isinstance(tree, ast.Assign) and isinstance(tree.targets[0], ast.Name)):
            return []
        reads = [i for i, name in enumerate(slot.names) if i and name.startswith(PREFIX)]
        return reads if slot.names[0].startswith(PREFIX) and self._can_skip(slot.statement) else []


def _match(own: Slot, other: Slot, so_far: _Alignment) -> tuple[Slot, _Alignment] | None:
    bound, names = dict(so_far.bound), []
    for mine, theirs in zip(own.names, other.names, strict=True):
        wanted = bound.setdefault(theirs, mine)
        if so_far.skipped.get(mine, mine) == wanted:
            names.append(mine)
        elif so_far.added.get(wanted) == mine and not mine.startswith(MEMBER):
            names.append(wanted)
        else:
            return None
    slot = replace(own, names=tuple(names), patterns=own.patterns | other.patterns)
    return slot, replace(so_far, bound=bound)
