"""A folder's `model.py`, edited or not, and where the source's tensors are in it."""

from __future__ import annotations

import ast
import dataclasses
import importlib.util
from collections.abc import Mapping
from pathlib import Path

from irconv.core.target import Location
from irconv.debug import spans
from irconv.recipe import SOURCE_FILE
from irconv.verification.result import Divergence


class Code:
    def __init__(self, folder: Path, written: str | None, tensors: Mapping[str, Location]) -> None:
        """`written` is the text to which the places refer, or None for a target without one."""
        self.text, self.is_edited = written or "", False
        self.tensors = self.unchanged = dict(tensors)  # the latter still have their expression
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
        counts_hold = spans.own_calls(old) == spans.own_calls(new)  # of a block's runs
        places, self.tensors, self.unchanged = self.tensors, {}, {}
        for name, location in places.items():
            if (moved := moves.get(tuple(location.place.get("span", ())))) is None:
                continue
            place = location.place | {"span": list(moved.span)}
            self.tensors[name] = dataclasses.replace(location, place=place)
            if not moved.is_certain or (place.get("calls", 1) > 1 and not counts_hold):
                self._doubtful.add(name)
            elif moved.is_same:
                self.unchanged[name] = self.tensors[name]

    def point_out(self, divergence: Divergence) -> None:
        location = self.tensors.get(divergence.tensor)
        if location and isinstance(location.place, dict) and "span" in location.place:
            divergence.line = location.place["span"][0]
            divergence.code = self.text.split("\n")[location.place["span"][0] - 1].strip()
            if location.place.get("calls", 1) > 1:
                divergence.call = location.place.get("call", 0) + 1
            divergence.line_is_certain = divergence.tensor not in self._doubtful

    def described_edits(self) -> str:
        ranges = [f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in self.edits]
        more = f" and {len(ranges) - 8} more places" * (len(ranges) > 8)
        plural = "s" * (sum(map(len, self.edits)) > 1)
        return f"{SOURCE_FILE} was edited at line{plural} {', '.join(ranges[:8])}{more}."
