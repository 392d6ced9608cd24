"""A TFLite file as a source."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema

from irconv.core.errors import SourceError
from irconv.core.names import Namespace
from irconv.core.source import Reading, Source
from irconv.frontends.tensorflow import conversion, safety
from irconv.frontends.tensorflow.body import NodeDef, brief, short

_FLOATS = (schema.TensorType.FLOAT16, schema.TensorType.FLOAT32, schema.TensorType.FLOAT64)


class TfLiteFile(Source):
    def __init__(self, path: Path, reading: Reading) -> None:
        self._path, self._reading = path, reading
        try:
            contents = path.read_bytes()
            with warnings.catch_warnings(action="ignore"):  # that it moves to another package
                # It verifies the file. Without delegates it is silent, and keeps to float32.
                resolver = tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
                self._interpreter = tf.lite.Interpreter(
                    model_content=contents, experimental_op_resolver_type=resolver
                )
        except (OSError, ValueError) as error:
            raise SourceError(f"{path} is truncated, corrupt or too new: {brief(error)}") from error
        self._model = schema.ModelT.InitFromPackedBuf(contents)
        self._graph = self._model.subgraphs[0]
        if not reading.trust:
            custom = [
                code.customCode.decode() for code in self._model.operatorCodes if code.customCode
            ]
            safety.refuse_untrusted(NodeDef(name=c, op=c.removeprefix("Flex")) for c in custom)

    @functools.cached_property
    def _names(self) -> list[str]:
        return [(tensor.name or b"").decode() for tensor in self._graph.tensors]

    def _ports(self, side: str) -> dict[str, int]:
        """Tensors by name: the signature's, where there is one."""
        signatures = [item for item in self._model.signatureDefs or () if not item.subgraphIndex]
        served = {p.tensorIndex: p.name.decode() for s in signatures for p in getattr(s, side)}
        indices = map(int, getattr(self._graph, side))
        return {served.get(index, short(self._names[index])): index for index in indices}

    def lower(self) -> ir.Model:
        inputs, outputs = self._ports("inputs"), self._ports("outputs")
        # Ending at these tensors already leaves out the operators after them that tf2onnx lacks.
        inner = {short(name): index for index, name in enumerate(self._names)} | outputs
        if (asked := self._reading.output_tensors) and all(name in inner for name in asked):
            outputs = {name: inner[name] for name in asked}
        with warnings.catch_warnings(action="ignore"):
            model = conversion.through_tf2onnx(
                (),
                tf_graph=None,
                tflite_path=str(self._path),
                input_names=[self._names[index] for index in inputs.values()],
                output_names=[self._names[index] for index in outputs.values()],
            )
        taken = Namespace()
        for node in model.graph:  # one that was fused has the names of all its parts
            node.name = taken.claim(str(node.name).partition(";")[0])
        conversion.name_ports(model, list(inputs), list(outputs))
        return model

    def run(
        self, feed: Mapping[str, np.ndarray], outputs: Sequence[str]
    ) -> list[np.ndarray] | None:
        given, results, running = self._ports("inputs"), self._ports("outputs"), self._interpreter
        if set(feed) != set(given) or not set(outputs) <= set(results) or self._is_hybrid():
            return None
        try:
            for name, contents in feed.items():
                running.resize_tensor_input(given[name], contents.shape)
            running.allocate_tensors()
            for name, contents in feed.items():
                running.set_tensor(given[name], contents)
            running.invoke()
        except (
            RuntimeError,
            ValueError,
        ):  # an operator that it lacks, or a size that it cannot take
            return None
        return [running.get_tensor(results[name]) for name in outputs]

    def _is_hybrid(self) -> bool:
        """With int8 weights on floats, the interpreter also rounds the floats, as it sees fit."""
        for operator in self._graph.operators or ():
            read = [self._graph.tensors[index] for index in operator.inputs if index >= 0]
            if any(t.type in _FLOATS for t in read) and any(map(_is_quantised, read)):
                return True
        return False

    def weights(self) -> dict[str, np.ndarray]:
        found = {}
        for index, tensor in enumerate(self._graph.tensors):
            is_stored = self._model.buffers[tensor.buffer].data is not None
            if is_stored and (tensor.type in _FLOATS or _is_quantised(tensor)):
                found[short(self._names[index])] = self._interpreter.get_tensor(index)
        return {name: contents for name, contents in found.items() if contents.ndim}


def _is_quantised(tensor: Any) -> bool:
    return tensor.quantization is not None and tensor.quantization.scale is not None
