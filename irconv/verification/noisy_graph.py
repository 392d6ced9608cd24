"""A copy of a graph that rounds in another way on each run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.graph import attribute, kind, required
from irconv.core.names import Namespace
from irconv.core.onnx_io import emulation
from irconv.core.ops import families
from irconv.verification import graph_files
from irconv.verification.analysis import APPROXIMATED, varying_values

RELATIVE = 2e-6  # several times what the order of a long float32 sum changes
KERNEL = 2e-7  # absolute, of onnxruntime's Sigmoid and its kin
SMALLEST = 1e-37  # some kernels flush what is smaller to zero
EXACT_BELOW = 4096  # sums of such whole numbers, as counts are, do not round
HALF_FILL = 1e8  # a 16-bit value this large is a mask's fill, and is the same in every model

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
_ARITHMETIC |= {"LeakyRelu", "Mean", "PRelu", "RotaryEmbedding", "Softsign"}
_SORTED = {"NonMaxSuppression": 1, "TopK": 0}  # frameworks order equal values as they like
# ONNX does not say what these make of NaN. Frameworks pass it on through the second group.
_PICKING = {"ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "Sign", "TopK"}
_BOUNDING = {
    *("Clip", "GlobalMaxPool", "HardSigmoid", "HardSwish", "Max", "MaxPool", "Min", "ReduceMax"),
    *("ReduceMin", "Relu", "Shrink", "ThresholdedRelu"),
}
_FLOAT = ir.DataType.FLOAT


def _types(path: Path) -> dict[str, ir.DataType]:
    """The dtypes of the tensors, as far as onnx can infer them."""
    types = emulation.inferred_types(onnx.load(path, load_external_data=False))
    found = ((name, own.tensor_type.elem_type) for name, own in types.items())
    return {name: ir.DataType(element) for name, element in found if element}


class NoisyGraph:
    """Saves the copy beside `path`. It has three more inputs, which `settings` fills."""

    def __init__(self, path: Path, has_framework: bool) -> None:
        model, self._types = graph_files.load(path), _types(path)
        self._graph = graph = model.graph
        self._names = Namespace(ir.convenience.create_value_mapping(graph))
        varying, nodes = {value.name for value in varying_values(graph)}, list(graph)
        self._relative, self._absolute = self._new_input("relative"), self._new_input("absolute")
        self._undefined = self._new_input("undefined")
        self._open_to_nan = _PICKING if has_framework else _PICKING | _BOUNDING
        self._count = 0
        self._made: list[ir.Node] = []  # new nodes that are not yet in the graph
        inner = [node for body in graph.subgraphs() for node in body]
        varying.update(y.name for node in inner for y in node.outputs)
        for node in inner:  # only in 16 bits is the noise within a branch large enough to matter
            if any(dtypes.is_half(self._type(y)) for y in node.outputs):
                self._perturb(node, varying)
        for node in nodes:
            self._perturb(node, varying)
            if model.opset_imports[""] >= 9:  # which has Where
                self._randomise_undefined(node, varying)
        self.path = path.with_name(f"noisy-{path.name}")  # beside the weights, which it shares
        ir.save(model, self.path)

    def settings(
        self, strength: float, has_kernel_error: bool, is_hard: bool
    ) -> dict[str, np.ndarray]:
        """The extra inputs. Strength 0 is no noise. `is_hard` randomises undefined results."""
        values = {
            self._relative: strength,
            self._absolute: bool(strength and has_kernel_error),
            self._undefined: bool(strength and is_hard),
        }
        return {str(x.name): np.array(number, np.float32) for x, number in values.items()}

    def _new_input(self, name: str) -> ir.Value:
        value = ir.val(self._names.claim(name), _FLOAT, ir.Shape(()))
        self._graph.inputs.append(value)
        return value

    def _type(self, value: ir.Value | None) -> ir.DataType | None:
        found = self._types.get(str(value.name)) if value is not None else None
        return found if found in (_FLOAT, ir.DataType.DOUBLE) or dtypes.is_half(found) else None

    def _perturb(self, node: ir.Node, varying: set[str | None]) -> None:
        operator, varies = kind(node), any(y.name in varying for y in node.outputs)
        is_exact = operator in _SUMS or not varies
        for index, value in enumerate(node.inputs):
            is_sorted = _SORTED.get(operator) == index
            is_disturbed = self._type(value) and (operator in _ACCUMULATING or is_sorted)
            if is_disturbed and value is not None and value.name in varying:
                self._made = []
                moved = self._moved(value, is_exact, SMALLEST if is_sorted else 0, self._relative)
                node.prepend(self._made)
                self._types[str(moved.name)] = self._types[str(value.name)]
                varying.add(moved.name)
                node.replace_input_with(index, moved)
        if operator == "TopK" and self._is_integer(node.inputs[0]):
            self._break_ties(node)
        for value in tuple(node.outputs):
            is_half = dtypes.is_half(self._type(value)) and self._rounds_to_half(node)
            if self._type(value) and (is_half or operator in _ACCUMULATING | _TRANSCENDENTAL):
                small = SMALLEST if operator in ("Exp", "Softmax") else 0
                absolute = KERNEL if operator in APPROXIMATED else small
                readers, self._made = list(value.uses()), []
                moved = self._moved(value, is_exact, absolute, self._absolute)
                self._replace(value, readers, moved)

    def _rounds_to_half(self, node: ir.Node) -> bool:
        """A last bit before a Cast can move its result by a whole step."""
        if kind(node) == "Cast":
            x = required(node)
            return x.producer() is not None and self._type(x) == _FLOAT
        return kind(node) in _ARITHMETIC or node.domain != ""

    def _is_integer(self, value: ir.Value | None) -> bool:
        found = self._types.get(str(value.name)) if value is not None else None
        return found is not None and found.is_integer()

    def _break_ties(self, node: ir.Node) -> None:
        """Take TopK's indices from a copy that reads the integers plus random fractions."""
        self._made, op = [], self._op
        x = op("Cast", required(node), to=int(ir.DataType.DOUBLE))
        fractions = op("Mul", self._draw(op("Cast", x, to=int(_FLOAT)), 0.1), self._relative)
        moved = op("Add", x, op("Cast", fractions, to=int(ir.DataType.DOUBLE)))
        twin = ir.Node("", "TopK", [moved, *node.inputs[1:]], node.attributes, num_outputs=2)
        for value in twin.outputs:
            value.name = self._names.claim("noise")
        self._made.append(twin)
        self._replace(node.outputs[1], list(node.outputs[1].uses()), twin.outputs[1])

    def _randomise_undefined(self, node: ir.Node, varying: set[str | None]) -> None:
        """Replace NaN, and floats that overflow a Cast to integers, by random numbers."""
        target = ir.DataType(attribute(node, "to")) if kind(node) == "Cast" else _FLOAT
        if not (target.is_integer() or kind(node) in self._open_to_nan):
            return
        op = self._op
        for index, value in enumerate(node.inputs):
            if value is None or value.name not in varying or self._type(value) != _FLOAT:
                continue
            self._made = []
            if target.is_integer():
                least, greatest = self._number(target.min - 1), self._number(target.max + 1)
                fits = op("And", op("Greater", value, least), op("Less", value, greatest))
                is_open = op("Not", fits)
                draw = self._draw(value, 0.99 * target.max)
                draw = draw if target.min else op("Abs", draw)
            else:
                is_open = op("IsNaN", value)
                draw = op("Div", self._draw(value, 1.0), self._number(0))
            is_drawn = op("And", is_open, op("Greater", self._undefined, self._number(0)))
            moved = op("Where", is_drawn, draw, value)
            self._graph.insert_before(node, self._made)
            node.replace_input_with(index, moved)

    def _replace(
        self, value: ir.Value, readers: Sequence[tuple[ir.Node, int]], moved: ir.Value
    ) -> None:
        """The noisy tensor takes the name, so that it is the one that a run gives."""
        node = value.producer()
        assert node is not None and node.graph is not None
        node.append(self._made)
        for reader, index in readers:
            reader.replace_input_with(index, moved)
        for index, output in enumerate(node.graph.outputs):
            if output is value:
                node.graph.outputs[index] = moved
        value.name, moved.name = moved.name, value.name

    def _moved(self, value: ir.Value, is_exact: bool, absolute: float, gain: ir.Value) -> ir.Value:
        own, op = self._type(value), self._op
        assert own is not None
        x = value if own == _FLOAT else op("Cast", value, to=int(_FLOAT))
        bound = dtypes.epsilon(own) / 2 if dtypes.is_half(own) else RELATIVE
        change = op("Mul", self._draw(x, bound), self._relative)
        if dtypes.is_half(own):
            fill = self._number(min(HALF_FILL, 0.9 * dtypes.largest(own)))
            change = op("Mul", change, op("Cast", op("Less", op("Abs", x), fill), to=int(_FLOAT)))
        if is_exact or dtypes.is_half(own):  # the ones of a mask are exact in any operator
            most = min(EXACT_BELOW, 1 / bound) if is_exact else 1
            is_large = op("Greater", op("Abs", x), self._number(most))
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
