"""Checks a model's opset, and each standard node against its operator's schema."""

from __future__ import annotations

import functools

import onnx
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message

from irconv.core.errors import SourceError
from irconv.core.ops import schemas
from irconv.frontends.onnx.structure import all_bodies, bodies, describe, outer_bodies

OLDEST_OPSET = 7
# Models had these before the standard did, with the same meaning: the opset that adopted each.
_ADOPTED = {"LayerNormalization": 17, "ThresholdedRelu": 10}
_COUNTS = ("blocksize", "group", "num_groups")


_REDUCTIONS = "none add mul max min mean"
# The values that some opset allows for an attribute. The schemas list them only in prose.
_WORDS = {
    "auto_pad": "NOTSET SAME_UPPER SAME_LOWER VALID",
    "nearest_mode": "round_prefer_floor round_prefer_ceil floor ceil",
    "keep_aspect_ratio_policy": "stretch not_larger not_smaller",
    "BitShift.direction": "LEFT RIGHT",
    "direction": "forward reverse bidirectional",
    "DepthToSpace.mode": "DCR CRD",
    "Gelu.approximate": "none tanh",
    "GridSample.mode": "nearest linear cubic bilinear bicubic",
    "GridSample.padding_mode": "zeros border reflection",
    "Pad.mode": "constant reflect edge wrap",
    "Resize.mode": "nearest linear cubic",
    "Resize.coordinate_transformation_mode": (
        "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric "
        "tf_half_pixel_for_nn tf_crop_and_resize"
    ),
    "RoiAlign.mode": "avg max",
    "RoiAlign.coordinate_transformation_mode": "half_pixel output_half_pixel",
    "ScatterElements.reduction": _REDUCTIONS,
    "ScatterND.reduction": _REDUCTIONS,
}
_DTYPES = onnx.helper.get_all_tensor_dtypes()


def check_text(message: Message) -> None:
    """Refuse names that are not UTF-8, which protobuf hands over as bytes."""
    for name, is_repeated in _fields_with_text(message.DESCRIPTOR):
        if is_repeated or message.HasField(name):
            held = getattr(message, name)
            for item in held if is_repeated else [held]:
                if isinstance(item, Message):
                    check_text(item)
                elif isinstance(item, bytes) and name == "doc_string":
                    message.ClearField(name)
                elif isinstance(item, bytes):
                    raise SourceError(f"It is corrupt: the {name} {item!r} is not UTF-8.")


@functools.cache
def _fields_with_text(descriptor: Descriptor) -> list[tuple[str, bool]]:
    fields = (f for f in descriptor.fields if f.type in (f.TYPE_STRING, f.TYPE_MESSAGE))
    return [(field.name, field.is_repeated) for field in fields]


def check_header(model: onnx.ModelProto) -> None:
    """Check the opset and the inputs, and normalise the domain and the IR version."""
    if not model.HasField("graph") or not model.graph.output:
        raise SourceError("It has no graph with outputs: it is incomplete, or not an ONNX model.")
    if not model.opset_import:
        raise SourceError("It states no opset: it is truncated, or older than irconv reads.")
    model.ir_version = min(model.ir_version, onnx.IR_VERSION)
    for item in (*model.opset_import, *(i for f in model.functions for i in f.opset_import)):
        if item.domain == "ai.onnx":
            item.domain = ""
    opset, newest = _opset(model), onnx.defs.onnx_opset_version()
    if opset < OLDEST_OPSET:
        raise SourceError(
            f"Its opset is {opset}, and irconv reads {OLDEST_OPSET} to {newest}.\n"
            "Export it again, or lift it with onnx.version_converter."
        )
    if opset > newest:
        raise SourceError(
            f"Its opset is {opset}, and the installed onnx knows up to {newest}.\n"
            "Upgrade onnx, or export at an older opset."
        )
    for value in model.graph.input:
        if not value.name:
            raise SourceError("One of its inputs has no name.")
        if value.type.tensor_type.elem_type not in onnx.TensorProto.DataType.values():
            raise SourceError(f"The input {value.name!r} has a dtype that onnx does not know.")
        if value.type.HasField("tensor_type") and not value.type.tensor_type.elem_type:
            value.type.tensor_type.ClearField("elem_type")  # 0 says no more than its absence


def _opset(model: onnx.ModelProto | onnx.FunctionProto) -> int:
    stated = (item.version for item in model.opset_import if not item.domain)
    return max(stated, default=onnx.defs.onnx_opset_version())


