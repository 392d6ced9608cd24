"""`--edit`: a user's function changes the imported graph, through onnx-graphsurgeon."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnx_graphsurgeon as gs
import onnx_ir as ir

from irconv import plugins
from irconv.core import training
from irconv.core.errors import SourceError, UsageError
from irconv.core.files.paths import usable
from irconv.core.graph import walk
from irconv.core.interfaces.source import OWN_SHAPES
from irconv.core.onnx_io.saving import LARGEST_INLINE
from irconv.frontends.onnx import OnnxObject
from irconv.passes.enter.declared import DeclaredOutputs
from irconv.passes.enter.tidy import tidy

Edit = Callable[[Any], object]


def function(edit: str | Edit) -> tuple[Edit, list[Path]]:
    """The function, and the file that it is in."""
    if callable(edit):
        return edit, []
    file, _, name = str(edit).rpartition(":")
    if not file or not name.isidentifier():
        raise UsageError(f"--edit takes FILE.py:FUNCTION, not {str(edit)!r}.")
    return plugins.function_in(usable(file), name, "--edit"), [Path(file)]


def apply(edit: Edit, model: ir.Model) -> ir.Model:
    """From one tidy model to another."""
    graph = gs.import_onnx(_with_shapes(model))
    with plugins.blamed("The --edit function"):
        if isinstance(returned := edit(graph), gs.Graph):
            graph = returned
    with plugins.blamed("Reading back the graph of --edit"):
        proto = gs.export_onnx(graph.cleanup().toposort(), do_type_check=False)
    try:
        edited = OnnxObject(proto).lower()
    except SourceError as error:
        raise UsageError(f"--edit leaves an invalid model. {error}") from error
    edited.meta["declared"] = DeclaredOutputs.of(model)
    edited.meta[training.KEY] = training.Training.of(model)
    if OWN_SHAPES in model.meta:  # a batch is freed after the edit
        edited.meta[OWN_SHAPES] = model.meta[OWN_SHAPES]
    tidy(edited)
    _restore_notes(model, edited)
    return edited


def _with_shapes(model: ir.Model) -> onnx.ModelProto:
    if sum(tensor.nbytes for tensor in model.graph.initializers.tensors()) > LARGEST_INLINE:
        raise SourceError("--edit takes a model with 2 GB of weights at most.")
    return onnx.shape_inference.infer_shapes(ir.to_proto(ir.external_data.load_to_model(model)))


def _restore_notes(old: ir.Model, new: ir.Model) -> None:
    """graphsurgeon drops module scopes, and keeps types that the edit may have made stale."""
    nodes = {node.name: node for node in walk(old.graph)}
    for node in walk(new.graph):
        if node.name in nodes:
            node.metadata_props.update(nodes[node.name].metadata_props)
            training.mark(node, *training.marks(nodes[node.name]))
        for value in node.outputs if onnx.defs.has(node.op_type, node.domain) else ():
            if not value.is_graph_output():
                value.type = None
    for name, value in new.graph.initializers.items():
        if name in old.graph.initializers:
            value.meta.update(old.graph.initializers[name].meta)
