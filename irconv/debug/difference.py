"""What was added, removed and changed between two models."""

from __future__ import annotations

import collections
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv import importing
from irconv.core import operators
from irconv.core.errors import SourceError, UsageError
from irconv.core.paths import usable
from irconv.core.source import Source
from irconv.debug.alignment import align
from irconv.debug.vertices import COMMUTATIVE, Setting, Vertex, Vertices
from irconv.options import SourceOptions
from irconv.passes.enter.lift import lift

_OTHER_FORMAT = re.compile(r"--[\w-]+(: a .* keeps its own| is for )")


@dataclass(frozen=True)
class Lone:
    """A node or a port that only one of the models has."""

    operator: str
    name: str
    reads: list[str]  # the nodes and inputs before it


@dataclass(frozen=True)
class Change:
    what: str  # "operator", an attribute, or an operand such as "input 1"
    before: str | None
    after: str | None
    largest_difference: float | None = None  # between two constants of one shape


@dataclass(frozen=True)
class Changed:
    operator: str
    name: str
    new_name: str
    changes: list[Change]


@dataclass(frozen=True)
class DiffReport:
    """The lists are in the order in which their nodes run."""

    removed: list[Lone]
    added: list[Lone]
    changed: list[Changed]
    unchanged: int  # nodes

    @property
    def same(self) -> bool:
        return not (self.removed or self.added or self.changed)

    def to_json(self) -> dict[str, Any]:
        return {"same": self.same, **dataclasses.asdict(self)}


def run(a: object, b: object, options: SourceOptions) -> DiffReport:
    with importing.machine_errors():
        # Not strictly: an edit that broke the shapes is just what a user would look for.
        models = _entered([a, b], options)
        return compare(*(lift(model, strict=False) for model in models))


def compare(old: ir.Model, new: ir.Model) -> DiffReport:
    """Of two lifted models."""
    a, b = Vertices(old), Vertices(new)
    partners = align(a, b)
    removed, added = ([_lone(v) for v in side.all if v not in partners] for side in (a, b))
    changes = {v: list(_changes(v, partners)) for v in a.all if v in partners}
    changed = [Changed(v.kind, v.name, partners[v].name, c) for v, c in changes.items() if c]
    ports = {*a.inputs, *a.outputs}
    unchanged = sum(not found and v not in ports for v, found in changes.items())
    return DiffReport(removed, added, changed, unchanged)


def _lone(v: Vertex) -> Lone:
    return Lone(v.kind, v.name, list(dict.fromkeys(m.name for m, _ in v.operands.values())))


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
        return f"{f'result {index} of ' * bool(index)}{maker.kind} {maker.name!r}"
    return str(v.settings[key]) if key in v.settings else None


def _distance(old: Setting | None, new: Setting | None) -> float | None:
    """None also where it is infinite or undefined, which JSON cannot say."""
    if not (old and new) or old.tensor is None or new.tensor is None or old.form != new.form:
        return None
    if old.tensor.dtype == ir.DataType.STRING:
        return None
    x, y = old.tensor.numpy(), new.tensor.numpy()
    wide = np.complex128 if x.dtype.kind == "c" else np.float64
    largest = float(np.abs(x[x != y].astype(wide) - y[x != y].astype(wide)).max(initial=0))
    return largest if np.isfinite(largest) else None


def _entered(sources: list[object], options: SourceOptions) -> list[ir.Model]:
    """An option of one format, such as --weights, is for whichever model has that format."""
    general = dataclasses.replace(options, weights=None, arguments={}, custom_objects={})
    models, errors = [], []
    for given in map(_graph_of_dump, sources):
        try:
            models.append(_enter(given, options))
        except UsageError as error:
            errors.append(error)
            if not _OTHER_FORMAT.match(str(error)) or len(errors) == len(sources):
                raise
            models.append(_enter(given, general))
    return models


def _enter(given: object, options: SourceOptions) -> ir.Model:
    importer = importing.Importer(given, options)
    importer.source = _KeepingOwnOperators(importer.source)
    return importer.enter()


def _graph_of_dump(given: object) -> object:
    """A dump's text has no weights, so the graph beside it is read."""
    if (
        isinstance(given, str | os.PathLike)
        and (path := usable(given, SourceError)).suffix == ".txt"
    ):
        if path.with_suffix(".onnx").is_file():
            return path.with_suffix(".onnx")
        if path.is_file():
            raise UsageError(
                f"There is no {path.with_suffix('.onnx').name} beside {path}.\n"
                "Two text dumps alone can be compared with the system's diff."
            )
    return given


class _KeepingOwnOperators(Source):
    """A dump defines Linear and its kin by functions. Inlined, they would hide what a pass did."""

    def __init__(self, source: Source) -> None:
        self.title, self.files, self.selects_ports = source.title, [], source.selects_ports
        self._source = source

    def lower(self) -> ir.Model:
        model = self._source.lower()
        for key in [key for key in model.functions if key[0] == operators.DOMAIN]:
            del model.functions[key]
        return model
