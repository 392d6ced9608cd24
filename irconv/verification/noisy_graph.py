"""A copy of a graph that rounds in another way on each run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from irconv.core import families
from irconv.core.graph import kind
from irconv.core.names import Namespace
from irconv.verification.survey import APPROXIMATED, varying_values

RELATIVE = 2e-6  # several times what the order of a long float32 sum changes
HALF_RELATIVE = 1e-3
KERNEL = 2e-7  # absolute, of onnxruntime's Sigmoid and its kin
SMALLEST = 1e-37  # some kernels flush what is smaller to zero
EXACT_BELOW = 4096  # sums of such whole numbers, as counts are, do not round

_SUMS = families.CONVOLUTIONS | {"CumSum", "Einsum", "Gemm", "MatMul", "ReduceL1", "ReduceSum"}
# Their terms may cancel, so their error is that of their operands, and not only of their results.
_ACCUMULATING = _SUMS | (families.REDUCTIONS - {"ReduceMax", "ReduceMin"})
_ACCUMULATING |= {
    *("AffineGrid", "Attention", "AveragePool", "BatchNormalization", "DFT", "Det", "GRU"),
    *("GlobalAveragePool", "GlobalLpPool", "GridSample", "GroupNormalization", "If", "LRN"),
    *("InstanceNormalization", "LSTM", "LayerNormalization", "Loop", "LpNormalization", "LpPool"),
    *("MeanVarianceNormalization", "RMSNormalization", "RNN", "Resize", "RoiAlign", "STFT", "Scan"),
}
_TRANSCENDENTAL = APPROXIMATED | {
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Exp", "HardSigmoid"),
    *("HardSwish", "Log", "LogSoftmax", "Pow", "Sin", "Sinh", "Softmax", "Swish", "Tan"),
}
_ARITHMETIC = {"Add", "Div", "Mul", "Reciprocal", "Sqrt", "Sub", "Sum"}  # exact, but for halves
_SORTED = {"NonMaxSuppression": 1, "TopK": 0}  # frameworks order equal values as they like
_FLOAT, _HALVES = ir.DataType.FLOAT, (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def types(path: Path) -> dict[str, ir.DataType]:
    """Of the main graph's tensors, as far as onnx can infer them."""
    model = onnx.load(path, load_external_data=False)
    try:
        graph = onnx.shape_inference.infer_shapes(model).graph
    except onnx.shape_inference.InferenceError:
        graph = model.graph
    found = (
        (x.name, x.type.tensor_type.elem_type)
        for x in (*graph.input, *graph.value_info, *graph.output)
    )
    return {name: ir.DataType(element) for name, element in found if element}


class NoisyGraph:
    """Its file has two more inputs, which scale the relative and the absolute noise."""

    def __init__(self, path: Path) -> None:
        model, self._types = ir.load(path), types(path)
        self._graph = graph = model.graph
        self._names = Namespace(ir.convenience.create_value_mapping(graph))
        varying, nodes = {value.name for value in varying_values(graph)}, list(graph)
        self._relative, self._absolute = self._new_input("relative"), self._new_input("absolute")
        self._count = 0
        self._made: list[ir.Node] = []  # and not yet in the graph
        for node in nodes:
            self._disturb(node, varying)
        self.path = path.with_name(f"noisy-{path.name}")  # beside the weights, which it shares
        ir.save(model, self.path)

    def settings(self, strength: float, has_kernel_error: bool) -> dict[str, np.ndarray]:
        values = {self._relative: strength, self._absolute: float(has_kernel_error)}
        return {str(x.name): np.array(number, np.float32) for x, number in values.items()}

    def _new_input(self, name: str) -> ir.Value:
        value = ir.Value(
            name=self._names.claim(name), type=ir.TensorType(_FLOAT), shape=ir.Shape(())
        )
        self._graph.inputs.append(value)
        return value

    def _type(self, value: ir.Value | None) -> ir.DataType | None:
        found = self._types.get(str(value.name)) if value is not None else None
        return found if found in (_FLOAT, ir.DataType.DOUBLE, *_HALVES) else None

    def _disturb(self, node: ir.Node, varying: set[str | None]) -> None:
        operator, varies = kind(node), any(y.name in varying for y in node.outputs)
        is_exact = operator in _SUMS or not varies
        for index, value in enumerate(node.inputs):
            is_sorted = _SORTED.get(operator) == index
            is_disturbed = self._type(value) and (operator in _ACCUMULATING or is_sorted)
            if is_disturbed and value is not None and value.name in varying:
                self._made = []
                moved = self._moved(value, is_exact, SMALLEST * is_sorted, self._relative)
                self._graph.insert_before(node, self._made)
                node.replace_input_with(index, moved)
        for value in tuple(node.outputs):
            is_half = self._type(value) in _HALVES and operator in _ARITHMETIC
            if self._type(value) and (is_half or operator in _ACCUMULATING | _TRANSCENDENTAL):
                small = SMALLEST * (operator in ("Exp", "Softmax"))
                self._replace(value, is_exact, KERNEL if operator in APPROXIMATED else small)

    def _replace(self, value: ir.Value, is_exact: bool, absolute: float) -> None:
        """The noisy tensor takes the name, so that it is the one that a run gives."""
        node, self._made = value.producer(), []
        readers = list(value.uses())
        moved = self._moved(value, is_exact, absolute, self._absolute)
        assert node is not None
        self._graph.insert_after(node, self._made)
        for reader, index in readers:
            reader.replace_input_with(index, moved)
        for index, output in enumerate(self._graph.outputs):
            if output is value:
                self._graph.outputs[index] = moved
        value.name, moved.name = moved.name, value.name

    def _moved(self, value: ir.Value, is_exact: bool, absolute: float, gain: ir.Value) -> ir.Value:
        own, op = self._type(value), self._op
        assert own is not None
        x = value if own == _FLOAT else op("Cast", value, to=int(_FLOAT))
        change = op(
            "Mul", self._draw(x, HALF_RELATIVE if own in _HALVES else RELATIVE), self._relative
        )
        if is_exact:
            is_large = op("Greater", op("Abs", x), self._number(EXACT_BELOW))
            rounds = op("Or", op("Greater", x, op("Floor", x)), is_large)
            change = op("Mul", change, op("Cast", rounds, to=int(_FLOAT)))
        y = op("Mul", x, op("Add", change, self._number(1)))
        if absolute:
            y = op("Add", y, op("Mul", self._draw(x, absolute), gain))
        return y if own == _FLOAT else op("Cast", y, to=int(own))

    def _draw(self, like: ir.Value, bound: float) -> ir.Value:
        self._count += 1
        return self._op("RandomUniformLike", like, low=-bound, high=bound, seed=float(self._count))

    def _number(self, number: float) -> ir.Value:
        return self._op("Constant", value=ir.tensor(np.array(number, np.float32)))

    def _op(self, operator: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        node = ir.node(operator, inputs, attributes, name=self._names.claim("noise"))
        node.outputs[0].name = node.name
        self._made.append(node)
        return node.outputs[0]
