"""Finds the free sizes that several axes share and that the graph needs to be equal.

The trace sees `a: NxL` and `b: NxL` at one length, but a caller may pass two different ones.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from torch.export import ExportedProgram

from irconv.core.names import Namespace
from irconv.core.specs import own_size_name
from irconv.frontends.pytorch.calls import Shape, free_names
from irconv.frontends.pytorch.sizes.comparison import Comparison
from irconv.frontends.pytorch.sizes.guards import Trace


def tied_sizes(program: ExportedProgram, comparison: Comparison) -> set[str]:
    """The shared sizes for which unequal axes would give a wrong result instead of an error."""
    shapes, words = _separated(comparison.shapes)
    if len(set(words.values())) == len(words):
        return set()
    base = {name: comparison.traced_at[word] for name, word in words.items()}
    apart = dataclasses.replace(comparison, shapes=shapes, traced_at=base)
    guards = Trace(program, shapes).new_guards()
    tied: set[str] = set()
    for name, word in words.items():
        others = {other for other in words if words[other] == word} - {name}
        linking = [guard for guard in guards if name in guard.names and others & set(guard.names)]
        # A kernel accepts unequal sizes only by broadcasting.
        tried = {1, base[name] + 1} if any(guard.place for guard in linking) else {1}
        for sizes in (base | {name: size} for size in tried if word not in tied):
            if not all(guard.holds(sizes) for guard in linking) and apart.is_silently_wrong(sizes):
                tied.add(word)
    return tied


def _separated(shapes: Mapping[str, Shape]) -> tuple[dict[str, Shape], dict[str, str]]:
    """Give each free axis its own name. Also returns the shared name that each one replaces."""
    names = Namespace(free_names(shapes))
    words: dict[str, str] = {}

    def own(port: str, size: int | str | None) -> int | str | None:
        if not isinstance(size, str):
            return size
        words[name := own_size_name(names, size, port) if size in words else size] = size
        return name

    return {port: [own(port, size) for size in shape] for port, shape in shapes.items()}, words
