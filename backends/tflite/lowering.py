"""From a legalised model to the program that is written."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from irconv.backends import conditions
from irconv.backends.tflite import four_axes, fusing
from irconv.backends.tflite.elementwise import BINARY
from irconv.backends.tflite.graph import Graph, computed_in
from irconv.backends.tflite.program import Subgraph, Tensor, constant
from irconv.backends.tflite.quantising import own_scales
from irconv.core.graph import dims, dtype
from irconv.core.interfaces.target import Emitted
from irconv.core.names import identifier
from irconv.core.ports import Port, ports
from irconv.core.shapes.symbols import may_be_empty

_CHECKING = BINARY | {"Mod": "FLOOR_MOD", "Not": "LOGICAL_NOT", "Div": "DIV"}


def lower(model: ir.Model) -> tuple[Subgraph, Emitted]:
    """The program, with its ports and the places of the source's tensors in it."""
    g = Graph({})
    g.names.claim("self")  # the signature's runner is a method
    # The signature's keys are keyword arguments, so they must be identifiers.
    given, returned = ([_named(g, port) for port in side] for side in ports(model))
    emitted = Emitted(given, returned)
    inputs = []
    for value, port in zip(model.graph.inputs, emitted.inputs, strict=True):
        inputs.append(Tensor(dtype(value), dims(value), port.name))
        g.tensors[value] = g.cast(inputs[-1], computed_in(value))
    for check in conditions.checks(model):
        _add_check(g, check)
    results = zip(g.add(model.graph), model.graph.outputs, strict=True)
    main = g.finish(inputs, [_as_output(g, y, value) for y, value in results])
    for tensor, port in zip(main.outputs, emitted.outputs, strict=True):
        tensor.name = port.name
    for part in main.nested():
        part.prune()
        fusing.fuse_activations(part)
    main = own_scales.apply(main)
    for part in main.nested():
        four_axes.merge(part)
        fusing.join_reshapes(part)
    _record_places(g, main, emitted)
    return main, emitted


def _named(g: Graph, port: Port) -> Port:
    return dataclasses.replace(port, name=g.names.claim(identifier(port.name.removesuffix(":0"))))


def _as_output(g: Graph, y: Tensor, value: ir.Value) -> Tensor:
    """LiteRT's Python API hands out an empty result only if its shape follows from an input's."""
    if any(size == 0 or may_be_empty(size) for size in dims(value)):
        return g.op("CAST", [y], y.shape, dtype(value))
    return g.cast(y, dtype(value))


def _add_check(g: Graph, check: conditions.Check) -> None:
    def apply(name: str, *operands: Tensor | int) -> Tensor:
        inputs: Sequence[Tensor] = [constant([x]) if isinstance(x, int) else x for x in operands]
        return g.elementwise(_CHECKING[name], *inputs)

    g.node = check.message
    g.require(check.evaluate(lambda x, axis: g.size(g[x], axis), apply))


def _record_places(g: Graph, main: Subgraph, emitted: Emitted) -> None:
    """A place is a tensor's name. For a quantiser's result, its scale and zero point follow."""
    made = {y.name for operator in main.operators for y in operator.outputs if y.name}
    for value, (tensor, grid) in g.rounded.items():
        if tensor.name in made:
            emitted.locate(value, [tensor.name, grid.scales[0], grid.zero])
    for value, tensor in g.tensors.items():
        if tensor.name in made:
            emitted.locate(value, [tensor.name])
    read = {x.name for part in main.nested() for item in part.operators for x in item.inputs}
    for value, tensor in g.constants.items():
        if tensor.name in read:
            emitted.store(tensor.name, value)
