"""A folder's `model.py`, edited or not, and where the source's tensors are in it."""

from __future__ import annotations

import ast
import dataclasses
import importlib.util
from collections.abc import Mapping
from pathlib import Path

from irconv.core.files.paths import SOURCE_FILE
from irconv.core.interfaces.target import Location
from irconv.debug import spans
from irconv.verification.result import Divergence


class Code:
    """Maps the source's tensors to lines of `model.py`, and follows them through a user's edits."""

    def __init__(self, folder: Path, written: str | None, tensors: Mapping[str, Location]) -> None:
        """`written` is the text to which the places refer, or None for a target without one."""
        self.text, self.is_edited = written or "", False
        self.tensors = self.unchanged = dict(tensors)  # `unchanged`: its expression is as written
        self.edits: list[range] = []
        self._doubtful: set[str] = set()
        if written is None:
            return
        try:
            self.text = importlib.util.decode_source((folder / SOURCE_FILE).read_bytes())
            if self.text != written:
                self._follow(written)
        except (OSError, SyntaxError, ValueError):  # loading the file reports it
            self.tensors = self.unchanged = {}
            self.is_edited = True

    def _follow(self, written: str) -> None:
        self.edits = spans.edited_lines(written, self.text)
        old, new = ast.parse(written), ast.parse(self.text)
        self.is_edited = ast.dump(old) != ast.dump(new)
        moves = spans.follow(old, new)
        same_calls = spans.own_calls(old) == spans.own_calls(new)  # so blocks run as often
        places, self.tensors, self.unchanged = self.tensors, {}, {}
        for name, location in places.items():
            place, is_same = location.place, False
            is_certain = same_calls or ("span" in place and place.get("calls", 1) == 1)
            if "span" in place:
                if (moved := moves.get(tuple(place["span"]))) is None:
                    continue
                place, is_same = place | {"span": list(moved.span)}, moved.is_same
                is_certain &= moved.is_certain
            self.tensors[name] = dataclasses.replace(location, place=place)
            if not is_certain:
                self._doubtful.add(name)
            elif is_same or not self.is_edited:
                self.unchanged[name] = self.tensors[name]

    def point_out(self, divergence: Divergence) -> None:
        """Add the line that computes the first wrong tensor to the divergence."""
        location = self.tensors.get(divergence.tensor)
        if location is None or not self.text or not isinstance(place := location.place, dict):
            return
        if "span" in place:
            divergence.line = place["span"][0]
            divergence.call = place.get("call", 0) + 1 if place.get("calls", 1) > 1 else None
        elif "layer" in place:
            divergence.layer = place["layer"]
            divergence.line = _definition(ast.parse(self.text), place["layer"])
        if divergence.line is not None:
            divergence.code = self.text.split("\n")[divergence.line - 1].strip()
            divergence.line_is_certain = divergence.tensor not in self._doubtful

    def described_edits(self) -> str:
        """A sentence that says which lines were edited."""
        ranges = [f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in self.edits]
        if len(ranges) > 8:
            ranges[7:] = [f"{ranges[7]} and {len(ranges) - 8} more places"]
        lines = "lines" if sum(map(len, self.edits)) > 1 else "line"
        return f"{SOURCE_FILE} was edited at {lines} {', '.join(ranges)}."


def _definition(tree: ast.Module, layer: str) -> int | None:
    """The line that creates a layer such as `features.3`, or its list. None if several could."""
    *_, owner, index = "", *layer.split(".")
    if not index.isdigit():
        owner, index = index, ""
    values = [
        node.value
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == f"self.{owner}"
    ]
    if not owner:  # the model itself is the list
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args)
        values = [call for call in calls if ast.unparse(call.func) == "super().__init__"]
    if len(values) != 1:
        return None
    items = getattr(values[0], "args", [])[: int(index) + 1] if index else []
    is_listed = index and len(items) > int(index) and ast.Starred not in map(type, items)
    return (items[-1] if is_listed else values[0]).lineno
