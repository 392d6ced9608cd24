"""The ONNX files that verification writes for itself, and reads again.

Large weights of an ONNX source stay in the source's file, and the others go to a scratch file.
ONNX finds all external data from one folder, so these files name theirs from the root.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from irconv.core.errors import SetupError
from irconv.core.graph import OPSET, walk
from irconv.core.ops import schemas
from irconv.frontends.onnx.stored import StoredTensor

ROOT = Path("/")
LARGEST_INLINE = 4096  # bytes; shape inference cannot read a constant from another file
LARGEST_COPIED = 2**18  # bytes


def load(path: Path) -> ir.Model:
    """Read a file that `save` wrote. Its weights last as long as that file."""
    model = ir.load(path)
    ir.external_data.set_base_dir(model.graph, ROOT)
    return model


def save(model: ir.Model, path: Path, names: Sequence[str]) -> None:
    """Write the model so that it also returns the named tensors, and leave it as it was."""
    graph, opsets, version = model.graph, dict(model.opset_imports), model.ir_version
    count, wanted = len(graph.outputs), set(names) - {value.name for value in graph.outputs}
    try:
        graph.outputs.extend(v for node in graph for v in node.outputs if v.name in wanted)
        model.opset_imports[""] = _oldest_equal_opset(model)
        needed = onnx.helper.make_opsetid("", model.opset_imports[""])
        model.ir_version = max(10, onnx.helper.find_min_ir_version_for([needed], True))
        with _weights_outside(model, path.with_name(f"{path.name}.data")):
            ir.save(model, path)
    except OSError as error:
        raise SetupError(
            f"Verification cannot write a copy of the model to {path.parent}: {error.strerror}.\n"
            "Set TMPDIR to a folder with room for it."
        ) from error
    finally:
        while len(graph.outputs) > count:
            graph.outputs.pop()
        model.opset_imports.clear()
        model.opset_imports.update(opsets)
        model.ir_version = version


def _oldest_equal_opset(model: ir.Model) -> int:
    """onnxruntime lags behind onnx, so a new opset is stated only where an operator needs it."""
    stated = model.opset_imports.get("", OPSET)
    found = (schemas.schema(node.op_type, stated) for node in walk(model.graph) if not node.domain)
    return max([min(stated, OPSET), *(schema.since_version for schema in found if schema)])


@contextlib.contextmanager
def _weights_outside(model: ir.Model, data: Path) -> Iterator[None]:
    """Within the block, all but the small weights are external tensors."""
    own = {x: x.const_value for graph in model.graphs() for x in graph.initializers.values()}
    held = {x: y for x, y in own.items() if y is not None and y.dtype != ir.DataType.STRING}
    copied = {}
    try:
        for value, tensor in held.items():
            if tensor.nbytes <= LARGEST_INLINE:
                if isinstance(tensor, ir.ExternalTensor):
                    value.const_value = ir.external_data.convert_tensors_from_external([tensor])[0]
            elif (external := _in_place(tensor)) is not None:
                value.const_value = external
            else:
                copied[value] = tensor
        location = data.resolve().relative_to(ROOT)
        written = ir.external_data.convert_tensors_to_external([*copied.values()], ROOT, location)
        for value, external in zip(copied, written, strict=True):
            value.const_value = external
        yield
    finally:
        for value, original in own.items():
            value.const_value = original


def _in_place(tensor: ir.TensorProtocol) -> ir.ExternalTensor | None:
    """The tensor as a reference into the source's file, if that saves a large copy."""
    if not isinstance(tensor, StoredTensor) or tensor.nbytes <= LARGEST_COPIED:
        return None
    if not tensor.file.is_shareable():
        return None
    place = tensor.file.path.relative_to(ROOT), tensor.offset, tensor.nbytes
    return ir.ExternalTensor(*place, tensor.dtype, shape=tensor.shape, name=tensor.name or "")
