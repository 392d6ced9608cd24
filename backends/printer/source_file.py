"""Writes `model.py`, and finds and watches expressions in it."""

from __future__ import annotations

import ast
import subprocess
import textwrap
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ruff import find_ruff_bin

from irconv.backends.printer import literals
from irconv.backends.printer.function import FunctionPrinter
from irconv.core.ports import Port
from irconv.core.target import Emitted, Place

FILE = "model.py"
LINE_LENGTH = 100


class SourceFile:
    def __init__(self) -> None:
        self._printed: dict[str, tuple[FunctionPrinter, list[ast.stmt]]] = {}

    def function(self, header: str, printer: FunctionPrinter, locate: bool = True) -> str:
        """The text of a finished function. With `locate`, its values get places."""
        trees = printer.finish()
        if locate:
            self._printed[header.removeprefix("def ").partition("(")[0]] = printer, trees
        lines = "\n".join(ast.unparse(ast.fix_missing_locations(tree)) for tree in trees)
        return f"{header}\n{textwrap.indent(lines, '    ')}"

    def write(
        self,
        folder: Path,
        title: str,
        imports: Sequence[Mapping[str, str]],
        parts: Sequence[str],
        emitted: Emitted,
    ) -> None:
        """`imports` has, for each block of them, the statement that defines each name."""
        code = "\n\n\n".join(parts)
        used = {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}
        blocks = (_imports(block, used) for block in imports)
        text = "\n\n".join(filter(None, [_header(title, emitted), *blocks, code]))
        command = [find_ruff_bin(), "format", "--isolated", f"--line-length={LINE_LENGTH}", "-"]
        text = subprocess.run(
            command, input=text, capture_output=True, text=True, check=True
        ).stdout
        (folder / FILE).write_text(text, encoding="ascii", newline="\n")
        for function in ast.walk(ast.parse(text)):
            if isinstance(function, ast.FunctionDef) and function.name in self._printed:
                _locate(*self._printed[function.name], function, emitted)


def _imports(block: Mapping[str, str], used: set[str]) -> str:
    """A statement may stand for several names, with `{}` where those that are used go."""
    names: dict[str, list[str]] = {}
    for name in filter(used.__contains__, block):
        names.setdefault(block[name], []).append(name)
    return "\n".join(line.format(", ".join(listed)) for line, listed in names.items())


def _header(title: str, emitted: Emitted) -> str:
    def described(side: str, port: Port) -> str:
        shape = literals.tuple_of("?" if size is None else size for size in port.shape or ())
        moved = f", the source's axes in the order {port.perm}" if port.perm else ""
        return f"{side} {port.name}: {port.dtype} {shape}{moved}"

    lines = [f"Converted from {title}.", ""]
    lines += [described("Input", port) for port in emitted.inputs]
    lines += [described("Output", port) for port in emitted.outputs]
    wrapped = (
        textwrap.wrap(line, LINE_LENGTH - 10, subsequent_indent="    ") or [""] for line in lines
    )
    return literals.docstring([part for parts in wrapped for part in parts])


def _locate(
    printer: FunctionPrinter, trees: Sequence[ast.stmt], written: ast.FunctionDef, emitted: Emitted
) -> None:
    """Formatting moves text but keeps the tree, so the two trees can be walked in step."""
    twins: dict[ast.AST, Any] = {}
    for own, formatted in zip(trees, written.body[-len(trees) :], strict=True):
        twins.update(zip(ast.walk(own), ast.walk(formatted), strict=True))
    for value, (tree, index) in printer.expressions.items():
        twin = twins[tree]
        span = [twin.lineno, twin.col_offset, twin.end_lineno, twin.end_col_offset]
        emitted.locate(value, {"span": span} if index is None else {"span": span, "result": index})


def run(
    folder: Path,
    watched: Mapping[str, Place] = {},
    seen: Callable[[str, Any], None] = lambda key, tensor: None,
) -> Any:
    """Import `model.py`. Whenever it computes a watched tensor, `seen` gets its key and it."""
    path = folder / FILE
    keys: dict[tuple[int, ...], list[str]] = {}
    for key, place in watched.items():
        keys.setdefault(tuple(place["span"]), []).append(key)

    def watch(span: tuple[int, ...], result: Any) -> Any:
        for key in keys[span]:
            seen(key, result[watched[key]["result"]] if "result" in watched[key] else result)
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
