"""Reads the graph of a SavedModel, a checkpoint or a GraphDef file."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef, MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from irconv.core.errors import SourceError
from irconv.frontends.tensorflow.body import Body, GraphDef, node_name, tensor_name
from irconv.frontends.tensorflow.formats import checkpoints, saved_functions, signature_choice
from irconv.frontends.tensorflow.formats.detection import Format, Location

_LAST_WITHOUT_SCALARS = 21  # up to this producer, a placeholder's empty shape is an unknown one


@dataclass(frozen=True)
class Signature:
    """A signature's inputs and outputs, each as a map from port name to tensor name."""

    inputs: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class StoredModel:
    """A parsed graph with its chosen signature and its checkpoint."""

    graph: GraphDef
    signature: Signature = field(default_factory=Signature)  # with no ports if none is chosen
    saved: checkpoints.Checkpoint | None = None
    signatures: dict[str, Signature] = field(default_factory=dict)  # all that this graph has
    notes: list[str] = field(default_factory=list)
    other_graphs: list[str] = field(default_factory=list)  # the signatures of other graphs
    meta: MetaGraphDef | None = None

    def body(self) -> Body:
        """A fresh editable copy of the graph, with old placeholder shapes repaired."""
        body = Body.of(self.graph)
        for node in body.nodes.values():
            if missing := [name for name in node.input if node_name(name) not in body.nodes]:
                raise SourceError(f"The node {node.name!r} reads {missing[0]!r}, which is missing.")
        for node in body.find("Placeholder"):
            is_stated = "shape" in node.attr
            shape = node.attr["shape"].shape
            is_old = self.graph.versions.producer <= _LAST_WITHOUT_SCALARS
            if not shape.dim and (is_old or not is_stated):
                shape.unknown_rank = True
            if shape.unknown_rank and "_output_shapes" in node.attr:
                shape.CopyFrom(node.attr["_output_shapes"].list.shape[0])
        return body


def load(
    location: Location, asked: str | None, needs_signature: bool, calls_function: bool = True
) -> StoredModel:
    """Load the graph that has the signature `asked`, or else the serving graph.

    With `calls_function`, a SavedModel that has no signature gets one for its `__call__`.
    """
    path = location.path
    if location.format is Format.GRAPH:
        return StoredModel(_parse(path, GraphDef(), "a GraphDef"))
    if location.format is Format.CHECKPOINT:
        if not (meta := Path(f"{path}.meta")).is_file():
            raise SourceError(checkpoints.without_graph(path))
        graph = _parse(meta, MetaGraphDef(), "a checkpoint's graph")
        return _choose([graph], asked, needs_signature, path)
    graphs = _parse(path, SavedModel(), "a SavedModel").meta_graphs
    if not graphs:
        raise SourceError(f"{path} holds no graph. Save the model again.")
    prefix, assets = path.parent / "variables" / "variables", path.parent / "assets"
    if len(graphs) > 1 or _signatures(graphs[0]):
        return _choose(graphs, asked, needs_signature, prefix, assets)
    stored = _choose(graphs, None, needs_signature, prefix, assets)
    return _with_function(stored, asked, needs_signature) if asked or calls_function else stored


def _with_function(stored: StoredModel, asked: str | None, is_needed: bool) -> StoredModel:
    """Give a SavedModel that has no signature one that calls a saved function, if it has any."""
    meta, saved = stored.meta, stored.saved
    assert meta is not None and saved is not None
    traces = saved_functions.find(meta)
    calls = [name for name in traces if name.partition(":")[0] == saved_functions.CALL]
    names = traces if asked is not None or not calls else calls
    if (chosen := signature_choice.choose(names, asked, is_needed)) is None:
        return stored
    signature = Signature(*saved_functions.add_call(meta, traces[chosen], saved))
    notes = signature_choice.notes(traces, asked, chosen)
    return replace(stored, signature=signature, signatures={chosen: signature}, notes=notes)


def _choose(
    graphs: Sequence[MetaGraphDef],
    asked: str | None,
    needs_signature: bool,
    prefix: Path,
    assets: Path | None = None,
) -> StoredModel:
    """Choose a graph. Signatures outside the serving graph are named `tags:name`."""
    served = [graph for graph in graphs if "serve" in graph.meta_info_def.tags]
    main: Any = min(served, key=lambda graph: len(graph.meta_info_def.tags), default=None)
    if len(graphs) == 1:
        main = graphs[0]
    own = {} if main is None else _signatures(main)
    options = {name: (main, signature) for name, signature in own.items()}
    for graph in graphs:
        if graph is not main:
            tags = ",".join(sorted(graph.meta_info_def.tags))
            for name, signature in (_signatures(graph) or {"": Signature()}).items():
                options[f"{tags}:{name}"] = graph, signature
    names = options if asked is not None or main is None else own
    chosen = signature_choice.choose(names, asked, needs_signature or main is None)
    meta, signature = (main, Signature()) if chosen is None else options[chosen]
    found = {name: item for name, (graph, item) in options.items() if graph is meta}
    notes = signature_choice.notes(options, asked, chosen)
    others = [name for name in options if name not in found]
    saved = _saved(meta, prefix, assets)
    return StoredModel(meta.graph_def, signature, saved, found, notes, others, meta)


def _parse(path: Path, message: Any, what: str) -> Any:
    try:
        contents = path.read_bytes()
        if path.suffix.lower() == ".pbtxt":
            text_format.Parse(contents, message)
        else:
            message.ParseFromString(contents)
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from error
    except (DecodeError, text_format.ParseError, UnicodeError) as error:
        raise SourceError(
            f"{path} is not {what}, or it is truncated or corrupt. Save or download it again."
        ) from error
    if not contents:
        raise SourceError(f"{path} is empty (0 bytes). Save or download it again.")
    return message


def _signatures(meta: MetaGraphDef) -> dict[str, Signature]:
    return {
        name: Signature(_tensors(item.inputs), _tensors(item.outputs))
        for name, item in sorted(meta.signature_def.items())
        if not name.startswith("__")
    }


def _saved(meta: MetaGraphDef, prefix: Path, assets: Path | None) -> checkpoints.Checkpoint:
    starts, feed = [], {}
    if assets is not None:
        collections = meta.collection_def
        for key in {"saved_model_main_op", "legacy_init_op"} & set(collections):
            starts += collections[key].node_list.value
        if "__saved_model_init_op" in meta.signature_def:
            starts += _tensors(meta.signature_def["__saved_model_init_op"].outputs).values()
        packed = collections["saved_model_assets"].any_list.value
        for asset in (*meta.asset_file_def, *(AssetFileDef.FromString(p.value) for p in packed)):
            feed[tensor_name(asset.tensor_info.name)] = str(assets / Path(asset.filename).name)
    return checkpoints.Checkpoint(
        prefix=prefix,
        restore=node_name(meta.saver_def.restore_op_name),
        filename=tensor_name(meta.saver_def.filename_tensor_name),
        initialisers=[node_name(name) for name in starts],
        assets=feed,
    )


def _tensors(ports: Mapping[str, Any]) -> dict[str, str]:
    """Sort a signature's unordered ports by name, with `output_10` after `output_9`."""
    names = sorted(ports, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))
    return {name: tensor_name(ports[name].name) for name in names}
