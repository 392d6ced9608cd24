"""The mistakes that a port can make, each applied wherever it fits."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_OTHER_OPERATORS = {
    "Add": ["Sub"],
    "And": ["Or"],
    "AveragePool": ["MaxPool"],
    "Clip": ["Relu"],
    "Gelu": ["Relu", "HardSwish"],
    "GlobalAveragePool": ["GlobalMaxPool"],
    "Greater": ["GreaterOrEqual"],
    "GreaterOrEqual": ["Greater"],
    "HardSwish": ["Gelu", "Relu"],
    "LeakyRelu": ["Elu"],
    "Less": ["LessOrEqual"],
    "LogSoftmax": ["Softmax"],
    "Max": ["Add"],
    "MaxPool": ["AveragePool"],
    "ReduceMax": ["ReduceMin"],
    "ReduceSum": ["ReduceMean"],
    "Relu": ["LeakyRelu", "Softplus"],
    "Sigmoid": ["HardSigmoid"],
    "Tanh": ["Softsign", "Erf"],
}
_OTHER_SETTINGS: dict[str, Callable[[Any], list[Any]]] = {
    "alpha": lambda _: [0.2, 0.01],
    "axis": lambda _: [-2],
    "ceil_mode": lambda on: [1 - on],
    "coordinate_transformation_mode": lambda _: ["align_corners", "asymmetric"],
    "count_include_pad": lambda on: [1 - on],
    "dilations": lambda _: [[1, 1]],
    "direction": lambda way: ["reverse"] if way == b"forward" else [],
    "epsilon": lambda value: [value * 100, value / 100],
    "linear_before_reset": lambda on: [1 - on],
    "mode": lambda mode: ["nearest", "cubic"] if mode == b"linear" else ["constant", "edge"],
    "pads": lambda pads: [[0, 0, *(2 * pad for pad in pads[2:])]],
}


@dataclass(frozen=True)
class Fault:
    kind: str
    place: str
    model: onnx.ModelProto


def all_in(model: onnx.ModelProto, rng: np.random.Generator) -> Iterator[Fault]:
    """Some of them do not run, or change nothing."""
    for index, node in enumerate(model.graph.node):
        for kind, words, changed in _of_node(node):
            faulty = copy.deepcopy(model)
            faulty.graph.node[index].CopyFrom(changed)
            yield Fault(kind, f"{node.op_type} {node.output[0]}: {words}", faulty)
    for index, tensor in enumerate(model.graph.initializer):
        for kind, words, array in _of_constant(numpy_helper.to_array(tensor), rng):
            faulty = copy.deepcopy(model)
            array = np.asarray(array, helper.tensor_dtype_to_np_dtype(tensor.data_type))
            faulty.graph.initializer[index].CopyFrom(numpy_helper.from_array(array, tensor.name))
            yield Fault(kind, f"{tensor.name}: {words}", faulty)


def _of_node(node: onnx.NodeProto) -> Iterator[tuple[str, str, onnx.NodeProto]]:
    settings = {item.name: helper.get_attribute_value(item) for item in node.attribute}

    def made(operator: str, inputs: list[str], **changed: Any) -> onnx.NodeProto:
        return helper.make_node(operator, inputs, node.output, **changed)

    inputs = list(node.input)
    for operator in _OTHER_OPERATORS.get(node.op_type, ()):
        schema = onnx.defs.get_schema(operator, 21)
        kept = {name: value for name, value in settings.items() if name in schema.attributes}
        yield "another operator", operator, made(operator, inputs[: schema.max_input], **kept)
    for name, value in settings.items():
        for other in _OTHER_SETTINGS.get(name, lambda _: [])(value):
            changed = made(node.op_type, inputs, **(settings | {name: other}))
            yield "another setting", f"{name}={other}", changed
    if node.op_type == "Gelu":
        yield "another setting", "approximate=tanh", made("Gelu", inputs, approximate="tanh")
    if node.op_type in ("Div", "Greater", "Less", "Sub"):
        yield "operands swapped", "swapped", made(node.op_type, inputs[::-1])
    for operand in inputs[: 2 if node.op_type in ("Add", "And", "Where") else 1]:
        yield "a step left out", f"only {operand}", made("Identity", [operand])


def _of_constant(
    array: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[str, str, np.ndarray]]:
    if array.ndim == 0 and array.dtype.kind == "i":
        yield "another number", "one less", array - 1
        yield "another number", "doubled", array * 2
    elif array.ndim == 0:
        yield "another number", "5% more", array * 1.05
        yield "another number", "a thousandth", array / 1000
    elif array.dtype.kind == "f":
        nudged = array.copy()
        nudged.flat[rng.integers(array.size)] += 0.5
        yield "one wrong weight", "one element", nudged
        yield "weights in another order", "first axis reversed", array[::-1]
        if array.ndim == 1:
            yield "a weight left out", "zeros", np.zeros_like(array)
            return
        yield (
            "weights in another order",
            "second axis rolled",
            np.roll(array, 1 + array.shape[1] // 4, 1),
        )
        if array.shape[-1] == array.shape[-2] > 1:
            yield "weights in another order", "transposed", array.swapaxes(-1, -2)
