"""Imports a written `model.py`, with probes on the tensors that are watched."""

from __future__ import annotations

import ast
import collections
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from irconv.core.interfaces.target import Place

FILE = "model.py"


def run(
    folder: Path,
    watched: Mapping[str, Place] = {},
    seen: Callable[[str, Any], None] = lambda key, tensor: None,
) -> Any:
    """Import `model.py`. It calls `seen(key, tensor)` whenever it computes a watched tensor."""
    path = folder / FILE
    keys: dict[tuple[int, ...], list[str]] = {}
    for key, place in watched.items():
        keys.setdefault(tuple(place.get("span", ())), []).append(key)
    counts = collections.Counter[tuple[int, ...]]()

    def watch(span: tuple[int, ...], result: Any) -> Any:
        for key in keys[span]:
            place = watched[key]
            if counts[span] % place.get("calls", 1) == place.get("call", 0):
                seen(key, result[place["result"]] if "result" in place else result)
        counts[span] += 1
        return result

    class Instrument(ast.NodeTransformer):
        def visit(self, node: Any) -> Any:
            self.generic_visit(node)
            if isinstance(node, ast.expr):
                span: Any = (node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)
                if span in keys:
                    return ast.Call(ast.Name("_watch", ast.Load()), [ast.Constant(span), node], [])
            return node

    tree = ast.parse(path.read_bytes(), str(path))
    module = types.ModuleType("model")
    module.__dict__.update(__file__=str(path), _watch=watch)
    if watched:
        tree = ast.fix_missing_locations(Instrument().visit(tree))
    exec(compile(tree, str(path), "exec"), module.__dict__)
    return module
