"""Lays out the source of a class, for every target that writes one."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


def suite(header: str, lines: Iterable[str]) -> str:
    """A `def` or `class` line with its indented body."""
    return header + "\n" + textwrap.indent("\n".join(lines), "    ")


@dataclass
class ClassSource:
    """The parts of a class. `str()` gives its source, with no `__init__` if none is needed."""

    name: str
    base: str
    methods: list[str]
    parameters: Sequence[str] = ()  # of `__init__`, after `self`
    base_init: str = "super().__init__()"
    members: list[str] = field(default_factory=list)  # the statements after `base_init`
    docstring: str = ""
    is_annotated: bool = True  # whether `__init__` states its return type

    def __str__(self) -> str:
        parts = [f'"""{self.docstring}"""'] if self.docstring else []
        if self.parameters or self.members or self.base_init != ClassSource.base_init:
            returns = " -> None" if self.is_annotated else ""
            header = f"def __init__({', '.join(['self', *self.parameters])}){returns}:"
            parts.append(suite(header, [self.base_init, *self.members]))
        return suite(f"class {self.name}({self.base}):", ["\n\n".join([*parts, *self.methods])])
