"""Gives the graph the narrower float dtype that `--precision` asks for.

    h = Linear(x, w)                 h = Linear(x, w)           # x and w are float16
    y = Mul(h, Sin(angles))    ->    y = Mul(h, Cast(Sin(angles)))

It runs after the passes that fold and fuse, so that each weight is rounded once.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes, precision, provenance, upcasts, weights
from irconv.core.builder import Builder
from irconv.core.errors import UnsupportedError
from irconv.core.graph import (
    array,
    attribute,
    dtype,
    is_constant,
    is_float,
    is_used,
    kind,
    subgraphs,
    walk,
)
from irconv.passes import refusal
from irconv.passes.precision.wide_parts import WideParts
from irconv.passes.registry import Goal, graph_pass

_READING_ANY_DTYPE = {"Cast", "Shape", "Size"}


@graph_pass(
    "narrow",
    "Give weights and arithmetic the dtype of --precision",
    required=True,
    applies=lambda goal: goal.precision is not None,
)
def run(model: ir.Model, goal: Goal) -> bool:
    if (element := precision.narrowed_to(model, goal.precision)) is None:
        return False
    if dtypes.is_half(element) and any(map(upcasts.is_quantised, walk(model.graph))):
        raise UnsupportedError(
            f"--precision {goal.precision}: the model is quantised, and 16-bit floats cannot "
            "hold its integer sums.\nBuild it without --precision, or give the float model.",
            option="precision",
        )
    wide = WideParts(model, element)
    if wide.overflows:
        problems = {x: list(map(provenance.node_origin, y)) for x, y in wide.overflows.items()}
        heading = f"--precision {goal.precision} holds no more than {dtypes.largest(element):.5g}:"
        wider = "bfloat16, which has the range of float32" if goal.precision == "float16" else None
        advice = f"Use --precision {wider}." if wider else "Build it without --precision."
        raise refusal.error(heading, problems, advice)
    _Narrowing(model, element, wide).run()
    return True


class _Narrowing:
    def __init__(self, model: ir.Model, element: ir.DataType, wide: WideParts) -> None:
        self._model, self._element, self._wide = model, element, wide
        self._own: dict[ir.Value, ir.DataType] = {}  # the dtype that a narrowed value had
        self._copies: dict[object, ir.Value] = {}

    def run(self) -> None:
        graph = self._model.graph
        for value in graph.inputs:
            if value not in self._wide.ports:
                self._retype(value)
        for node in list(walk(graph)):
            for body in subgraphs(node):
                self._cast_outputs(body, set(body.outputs))
            self._convert(node)
        self._cast_outputs(graph, self._wide.ports)
        self._drop_originals()

    def _is_wider(self, value: ir.Value) -> bool:
        """Whether the value was a float tensor of more bits than the new dtype."""
        own = self._own.get(value, value.dtype)
        is_floats = isinstance(value.type, ir.TensorType) and is_float(value)
        return is_floats and own is not None and own.bitwidth > self._element.bitwidth

    def _retype(self, value: ir.Value) -> None:
        if self._is_wider(value) and value.dtype is not None:
            self._own[value], value.type = value.dtype, ir.TensorType(self._element)

    def _convert(self, node: ir.Node) -> None:
        operands = [(i, x) for i, x in enumerate(node.inputs) if x and self._is_wider(x)]
        is_wide = node in self._wide.nodes
        if not any(map(is_float, node.outputs)):  # a comparison takes the wider of its operands
            is_wide |= any(not is_constant(x) and x not in self._own for _, x in operands)
        for index, x in operands if kind(node) not in _READING_ANY_DTYPE else ():
            stays = is_wide or self._wide.keeps_operand(node, index)
            node.replace_input_with(index, self._operand(node, x, stays))
        if kind(node) == "ConstantOfShape" and self._is_wider(y := node.outputs[0]):
            fill = np.asarray(attribute(node, "value", [0]), dtype(y))
            fill = self._clamped(fill) if is_wide else self._rounded(fill)
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(fill))
        if not is_wide:
            if kind(node) == "Cast" and self._is_wider(node.outputs[0]):
                node.attributes["to"] = ir.AttrInt64("to", int(self._element))
            for value in node.outputs:
                self._retype(value)

    def _operand(self, reader: ir.Node, x: ir.Value, stays: bool) -> ir.Value:
        """`x` in its old dtype if it `stays`, and otherwise in the new one."""
        if not is_constant(x) and stays == (x not in self._own):
            return x
        key = (x, stays) if is_constant(x) else (x, reader.graph)
        if key not in self._copies:
            b = Builder(self._model, reader)
            if is_constant(x):
                self._copies[key] = b.adopt(self._constant(x, stays))
            else:
                self._copies[key] = b.Cast(x, to=self._own.get(x, self._element))
        return self._copies[key]

    def _constant(self, x: ir.Value, stays: bool) -> ir.Value:
        if stays and np.array_equal(self._clamped(array(x)), array(x), equal_nan=True):
            return x
        step, shape = ("compute", ("Cast",)), weights.shape_of(x)
        if stays:
            return weights.derive(x, step, shape, self._clamped)
        narrow = weights.derive(x, step, shape, self._rounded, self._element.numpy())
        provenance.set_weight_origin(narrow, provenance.weight_origin(x))  # it is still that weight
        return narrow

    def _rounded(self, numbers: np.ndarray) -> np.ndarray:
        """No finite number becomes infinite, which would make a fully masked row NaN."""
        most = dtypes.largest(self._element)
        bounded = np.where(np.isfinite(numbers), np.clip(numbers, -most, most), numbers)
        return bounded.astype(self._element.numpy())

    def _clamped(self, numbers: np.ndarray) -> np.ndarray:
        """The lowest float32 is just past the lowest bfloat16, and may be cast to it later."""
        most, sizes = dtypes.largest(self._element), np.abs(numbers)
        is_just_past = (sizes > most) & (sizes / (1 + dtypes.epsilon(self._element)) <= most)
        return np.where(is_just_past, np.copysign(most, numbers), numbers).astype(numbers.dtype)

    def _cast_outputs(self, graph: ir.Graph, staying: set[ir.Value]) -> None:
        for index, y in enumerate(graph.outputs):
            maker = y.producer()
            if maker and self._is_wider(y) and (y in staying) != (y not in self._own):
                cast = Builder(self._model, maker, graph).Cast(
                    y, to=self._own.get(y, self._element)
                )
                provenance.inherit(cast, y)
                graph.outputs[index] = cast
                y.name, cast.name = cast.name, y.name

    def _drop_originals(self) -> None:
        """A weight that is kept in both dtypes must not count as one shared weight."""
        stored = self._model.graph.initializers
        narrowed = {
            provenance.weight_origin(x) for x in stored.values() if x.dtype == self._element
        }
        for name, value in list(stored.items()):
            origin = provenance.weight_origin(value)
            if not is_used(value):
                del stored[name]
            elif origin in narrowed and origin is not None and self._is_wider(value):
                provenance.set_weight_origin(value, origin.then("compute", ("Cast",)))
