"""The `onnx` target: the cleaned graph, of standard operators only."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from irconv.backends import conditions
from irconv.core.builder import value_names
from irconv.core.dtypes import BFLOAT16_OPSET
from irconv.core.errors import UnsupportedError
from irconv.core.graph import is_tensor, made_by
from irconv.core.host import privacy
from irconv.core.interfaces.target import BFLOAT16, Emitted, Place, Runner, Target
from irconv.core.onnx_io import runtime, saving
from irconv.core.ops import limits, schemas, support
from irconv.core.ports import Port, ports

FILE = "model.onnx"
CONDITIONS_KEY = "irconv.conditions"

# Module paths and class names, from which a later build finds the model's blocks.
_KEPT_NOTES = ("pkg.torch.onnx.class_hierarchy", "pkg.torch.onnx.name_scopes")
_TOKENIZER_KEY = re.compile(
    r"tokens|token_?ids?|(blank|bos|cls|end|eos|eot|mask|pad|sep|sos|start|unk)_?token",
    re.IGNORECASE,
)


class OnnxTarget(Target):
    """Writes `model.onnx`, and runs it in onnxruntime."""

    name = "onnx"
    dtypes = Target.dtypes | BFLOAT16
    layout = None
    checks_conditions = True

    def objection(self, node: ir.Node) -> support.Limit | None:
        if not onnx.defs.has(node.op_type, node.domain):
            return support.NO_ENTRY
        return limits.HALVES if _lacks_bfloat16(node) else None

    def emit(self, model: ir.Model, folder: Path, title: str) -> Emitted:
        if checks := conditions.checks(model):
            _guard(model, checks)
        _drop_notes(model)
        emitted = Emitted(*_name_ports(model))
        for node in model.graph:
            for value in node.outputs:
                emitted.locate(value, value.name)
        for name, value in model.graph.initializers.items():
            emitted.store(name, value)
        model.opset_imports.pop("com.microsoft", None)  # its operators are all decomposed
        saving.save(model, folder / FILE)
        return emitted

    def load(
        self,
        folder: Path,
        inputs: Sequence[str],
        outputs: Sequence[str],
        inner: Mapping[str, Place],
    ) -> Runner:
        session = runtime.Session(folder / FILE, extra_outputs=list(inner.values()))

        def run(arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
            results = session.run(
                [*outputs, *inner.values()], dict(zip(inputs, arrays, strict=True))
            )
            return results[: len(outputs)], dict(zip(inner, results[len(outputs) :], strict=True))

        return run

    def usage(self, folder: Path, emitted: Emitted) -> str:
        return f"session = onnxruntime.InferenceSession({str(folder / FILE)!r})"


def _lacks_bfloat16(node: ir.Node) -> bool:
    """Whether the node has a bfloat16 operand where ONNX allows none, as in Einsum and TopK."""
    places = [i for i, x in enumerate(node.inputs) if x and is_tensor(x) and x.dtype in BFLOAT16]
    if not places or node.graph is None:
        return False
    opset = max(node.graph.opset_imports.get("", 0), BFLOAT16_OPSET)
    schema = schemas.schema(node.op_type, opset, node.domain)
    formals = (schema.inputs[: index + 1][-1] for index in places if schema)
    return any("tensor(bfloat16)" not in formal.types for formal in formals)


def _guard(model: ir.Model, checks: Sequence[conditions.Check]) -> None:
    """Record the conditions, and make a run fail outside them.

    ONNX has no assertion. A Gather that is named after the condition gets an index out of range,
    and otherwise adds 0 to the shape that the first output is reshaped to.
    """
    graph, names = model.graph, value_names(model)
    model.metadata_props[CONDITIONS_KEY] = json.dumps([check.text for check in checks])

    def add(operator: str, *operands: Any, name: str | None = None, **settings: Any) -> ir.Value:
        inputs = [
            x if isinstance(x, ir.Value) else add("Constant", value=ir.tensor(np.int64(x)))
            for x in operands
        ]
        graph.append(node := ir.node(operator, inputs, settings, name=name))
        node.outputs[0].name = names.claim(f"conditions/{operator}")
        return node.outputs[0]

    if (index := next((i for i, y in enumerate(graph.outputs) if is_tensor(y)), None)) is None:
        raise UnsupportedError("Checking a condition needs an output of known rank.")
    output = graph.outputs[index]
    shape = add("Shape", output)
    for check in checks:
        holds = check.evaluate(lambda x, axis: add("Gather", add("Shape", x), axis), add)
        failed = add("Cast", add("Not", holds), to=ir.DataType.INT64)
        shape = add("Add", shape, add("Gather", [0], failed, name=check.message))
    guarded = graph.outputs[index] = add("Reshape", output, shape, allowzero=1)
    guarded.type, guarded.shape = output.type, output.shape


def _drop_notes(model: ir.Model) -> None:
    """Remove doc strings and node metadata, where exporters put stack traces with local paths.

    The model's own doc string and metadata stay, but for secrets and this machine's paths: authors
    keep labels and vocabularies there.
    """
    scrub = privacy.Scrubber(privacy.current_secrets())
    model.doc_string = model.doc_string and scrub(model.doc_string)
    model.graph.name = model.graph.name and scrub(model.graph.name)
    for key, text in list(model.metadata_props.items()):
        model.metadata_props[key] = privacy.WITHHELD if _is_credential(key, text) else scrub(text)
    for graph in model.graphs():
        values = [*graph.inputs, *graph.initializers.values()]
        values += [value for node in graph for value in node.outputs]
        for part in (graph, *graph, *values):
            part.doc_string = None
        for holder in (graph, *graph, *values):
            for key in [key for key in holder.metadata_props if key not in _KEPT_NOTES]:
                del holder.metadata_props[key]


def _is_credential(key: str, text: str) -> bool:
    """Whether metadata is a secret. Tokenizer keys such as `eos_token` only look like one."""
    return privacy.is_secret(key, text) and not _TOKENIZER_KEY.search(key)


def _name_ports(model: ir.Model) -> tuple[list[Port], list[Port]]:
    """Rename the inputs and outputs after their ports, and any inner value that clashes."""
    graph, (inputs, outputs) = model.graph, ports(model)
    wanted = dict(zip(graph.inputs, (port.name for port in inputs), strict=True))
    for index, (value, port) in enumerate(zip(graph.outputs, outputs, strict=True)):
        alias = made_by(value, "Identity")
        if alias and (x := alias.inputs[0]) and wanted.get(x) == port.name:  # an input, unchanged
            graph.outputs[index] = x
        else:
            taken = port.name in wanted.values()
            wanted[value] = value_names(model).claim(port.name) if taken else port.name
            outputs[index] = dataclasses.replace(port, name=wanted[value])
    for name, value in ir.convenience.create_value_mapping(graph).items():
        if name in wanted.values():
            value.name = value_names(model).claim(name)
    for value, name in wanted.items():
        value.name = name
    for value, port in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        if value.shape is not None and port.shape is not None:  # use the source's size names
            pairs = zip(port.shape, value.shape, strict=True)
            value.shape = ir.Shape([dim if word is None else word for word, dim in pairs])
    return inputs, outputs


TARGET = OnnxTarget()
