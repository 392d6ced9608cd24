"""The code for a module's dotted names, and for the plain modules that they pass through."""

from __future__ import annotations

import keyword
from collections.abc import Iterator, Sequence

from irconv.backends.printer.nesting import Member
from irconv.backends.torch.containers import ITSELF
from irconv.backends.torch.state import prefixes


class Attributes:
    def __init__(self, members: Sequence[Member]) -> None:
        self._own = {member.name for member in members}
        self._lists: set[str] = set()
        self._present: set[str] = set()  # what the members bring with them
        for member in members:
            start = "" if member.name == ITSELF else f"{member.name}."
            for name, inner in [("", member), *member.inside()]:
                whole = f"{start}{name}".rstrip(".")
                self._lists |= {whole} if inner.parts else set()
                self._present |= {f"{whole}.{weight}" for weight in inner.weights if weight}
                self._present |= {p for p in prefixes(whole) if name and p.startswith(start)}

    def depth(self, name: str) -> int:
        """How many other members must be made before this one."""
        return sum(start in self._own for start in prefixes(name)[:-1]) - (name == ITSELF)

    def code(self, name: str) -> str:
        start, _, last = name.rpartition(".")
        if not last:
            return "self"
        if start in self._lists and last.isdigit():
            return f"{self.code(start)}[{last}]"
        return (
            f"{self.code(start)}.{last}"
            if _is_attribute(last)
            else f"getattr({self.code(start)}, {last!a})"
        )

    def assignment(self, name: str, code: str) -> str:
        start, _, last = name.rpartition(".")
        if self.code(name).endswith(f", {last!a})"):
            return f"setattr({self.code(start)}, {last!a}, {code})"
        return f"{self.code(name)} = {code}"

    def assign(self, name: str, code: str) -> Iterator[str]:
        for start in prefixes(name):
            if start not in self._present:
                self._present.add(start)
                yield self.assignment(start, code if start == name else "nn.Module()")


def _is_attribute(name: str) -> bool:
    """Python would mangle a name with two underscores in front."""
    return (
        name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name[:2] != "__"
    )
