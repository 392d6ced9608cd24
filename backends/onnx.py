"""The `onnx` target: the cleaned graph, of standard operators only."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from irconv.core import runtime, saving, support
from irconv.core.builder import value_names
from irconv.core.graph import made_by
from irconv.core.ports import Port, ports
from irconv.core.target import Emitted, Place, Runner, Target

FILE = "model.onnx"


class OnnxTarget(Target):
    name = "onnx"
    layout = None

    def objection(self, node: ir.Node) -> support.Limit | None:
        return None if onnx.defs.has(node.op_type, node.domain) else support.NO_ENTRY

    def emit(self, model: ir.Model, folder: Path, title: str) -> Emitted:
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


def _name_ports(model: ir.Model) -> tuple[list[Port], list[Port]]:
    """Give the ports' values their names, and move any inner value out of the way."""
    graph, (inputs, outputs) = model.graph, ports(model)
    wanted = dict(zip(graph.inputs, (port.name for port in inputs), strict=True))
    for index, (value, port) in enumerate(zip(graph.outputs, outputs, strict=True)):
        alias = made_by(value, "Identity")
        if alias and (x := alias.inputs[0]) and wanted.get(x) == port.name:  # returned as it came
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
    return inputs, outputs


TARGET = OnnxTarget()
