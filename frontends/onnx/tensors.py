"""Checks stored tensors, makes sparse ones dense, and finds external data in the model's folder."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, MutableMapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from irconv.core.errors import SourceError
from irconv.frontends.onnx.stored import DataFile, StoredTensor
from irconv.frontends.onnx.structure import SPARE_BYTES, all_bodies

MOST_SPARSE = 2**28  # elements of all sparse weights, once dense
SPARE_SPARSE = 2**25  # of those, beyond 100 for each byte of their values
_TYPED_FIELDS = [f"{x}_data" for x in ("float", "double", "int32", "int64", "uint64", "string")]


def check_and_densify(model: onnx.ModelProto, unread: Collection[str]) -> None:
    """Check all weights but those in `unread`, and convert sparse ones in place."""
    _check_sparse_sizes(model)
    for index, body in enumerate(all_bodies(model)):
        if isinstance(body, onnx.GraphProto):
            body.initializer.extend(map(_dense, body.sparse_initializer))
            body.ClearField("sparse_initializer")
            for tensor in body.initializer:
                _check(tensor, tensor.name, unread=index == 0 and tensor.name in unread)
        for node in body.node:
            for item in node.attribute:
                if node.op_type == "Constant" and item.HasField("sparse_tensor"):
                    item.CopyFrom(onnx.helper.make_attribute("value", _dense(item.sparse_tensor)))
                if item.HasField("t") or (item.type == item.TENSOR and not item.ref_attr_name):
                    _check(item.t, next(iter(node.output), ""))


def _check(tensor: onnx.TensorProto, name: str, unread: bool = False) -> None:
    known = tensor.data_type in onnx.helper.get_all_tensor_dtypes()
    if not known or min(tensor.dims, default=0) < 0:
        raise SourceError(f"The weight {name!r} has no valid dtype and shape.")
    if unread or tensor.data_location == onnx.TensorProto.EXTERNAL:
        return
    own = onnx.helper.tensor_dtype_to_field(tensor.data_type)
    stray = [field for field in _TYPED_FIELDS if field != own and getattr(tensor, field)]
    if stray and not tensor.HasField("raw_data"):
        raise SourceError(f"The weight {name!r} is corrupt: its dtype does not fit {stray[0]}.")
    try:
        numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise SourceError(
            f"The weight {name!r} is corrupt: its data does not fit its shape {list(tensor.dims)}."
        ) from error


def _check_sparse_sizes(model: onnx.ModelProto) -> None:
    found: list[onnx.SparseTensorProto] = []
    for body in all_bodies(model):
        found += getattr(body, "sparse_initializer", ())
        settings = (item for node in body.node for item in node.attribute)
        found += [item.sparse_tensor for item in settings if item.HasField("sparse_tensor")]
    sizes = [abs(math.prod(sparse.dims)) for sparse in found]
    most = min(MOST_SPARSE, SPARE_SPARSE + 100 * sum(item.values.ByteSize() for item in found))
    if sum(sizes) > most:
        name = found[sizes.index(max(sizes))].values.name
        raise SourceError(
            f"The sparse weight {name!r} and the others have {sum(sizes):,} elements once dense, "
            f"past the limit of {most:,}."
        )


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name, shape = sparse.values.name, tuple(sparse.dims)
    if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
        raise SourceError(f"The sparse weight {name!r} is in external data. Store it in the model.")
    try:
        values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
        dense = np.zeros(shape, values.dtype)
        places = tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, shape)
        dense.flat[np.ravel_multi_index(places, shape)] = values.reshape(len(indices))
    except (ValueError, TypeError, KeyError) as error:
        raise SourceError(f"The sparse weight {name!r} is corrupt: {error}") from error
    return numpy_helper.from_array(dense, name)


def attach_external(model: ir.Model, source: Path | None) -> list[Path]:
    """Point each external tensor at its file, which stays unread. Give the files."""
    files: list[Path] = []
    sizes = []

    def bound(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        files.append(_file(tensor, source))
        sizes.append(tensor.nbytes)
        return _bound(tensor, files[-1])

    def visit_graph(graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = bound(value.const_value)
        for node in graph:
            visit_attributes(node.attributes)

    def visit_attributes(attributes: MutableMapping[str, ir.Attr]) -> None:
        for name, item in list(attributes.items()):
            if item.value is None:  # the function's caller gives it
                continue
            if item.type == ir.AttributeType.TENSOR:
                attributes[name] = ir.AttrTensor(name, bound(item.value))
            elif item.type == ir.AttributeType.TENSORS:
                attributes[name] = ir.AttrTensors(name, [*map(bound, item.value)])
            elif item.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
                for graph in item.value if item.type == ir.AttributeType.GRAPHS else [item.value]:
                    visit_graph(graph)

    visit_graph(model.graph)
    for function in model.functions.values():
        visit_graph(function.graph)
        visit_attributes(function.attributes)  # their defaults
    total = sum(sizes)
    files = list(dict.fromkeys(files))
    if total > (most := SPARE_BYTES + 8 * sum(path.stat().st_size for path in files)):
        raise SourceError(
            f"Its weights overlap in their external data. Apart, they take {total:,} bytes, "
            f"past the limit of {most:,}."
        )
    return files


def _file(tensor: ir.ExternalTensor, source: Path | None) -> Path:
    location = os.fspath(tensor.location)
    if source is None:
        raise SourceError(f"The model's weights are in {location!r}. Give the model's path.")
    path, homes = source.parent / location, (source.parent.resolve(), source.resolve().parent)
    # A download cache links the model and its data alike to blobs in one other folder.
    inside = any(path.resolve().is_relative_to(home) for home in homes)
    if Path(location).is_absolute() or ".." in Path(location).parts or not inside:
        raise SourceError(
            f"The weight {tensor.name!r} is in {location!r}, which is outside the model's folder.\n"
            "irconv reads external data only from that folder."
        )
    return path


def _bound(tensor: ir.ExternalTensor, path: Path) -> ir.TensorProtocol:
    if not path.is_file():
        raise SourceError(f"Its weights are in {path}, which is missing. Copy that file too.")
    if not os.access(path, os.R_OK):
        raise SourceError(f"Its weights are in {path}, which you have no permission to read.")
    if path.stat().st_nlink > 1:
        raise SourceError(f"{path} is a hard link, which onnx does not read. Make it a copy.")
    start, size = tensor.offset or 0, path.stat().st_size
    if start < 0 or tensor.length not in (None, tensor.nbytes):
        raise SourceError(f"The weight {tensor.name!r} is corrupt: its length and shape disagree.")
    if start + tensor.nbytes > size:
        raise SourceError(
            f"{path} is too short: it has {size} bytes, and {tensor.name!r} ends at "
            f"{start + tensor.nbytes}.\nIt is truncated, or a Git LFS pointer. Fetch it again."
        )
    return StoredTensor(DataFile(path), tensor, start)
