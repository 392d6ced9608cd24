"""A TFLite file as a source."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.errors import SourceError
from irconv.core.interfaces.source import Reading, Source
from irconv.core.names import Namespace
from irconv.core.specs import InputSpec, fixed_contents, parse_input
from irconv.frontends.tensorflow.body import SHAPE_LIKE, first_cause, short, unique_name
from irconv.frontends.tensorflow.formats import signature_choice
from irconv.frontends.tensorflow.graph import safety
from irconv.frontends.tensorflow.tflite import flatbuffer, litert
from irconv.frontends.tensorflow.tflite.flatbuffer import indices
from irconv.frontends.tensorflow.to_onnx import conversion, translator

_HYBRID = (
    "The model computes in float32 with the file's quantised weights, and so did LiteRT when it "
    "was compared. On a device, LiteRT may also round the inputs of those layers to 8 bits."
)
_RESET = (
    "Each call starts the LSTMs from zeros, as the model that the file was made from does. LiteRT "
    "does so only after reset_all_variables()."
)
_CONVOLUTIONS = ("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D")


class TfLiteFile(Source):
    """One signature of a TFLite file, cut to the ports that were asked for."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self._reading = reading
        try:
            litert.load(contents := path.read_bytes())
            self._model = flatbuffer.read(contents)
        except (OSError, ValueError) as error:
            raise SourceError(
                f"{path} is truncated, corrupt or too new: {first_cause(error)}"
            ) from error
        self._signatures = {
            (item.signatureKey or b"").decode(errors="replace"): item
            for item in self._model.signatureDefs or ()
        }

    @functools.cached_property
    def _signature(self) -> Any:
        chosen = signature_choice.choose(self._signatures, self._reading.signature)
        self.notes = signature_choice.notes(self._signatures, self._reading.signature, chosen)
        return None if chosen is None else self._signatures[chosen]

    @property
    def _start(self) -> int:
        return self._signature.subgraphIndex if self._signature else 0

    def _own_ports(self, side: str) -> dict[str, int]:
        """Map port names to tensor indices. A signature's names are preferred."""
        graph, served = self._model.subgraphs[self._start], getattr(self._signature, side, None)
        found: dict[str, int] = {}
        for index in indices(getattr(graph, side)):
            names = [port.name.decode() for port in served or () if port.tensorIndex == index]
            for name in names or [unique_name(short(graph.tensors[index].name), found)]:
                found[name] = index
        return found

    @functools.cached_property
    def _ports(self) -> tuple[dict[str, int], dict[str, int], list[InputSpec]]:
        """The inputs and outputs after the cut, and the parsed --input flags."""
        reading, graph = self._reading, self._model.subgraphs[self._start]
        inputs, outputs = self._own_ports("inputs"), self._own_ports("outputs")
        inner = {short(tensor.name): index for index, tensor in enumerate(graph.tensors)}
        known = inner | outputs | inputs
        if reading.output_tensors and set(reading.output_tensors) <= set(known):
            outputs = {name: (known | outputs)[name] for name in reading.output_tensors}
        # The driver reports the names that the file lacks.
        texts = [t for t in reading.inputs if any(f"{t}:".startswith(f"{n}:") for n in known)]
        asked = [parse_input(text, known) for text in texts]
        for name in (*(spec.name for spec in asked), *reading.fix):
            if name in known and known[name] not in inputs.values():
                inputs[name] = known[name]
        return inputs, conversion.rename_clashes(outputs, inputs), asked

    def _extract(self) -> Any:
        inputs, outputs, _ = self._ports
        ends = list(dict.fromkeys(outputs.values()))
        model = flatbuffer.extract(self._model, self._start, list(inputs.values()), ends)
        taken: set[str] = set()
        for tensor in (tensor for graph in model.subgraphs for tensor in graph.tensors):
            flatbuffer.check_readable(tensor)
            flatbuffer.check_dtype(tensor)
            tensor.name = unique_name(tensor.name, taken)  # tf2onnx keys tensors by name
            taken.add(tensor.name)
        if not self._reading.trust:  # its custom operators run only if they are TensorFlow's
            safety.refuse_untrusted(flatbuffer.flex_nodes(model))
        return model

    def lower(self) -> ir.Model:
        (inputs, outputs, asked), model = self._ports, self._extract()
        codes = flatbuffer.operator_names(model)
        tensors = self._model.subgraphs[self._start].tensors
        if any(_overrules(x, tensors[inputs[x.name]]) for x in asked if x.name in inputs):
            _forget_sizes(model, codes)
        if any(flatbuffer.hybrid_weights(model)) and _HYBRID not in self.notes:
            self.notes = [*self.notes, _HYBRID]
        for graph, operator in flatbuffer.fused_lstms(model):
            flatbuffer.spell_absent_inputs(graph, operator)
            self.notes = list(dict.fromkeys([*self.notes, _RESET]))
        contents = flatbuffer.pack(model)
        result = conversion.through_tf2onnx(
            lambda: translator.read_tflite(contents, codes), (), is_tflite=True
        )
        if flatbuffer.has_int16(model):  # no operator that tf2onnx writes changed before then
            result.opset_imports[""], result.ir_version = 21, max(result.ir_version, 10)
        taken = Namespace()
        for node in result.graph:  # one that was fused has the names of all its parts
            node.name = taken.claim(str(node.name).partition(";")[0])
        ends = dict(zip(dict.fromkeys(outputs.values()), result.graph.outputs, strict=True))
        result.graph.outputs.clear()
        for index in outputs.values():
            if (value := ends[index]).is_graph_output() or value.is_graph_input():
                result.graph.append(copy := ir.node("Identity", [value]))
                copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
                value = copy.outputs[0]
            result.graph.outputs.append(value)
        conversion.name_ports(result, list(inputs), list(outputs))
        return result

    @functools.cached_property
    def _runner(self) -> litert.Runner:
        return litert.Runner(self._extract())

    def run(
        self, feed: Mapping[str, np.ndarray], outputs: Sequence[str]
    ) -> list[np.ndarray] | None:
        given, results, _ = self._ports
        if not set(feed) <= set(given) or not set(outputs) <= set(results):
            return None
        tensors = self._model.subgraphs[self._start].tensors
        arrays = [feed[n] if n in feed else self._unfed(n, tensors[i]) for n, i in given.items()]
        if (found := self._runner.run(arrays)) is None:
            return None
        ends = dict(zip(dict.fromkeys(results.values()), found, strict=True))
        return [ends[results[name]] for name in outputs]

    def _unfed(self, name: str, tensor: Any) -> np.ndarray:
        """The value from --fix, or zeros for an input that the outputs do not read."""
        dtype = flatbuffer.dtype(tensor) or np.dtype(np.float32)
        if name not in self._reading.fix:
            return np.zeros(tensor.shape, dtype)
        shape = ir.Shape([None if size < 0 else size for size in _sizes(tensor)])
        port = ir.Value(name=name, type=ir.TensorType(ir.DataType.from_numpy(dtype)), shape=shape)
        return fixed_contents(self._reading.fix[name], port)

    def weights(self) -> dict[str, np.ndarray]:
        """The weights of every signature, or only of the one that --signature names."""
        model, codes = self._model, flatbuffer.operator_names(self._model)
        graphs = model.subgraphs
        if self._reading.signature is not None:
            order = flatbuffer.reachable(model, self._start, graphs[self._start].operators)
            graphs = [graphs[index] for index in order]
        found: dict[str, np.ndarray] = {}
        seen = set()
        for graph in graphs:
            gathers = (item for item in graph.operators if "GATHER" in codes[item.opcodeIndex])
            tables = {int(item.inputs[0]) for item in gathers}
            for index, tensor in enumerate(graph.tensors):
                flatbuffer.check_readable(tensor)
                key = tensor.name, tensor.buffer
                if key in seen or not flatbuffer.is_stored(model, tensor):
                    continue
                seen.add(key)
                if index in tables or _is_weight(tensor):
                    name = unique_name(short(tensor.name), found)
                    found[name] = flatbuffer.contents_of(model, tensor)
                    if tensor.quantization is not None:
                        scale, zero = flatbuffer.scales_of(tensor)
                        found[unique_name(f"{name}/scale", found)] = scale
                        found[unique_name(f"{name}/zero_point", found)] = zero
        return found