def check_nodes(model: onnx.ModelProto) -> None:
    """Check standard nodes. Unknown operators are left for the target to refuse together."""
    for body in all_bodies(model):
        for node in body.node:
            if node.domain == "ai.onnx":
                node.domain = ""
            if not any(node.output):
                raise SourceError(f"The node {describe(node)} has no output.")
    for top in outer_bodies(model):
        opset = _opset(top if isinstance(top, onnx.FunctionProto) else model)
        for node in (node for body in bodies(top) for node in body.node):
            if node.domain or not onnx.defs.has(node.op_type):
                continue
            if problem := _problem(node, opset):
                raise SourceError(f"The node {describe(node)} is invalid: {problem}.")


def _problem(node: onnx.NodeProto, opset: int) -> str | None:
    """onnx's own check of a node would also want its subgraphs sorted and self-contained."""
    if (schema := schemas.schema(node.op_type, max(opset, _ADOPTED.get(node.op_type, 0)))) is None:
        return f"opset {opset} does not have this operator yet"
    for side, names, formals, least, most in (
        ("input", node.input, schema.inputs, schema.min_input, schema.max_input),
        ("output", node.output, schema.outputs, schema.min_output, schema.max_output),
    ):
        if not least <= len(names) <= most:
            bound = f"at least {least}" if len(names) < least else f"at most {most}"
            return f"got {len(names)} {side}s, expected {bound}"
        for name, formal in zip(names, formals, strict=False):
            if not name and formal.option == onnx.defs.OpSchema.FormalParameterOption.Single:
                return f"its {side} {formal.name} is missing"
    given, known = {item.name: item for item in node.attribute}, schema.attributes
    for name, item in given.items():
        if name not in known:
            if not name.startswith("__"):  # ONNX leaves these to tools
                return f"at opset {opset} it has no attribute {name!r}"
            node.attribute.remove(item)
        elif item.type != (wanted := int(known[name].type)):  # type: ignore[call-overload]
            return f"its attribute {name!r} must be of type {item.AttributeType.Name(wanted)}"
        elif item.s.decode(errors="ignore").encode() != item.s and node.op_type != "Constant":
            return f"its attribute {name!r} is not text"
        elif not item.ref_attr_name and (problem := _problem_of_choice(node.op_type, item)):
            return problem
    if problem := _problem_of_subgraphs(node):
        return problem
    missing = [name for name, item in known.items() if item.required and name not in given]
    return f"its attribute {missing[0]!r} is missing" if missing else _problem_of_values(given)


def _problem_of_choice(operator: str, item: onnx.AttributeProto) -> str | None:
    if item.name in ("to", "dtype", "output_datatype") and item.i not in _DTYPES:
        return f"its {item.name} is {item.i}, which is not a dtype"
    words = (_WORDS.get(f"{operator}.{item.name}") or _WORDS.get(item.name, "")).split()
    is_default = item.name == "auto_pad" and not item.s  # some exporters write it so
    if words and (word := item.s.decode()) not in words and not is_default:
        return f"its {item.name} is {word!r}, expected one of {', '.join(words)}"
    return None


def _problem_of_subgraphs(node: onnx.NodeProto) -> str | None:
    is_loop = node.op_type == "Loop"  # whose body also gives the condition
    graphs = (item for item in node.attribute if item.type == item.GRAPH)
    for body in (item.g for item in graphs if not item.ref_attr_name):
        if len(body.output) != (wanted := len(node.output) + is_loop):
            return f"its subgraph has {len(body.output)} outputs, expected {wanted}"
        if is_loop and len(body.input) < (wanted := len(node.input)):
            return f"its subgraph has {len(body.input)} inputs, expected {wanted}"
    return None


def _problem_of_values(given: dict[str, onnx.AttributeProto]) -> str | None:
    """Values that the schemas let through, but that mean nothing in any operator."""
    settled = {name: item for name, item in given.items() if not item.ref_attr_name}
    lists = {name: list(item.ints) for name, item in settled.items() if item.ints}
    if sorted(perm := lists.get("perm", [])) != list(range(len(perm))):
        return f"{perm} is not a permutation"
    window = {
        name: lists[name] for name in ("kernel_shape", "strides", "dilations") if name in lists
    }
    counts = {name: [settled[name].i] for name in _COUNTS if name in settled}
    for name, numbers in (window | counts).items():
        if min(numbers) < 1:
            return f"its {name} must be positive"
    ranks = {len(numbers) for numbers in window.values()}
    if len(ranks | ({len(lists["pads"]) / 2} if "pads" in lists else set())) > 1:
        return "its kernel_shape, strides, dilations and pads differ in their number of axes"
    return None
