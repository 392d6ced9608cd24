"""What was added, removed and changed between two models."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.debug.alignment import align
from irconv.debug.vertices import COMMUTATIVE, Setting, Vertex, Vertices


@dataclass(frozen=True)
class Unpaired:
    """A node or a port that only one of the models has."""

    operator: str
    name: str
    reads: list[str]  # the nodes and inputs before it


@dataclass(frozen=True)
class Change:
    """One setting or operand that differs between two paired nodes."""

    what: str  # "operator", an attribute, or an operand such as "input 1"
    before: str | None
    after: str | None
    largest_difference: float | None = None  # between two constants of one shape


@dataclass(frozen=True)
class Changed:
    """A node that both models have, with what differs."""

    operator: str
    name: str
    new_name: str
    changes: list[Change]


@dataclass(frozen=True)
class DiffReport:
    """The result of `irconv.diff`. Each list is in the order in which its nodes run."""

    removed: list[Unpaired]
    added: list[Unpaired]
    changed: list[Changed]
    unchanged: int  # nodes

    @property
    def same(self) -> bool:
        """Whether the graphs and their weights are equal."""
        return not (self.removed or self.added or self.changed)

    def to_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"same": self.same, **dataclasses.asdict(self)}


def compare(old: ir.Model, new: ir.Model) -> DiffReport:
    """Compare two lifted models."""
    a, b = Vertices(old), Vertices(new)
    partners = align(a, b)
    removed, added = ([_unpaired(v) for v in side.all if v not in partners] for side in (a, b))
    changes = {v: list(_changes(v, partners)) for v in a.all if v in partners}
    changed = [Changed(v.kind, v.name, partners[v].name, c) for v, c in changes.items() if c]
    ports = {*a.inputs, *a.outputs}
    unchanged = sum(not found and v not in ports for v, found in changes.items())
    return DiffReport(removed, added, changed, unchanged)


def _unpaired(v: Vertex) -> Unpaired:
    return Unpaired(v.kind, v.name, list(dict.fromkeys(m.name for m, _ in v.operands.values())))


def _changes(x: Vertex, partners: Mapping[Vertex, Vertex]) -> Iterator[Change]:
    y = partners[x]
    if x.kind != y.kind:
        yield Change("operator", x.kind, y.kind)
    expected = {slot: (partners.get(maker), i) for slot, (maker, i) in x.operands.items()}
    counts = collections.Counter(expected.values()), collections.Counter(y.operands.values())
    is_swap = x.kind in COMMUTATIVE and counts[0] == counts[1]
    for key in dict.fromkeys([*x.settings, *y.settings, *x.operands, *y.operands]):
        old, new = x.settings.get(key), y.settings.get(key)
        if key in x.operands and key in y.operands:
            # Where a node came or went before it, that node's own entry says it all.
            is_explained = expected[key][0] is None or y.operands[key][0] not in partners
            if is_swap or is_explained or expected[key] == y.operands[key]:
                continue
        elif old == new and old is not None:
            continue
        yield Change(key, _shown(x, key), _shown(y, key), _distance(old, new))


def _shown(v: Vertex, key: str) -> str | None:
    if key in v.operands:
        maker, index = v.operands[key]
        node = f"{maker.kind} {maker.name!r}"
        return f"result {index} of {node}" if index else node
    return str(v.settings[key]) if key in v.settings else None


def _distance(old: Setting | None, new: Setting | None) -> float | None:
    """The largest difference of two constants. None if there is none that JSON can hold."""
    if not (old and new) or old.tensor is None or new.tensor is None or old.form != new.form:
        return None
    if old.tensor.dtype == ir.DataType.STRING:
        return None
    x, y = old.tensor.numpy(), new.tensor.numpy()
    wide = dtypes.widest(x.dtype)
    largest = float(np.abs(x[x != y].astype(wide) - y[x != y].astype(wide)).max(initial=0))
    return largest if np.isfinite(largest) else None
