"""The graph after each pass, as an ONNX file that runs and as text that `diff` can compare."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx_ir as ir

from irconv.core import provenance, saving
from irconv.core.errors import SetupError, UsageError
from irconv.core.graph import attribute, is_constant, kind
from irconv.core.shapes.symbols import is_minted
from irconv.passes.manager import PASSES

FIRST = "input"
SHOWN = 16  # elements; integer constants up to this size are axes and shapes, not weights


class Dumps:
    def __init__(self, folder: Path, spared: Iterable[Path]) -> None:
        """Remove the dumps of an earlier build, and nothing else."""
        self._folder, self._count = folder, 0
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} is a file. --dump-passes names a folder.")
        folder.mkdir(parents=True, exist_ok=True)
        pattern = rf"\d{{2,}}-({'|'.join([FIRST, *PASSES])})\.(txt|onnx|onnx\.data)"
        stale = [path for path in folder.iterdir() if re.fullmatch(pattern, path.name)]
        if {path.resolve() for path in stale} & {path.resolve() for path in spared}:
            raise UsageError(f"The source is a dump in {folder}. Choose another --dump-passes.")
        for path in stale:
            path.unlink()

    def write(self, name: str, model: ir.Model) -> None:
        stem = f"{self._count:02}-{name}"
        self._count += 1
        try:
            (self._folder / f"{stem}.txt").write_text(text(model), encoding="utf-8")
            saving.save(model, self._folder / f"{stem}.onnx")
        except OSError as error:
            for ending in ("txt", "onnx", "onnx.data"):  # half a dump would mislead
                (self._folder / f"{stem}.{ending}").unlink(missing_ok=True)
            raise SetupError(
                f"--dump-passes {self._folder} cannot be written: {error.strerror or error}.\n"
                "Each pass's dump takes as much room as the model."
            ) from error


def text(model: ir.Model) -> str:
    """A line for each port and node, with names and shapes but no values of weights."""
    return "".join(f"{line}\n" for line in _graph_lines(model.graph))


def _graph_lines(graph: ir.Graph) -> Iterator[str]:
    for value in graph.inputs:
        yield f"input {_typed(value)}"
    for node in graph:
        yield from _node_lines(node)
    for value in graph.outputs:
        yield f"output {_typed(value)}"


def _node_lines(node: ir.Node) -> Iterator[str]:
    bodies = {n: a.value for n, a in node.attributes.items() if a.type == ir.AttributeType.GRAPH}
    settings = [f"{name}={_setting(node, name)}" for name in sorted({*node.attributes} - {*bodies})]
    results = ", ".join(_typed(value) for value in node.outputs if value.name)
    arguments = ", ".join([*map(_operand, node.inputs), *settings])
    yield f"{results} = {_quoted(kind(node))}({arguments})  # from {provenance.node_origin(node)}"
    for name, body in sorted(bodies.items()):
        yield f"  {name}:"
        yield from (f"    {line}" for line in _graph_lines(body))


def _setting(node: ir.Node, name: str) -> str:
    item = node.attributes[name]
    if item.type == ir.AttributeType.TENSOR and item.value.size > 1:
        return f"{item.value.dtype.numpy().name}{item.value.shape}"
    value = attribute(node, name)
    return repr(value.tolist() if item.type == ir.AttributeType.TENSOR else value)


def _operand(value: ir.Value | None) -> str:
    if value is None:
        return "None"
    tensor = value.const_value
    if tensor is not None and tensor.dtype.is_integer() and tensor.size <= SHOWN:
        return str(tensor.numpy().tolist())
    return _typed(value) if is_constant(value) else _quoted(str(value.name))


def _typed(value: ir.Value) -> str:
    """Made-up symbols are numbered as they are needed, so they would differ from dump to dump."""
    element = "?" if value.dtype is None else value.dtype.numpy().name
    sizes = ("?" if is_minted(dim) else str(dim) for dim in value.shape or ())
    shape = "[...]" if value.shape is None else f"[{', '.join(sizes)}]"
    return f"{_quoted(str(value.name))}: {element}{shape}"


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"[\w./]+", name) else repr(name)