def _is_weight(tensor: Any) -> bool:
    if flatbuffer.is_float(tensor) or tensor.quantization is not None:
        return True
    dtype = flatbuffer.dtype(tensor)
    return dtype is not None and (dtype.itemsize < 4 or np.prod(tensor.shape) > SHAPE_LIKE)


def _sizes(tensor: Any) -> list[int]:
    return indices(tensor.shapeSignature) or tensor.shape


def _overrules(spec: InputSpec, tensor: Any) -> bool:
    """Whether --input changes a size that the file fixes, other than the batch."""
    pairs = zip((spec.shape or [])[1:], _sizes(tensor)[1:], strict=False)
    return any(own >= 0 and asked != own for asked, own in pairs)


def _forget_sizes(model: Any, codes: Sequence[str]) -> None:
    """Free the sizes of computed tensors, so that padding is not based on the old ones."""
    for graph in model.subgraphs:
        maps = {op.inputs[0] for op in graph.operators if codes[op.opcodeIndex] in _CONVOLUTIONS}
        for index, tensor in enumerate(graph.tensors):
            if not flatbuffer.is_stored(model, tensor) and len(tensor.shape) > 1:
                last = tensor.shape[-1] if index in maps else -1
                tensor.shapeSignature = [-1] * (len(tensor.shape) - 1) + [last]
