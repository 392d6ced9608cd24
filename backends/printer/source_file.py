"""Writes `model.py`, and records where each tensor is computed in it."""

from __future__ import annotations

import ast
import itertools
import re
import subprocess
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
from ruff import find_ruff_bin

from irconv.backends.printer import calls, trees
from irconv.backends.printer.classes import suite
from irconv.backends.printer.function import FunctionPrinter
from irconv.backends.runners.model_file import FILE
from irconv.core.interfaces.target import Emitted
from irconv.core.ports import Port
from irconv.core.training import Dropped

LINE_LENGTH = 100


class SourceFile:
    """Collects the functions of one `model.py`, and writes the file."""

    def __init__(self, conditions: Sequence[str] = (), dropped: Sequence[Dropped] = ()) -> None:
        """The file's docstring will list `conditions` and the `dropped` training behaviours."""
        self._conditions, self._dropped = conditions, dropped
        self._printed: dict[tuple[str | None, str], list[ast.stmt]] = {}  # by class and function
        self._places: list[tuple[ir.Value, ast.expr | None, dict[str, Any]]] = []

    def function(self, header: str, printer: FunctionPrinter, locate: bool = True) -> str:
        """The source of a printed function. With `locate`, record where its values are computed."""
        if locate:
            self.place(
                (value, tree, {} if index is None else {"result": index})
                for value, (tree, index) in printer.expressions.items()
            )
        return self.define(header, printer.finish(), None)

    def define(self, header: str, body: list[ast.stmt], owner: str | None = "") -> str:
        """The source of a function. `owner` is its class: "" for no class, or None for any."""
        self._printed[owner, header.removeprefix("def ").partition("(")[0]] = body
        return suite(header, map(_text, body))

    def place(self, places: Iterable[tuple[ir.Value, ast.expr | None, dict[str, Any]]]) -> None:
        """Record each value's expression, which must be part of a function given to `define`."""
        self._places += places

    def write(
        self,
        folder: Path,
        title: str,
        imports: Sequence[Mapping[str, str]],
        parts: Sequence[str],
        emitted: Emitted,
    ) -> None:
        """Format and write the file. Each group in `imports` maps names to import statements."""
        code = "\n\n\n".join(parts)
        tree = ast.Module(trees.parsed_statements(code), [])
        if trees.DEFAULT in trees.names(tree):  # a plugin may write calls outside any `Body`
            code = ast.unparse(trees.simplify(tree))
        used = set(trees.names(tree))
        blocks = (_imports(block, used) for block in imports)
        header = _header(title, emitted, self._conditions, self._dropped)
        text = "\n\n".join(filter(None, [header, *blocks, code]))
        command = [find_ruff_bin(), "format", "--isolated", f"--line-length={LINE_LENGTH}", "-"]
        text = subprocess.run(
            command, input=text, capture_output=True, text=True, check=True
        ).stdout
        (folder / FILE).write_text(text, encoding="ascii", newline="\n")
        self._locate(trees.parsed_statements(text), emitted)

    def _locate(self, written: list[ast.stmt], emitted: Emitted) -> None:
        """Find each expression's span in the file. Formatting keeps the tree, so walk both."""
        twins: dict[ast.AST, Any] = {}
        for item in written:
            owner = item.name if isinstance(item, ast.ClassDef) else ""
            inside = item.body if isinstance(item, ast.ClassDef) else [item]
            for function in (part for part in inside if isinstance(part, ast.FunctionDef)):
                keys = (owner, function.name), (None, function.name)
                body = next(filter(None, map(self._printed.get, keys)), [])
                for own, formatted in zip(body[::-1], function.body[::-1], strict=False):
                    twins.update(_paired(own, formatted))
        for value, tree, details in self._places:
            if tree and tree not in twins:  # nothing reads it, so its statement was dropped
                continue
            if twin := tree and twins[tree]:
                span = [twin.lineno, twin.col_offset, twin.end_lineno, twin.end_col_offset]
                details = {"span": span, **details}
            emitted.locate(value, details)


def _paired(own: ast.AST, written: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each node with its twin in the file, where a name may have replaced a number."""
    yield own, written
    if not isinstance(written, ast.Name):
        for pair in zip(ast.iter_child_nodes(own), ast.iter_child_nodes(written), strict=True):
            yield from _paired(*pair)


def _text(tree: ast.stmt) -> str:
    ast.fix_missing_locations(tree)
    text, value = ast.unparse(tree), getattr(tree, "value", None)
    if (
        isinstance(tree, ast.Assign | ast.Return)
        and isinstance(value, ast.Tuple)
        and value.elts[1:]
    ):
        return text.removesuffix(items := ast.unparse(value)) + items[1:-1]
    return text


def _imports(block: Mapping[str, str], used: set[str]) -> str:
    """The import statements for the used names. A `{}` in one is filled with its used names."""
    names: dict[str, list[str]] = {}
    for name in filter(used.__contains__, block):
        names.setdefault(block[name], []).append(name)
    return "\n".join(line.format(", ".join(listed)) for line, listed in names.items())


def _stem(name: str) -> str:
    return re.split(r"\d", name)[0]


def _header(
    title: str, emitted: Emitted, conditions: Sequence[str], dropped: Sequence[Dropped]
) -> str:
    def form(port: Port) -> str:
        shape = calls.tuple_of("?" if size is None else size for size in port.shape or ())
        moved = f", the source's axes in the order {port.perm}" if port.perm else ""
        return f"{port.dtype} {shape}{moved}"

    def described(side: str, ports: Sequence[Port]) -> Iterator[str]:
        """Numbered ports of one form, such as those of a cache, share a line."""
        for (_, text), group in itertools.groupby(ports, lambda x: (_stem(x.name), form(x))):
            if len(names := [port.name for port in group]) > 3:
                yield f"{side}s {names[0]} to {names[-1]}: {text}"
            else:
                yield from (f"{side} {name}: {text}" for name in names)

    lines = [f"Converted from {title}.", ""]
    lines += [*described("Input", emitted.inputs), *described("Output", emitted.outputs)]
    if dropped:
        lines += ["", "It trains without these parts of the source:"]
        lines += [f"- {item.description}, in {item.owner}" for item in dropped]
    wrapped = (
        textwrap.wrap(line, LINE_LENGTH - 10, subsequent_indent="    ") or [""] for line in lines
    )
    required = [f"Requires {text}" for text in conditions]  # not wrapped, so they can be copied
    every = *(part for parts in wrapped for part in parts), *required
    return '"""' + "\n".join(ascii(line)[1:-1].replace('"', "'") for line in every) + '\n"""'
