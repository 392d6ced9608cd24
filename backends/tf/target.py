"""Writes and loads the file of the `tf` target."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.backends import conditions, file_size
from irconv.backends.tf import graph_file
from irconv.backends.tf.conditions import asserted
from irconv.backends.tf.graph import TABLE, Graph, known_shape, tf
from irconv.core.graph import dtype, subgraphs
from irconv.core.interfaces.target import BFLOAT16, Emitted, Place, Runner, Target
from irconv.core.ports import Port, ports

FILE = "model.pb"


class TensorFlowTarget(Target):
    """Writes `model.pb`, and runs it in a TensorFlow session."""

    name = "tf"
    dtypes = Target.dtypes | BFLOAT16
    layout = "last"
    table = TABLE
    checks_conditions = True
    extra = "tensorflow"
    build_modules = run_modules = ("tensorflow",)

    def check_size(self, model: ir.Model) -> None:
        file_size.refuse_past_limit(model)

    def emit(self, model: ir.Model, folder: Path, title: str) -> Emitted:
        with _plain_control_flow(model):
            graph, emitted, weights = _build(model, _allowed, defers_weights=True)
        graph_file.save(graph, weights, folder / FILE)
        return emitted

    def load(
        self,
        folder: Path,
        inputs: Sequence[str],
        outputs: Sequence[str],
        inner: Mapping[str, Place],
    ) -> Runner:
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(
                tf.compat.v1.GraphDef.FromString((folder / FILE).read_bytes()), name=""
            )
        session = tf.compat.v1.Session(graph=graph)

        def run(arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
            results, seen = session.run(
                [list(outputs), dict(inner)], dict(zip(inputs, arrays, strict=True))
            )
            return list(map(np.asarray, results)), {key: np.asarray(x) for key, x in seen.items()}

        return run

    def usage(self, folder: Path, emitted: Emitted) -> str:
        read = f"Path({str(folder / FILE)!r}).read_bytes()"
        return f'tf.import_graph_def(tf.compat.v1.GraphDef.FromString({read}), name="")'


def frozen_graph(model: ir.Model, spelling: Callable[[str], str]) -> tuple[Any, Emitted]:
    """The model as a `tf.Graph`. The ports' names are those of its tensors."""
    return _build(model, spelling, defers_weights=False)[:2]


def _build(
    model: ir.Model, spelling: Callable[[str], str], defers_weights: bool
) -> tuple[Any, Emitted, dict[str, ir.Value]]:
    file_size.refuse_past_limit(model)  # again, as the passes may have widened or unpacked weights
    with tf.Graph().as_default() as graph:
        inputs, outputs = (
            [_reserved(graph, port, spelling) for port in side] for side in ports(model)
        )
        emitted = Emitted(inputs, outputs)
        placeholders = {
            value: tf.compat.v1.placeholder(dtype(value), known_shape(value), _exactly(port))
            for value, port in zip(model.graph.inputs, emitted.inputs, strict=True)
        }
        checks = conditions.checks(model)
        given = asserted(checks, placeholders) if checks else placeholders
        g = Graph(given, defers_weights=defers_weights)
        results = g.add(model.graph)
        for tensor, port in zip(results, emitted.outputs, strict=True):
            tf.identity(tensor, _exactly(port))
    for value, tensor in g.tensors.items():
        if value not in placeholders:
            emitted.locate(value, tensor.name)
    for name, weight in g.constants.items():
        emitted.store(name, weight)
    return graph, emitted, g.constants


def _allowed(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_./-]", "_", name).lstrip("_/-").rstrip("/") or "tensor"


def _reserved(graph: Any, port: Port, spelling: Callable[[str], str]) -> Port:
    """Rename the port to a tensor name that TensorFlow will give to no other node."""
    name = graph.unique_name(spelling(port.name.removesuffix(":0")))
    return dataclasses.replace(port, name=f"{name}:0")


def _exactly(port: Port) -> str:
    """The port's node name with a trailing slash, which makes TensorFlow use it unchanged."""
    return f"{port.name.removesuffix(':0')}/"


@contextlib.contextmanager
def _plain_control_flow(model: ir.Model) -> Iterator[None]:
    """Use Switch and Merge nodes, which need no function library. The flag is process-wide."""
    was_on = any(map(subgraphs, model.graph)) and tf.compat.v1.control_flow_v2_enabled()
    if was_on:
        tf.compat.v1.disable_control_flow_v2()
    try:
        yield
    finally:
        if was_on:
            tf.compat.v1.enable_control_flow_v2()
