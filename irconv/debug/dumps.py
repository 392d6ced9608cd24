"""The graph after each pass, as an ONNX file that runs and as text that `diff` can compare."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx_ir as ir

from irconv.core import provenance
from irconv.core.errors import SetupError, UsageError
from irconv.core.files import output_file
from irconv.core.files.permissions import Permissions
from irconv.core.graph import attribute, is_constant, kind, walk
from irconv.core.onnx_io import saving
from irconv.core.shapes.symbols import is_minted
from irconv.passes.manager import PASSES, PassRecord

FIRST = "input"
SHOWN = 16  # elements; integer constants up to this size are axes and shapes, not weights

_NAME = re.compile(r"(\d{2,}-[a-z][a-z0-9-]*)\.(txt|onnx|onnx\.data)")
_LINE = re.compile(
    r" *((input|output) .*\[.*\]|.* = .*\(.*\)  # from .*|\w+:|# \S+ changed nothing)"
)
_ENDINGS = ("onnx.data", "onnx", "txt")
_MARK = "irconv dump "
_STACK_TRACE = "pkg.torch.onnx.stack_trace"


class Dumps:
    """Writes numbered dumps into a folder. It removes and replaces nothing but earlier dumps."""

    def __init__(self, folder: Path, spared: Iterable[Path]) -> None:
        self._folder, self._count = folder, 0
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} is a file. --dump-passes names a folder.")
        folder.mkdir(parents=True, exist_ok=True)
        stale = _dumps_in(folder)
        if {path.resolve() for path in stale} & {path.resolve() for path in spared}:
            raise UsageError(f"The source is a dump in {folder}. Choose another --dump-passes.")
        self._permissions = {path.name: Permissions.of(path) for path in stale}
        for path in stale:
            path.unlink()

    def write(self, model: ir.Model, record: PassRecord | None) -> None:
        """Dump the graph after this pass, or before the first."""
        stem = f"{self._count:02}-{FIRST if record is None else record.name}"
        heading = "" if record is None or record.changed else f"# {record.name} changed nothing\n"
        self._count += 1
        paths = [self._folder / f"{stem}.{ending}" for ending in _ENDINGS]
        if foreign := next(filter(os.path.lexists, paths), None):
            raise UsageError(
                f"{foreign} would be replaced, and it is no dump.\n"
                "Move it, or choose another --dump-passes."
            )
        try:
            with output_file.draft(paths[-1]) as draft:
                draft.write_text(heading + text(model), encoding="utf-8")
                _save(model, draft.with_suffix(".onnx"))
                for path in paths:
                    self._publish(draft.with_name(path.name), path)
        except OSError as error:
            raise SetupError(
                f"--dump-passes {self._folder} cannot be written: {error.strerror or error}.\n"
                "Each pass's dump takes as much room as the model."
            ) from error

    def _publish(self, draft: Path, path: Path) -> None:
        """A dump with a new name is as private as the earlier ones."""
        if draft.exists():
            earlier = self._permissions
            if permissions := earlier.get(path.name) or next(iter(earlier.values()), None):
                permissions.apply(draft)
            draft.rename(path)


def _mark(stem: str) -> str:
    return f"{_MARK}{stem}."


def _save(model: ir.Model, path: Path) -> None:
    """With a mark, and without the stack traces in which exporters quote paths and source lines."""
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, model, "doc_string", model.doc_string)
        model.doc_string = _mark(path.stem)  # it comes before the graph, so it is quick to find
        for node in walk(model.graph):
            if node.doc_string:
                undo.callback(setattr, node, "doc_string", node.doc_string)
                node.doc_string = None
            if trace := node.metadata_props.pop(_STACK_TRACE, None):
                undo.callback(node.metadata_props.update, {_STACK_TRACE: trace})
        saving.save(model, path)


def _dumps_in(folder: Path) -> list[Path]:
    """The earlier dumps, recognised by content, since a user's file may have a dump's name."""
    files = [path for path in sorted(folder.iterdir()) if path.is_file() and not path.is_symlink()]
    named = {path: match for path in files if (match := _NAME.fullmatch(path.name))}
    graphs = {match[1]: path for path, match in named.items() if match[2] == "onnx"}
    texts = {match[1] for path, match in named.items() if match[2] == "txt" and _is_text(path)}
    heads = {stem: output_file.head(path) for stem, path in graphs.items()}
    ours = {stem for stem, head in heads.items() if _mark(stem).encode() in head}
    usual = {stem for stem in texts if stem[2] == "-" and stem[3:] in (FIRST, *PASSES)}
    if not ours:  # irconv's first release marked none, so there the text vouches for the graph
        unmarked = {stem for stem, head in heads.items() if _MARK.encode() not in head}
        ours = {stem for stem in usual & unmarked if heads[stem][:1] == b"\x08"}
    texts = (texts & ours) | (usual - graphs.keys())  # the large graphs may have been deleted
    return [p for p, match in named.items() if match[1] in (texts if match[2] == "txt" else ours)]


def _is_text(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError), path.open(encoding="utf-8") as file:
        is_whole = False
        for line in file:
            if not _LINE.fullmatch(line.removesuffix("\n")):
                return False
            is_whole = line.startswith("output ")
        return is_whole
    return False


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
