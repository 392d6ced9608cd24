"""TFLite's fused LSTM."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx import helper

from irconv.frontends.tensorflow.translations.builder import Builder, Tensor, require
from irconv.frontends.tensorflow.translations.registry import translates

OPERATOR = "TFL_UNIDIRECTIONAL_SEQUENCE_LSTM"
_ACTIVATIONS = {"TANH": "Tanh", "RELU": "Relu"}
_INPUT, _FORGET, _CELL, _OUTPUT = range(4)

Gates = list[Tensor | None]  # in the order above; without an input gate, it is 1 - forget


@dataclass(frozen=True)
class _Cell:
    kernels: Gates
    recurrent: Gates
    peepholes: Gates
    biases: Gates
    gains: Gates  # of layer normalisation
    projection: Tensor | None
    projection_bias: Tensor | None
    activation: str
    cell_clip: float
    projection_clip: float

    @property
    def sizes(self) -> list[int]:
        """Those of the cell and of the output, which differ with a projection."""
        return [size or 0 for size in next(filter(None, self.recurrent)).shape]

    @property
    def is_plain(self) -> bool:
        extras = (*self.peepholes, *self.gains, self.projection)
        return not any(extras) and self.kernels[_INPUT] is not None


@translates(OPERATOR)
def lstm(b: Builder, x: Tensor, *operands: Tensor) -> Tensor:
    """An operand with no elements is absent, and an absent state is zeros."""
    given = [None if 0 in item.shape else item for item in operands]
    given += [None] * (23 - len(given))
    name = b.attribute("fused_activation_function")
    require(name in _ACTIVATIONS, f"Its activation is {name}.")
    require(not b.attribute("diagonal_recurrent_tensors"), "Its recurrent weights are diagonal.")
    peepholes, clips = [*given[8:10], None, given[10]], map(b.attribute, ("cell_clip", "proj_clip"))
    gates = given[:4], given[4:8], peepholes, given[11:15], given[19:23]
    cell = _Cell(*gates, given[15], given[16], _ACTIVATIONS[name], *clips)

    order = None if b.attribute("time_major") else [1, 0, 2]
    length = x.shape[1 if order else 0]
    x = b.Transpose(x, perm=order) if order else x
    # A step adds less than 1 to a cell, so a short sequence never reaches the clip.
    is_bounded = length is not None and length <= cell.cell_clip and cell.activation == "Tanh"
    if cell.is_plain and (cell.cell_clip <= 0 or is_bounded) and not any(given[17:19]):
        y = _one_node(b, cell, x)
    else:
        y = _scan(b, cell, x, given[17:19])
    return b.Transpose(y, perm=order) if order else y


def _one_node(b: Builder, cell: _Cell, x: Tensor) -> Tensor:
    def joined(gates: Gates) -> Tensor:
        ordered = (gates[index] for index in (_INPUT, _OUTPUT, _FORGET, _CELL))
        return b.Unsqueeze(b.Concat(*ordered, axis=0), [0])

    units, _ = cell.sizes
    biases = b.Concat(joined(cell.biases), np.zeros((1, 4 * units)), axis=1)
    settings = {"hidden_size": units, "activations": ["Sigmoid", cell.activation, cell.activation]}
    return b.Squeeze(
        b.LSTM(x, joined(cell.kernels), joined(cell.recurrent), biases, **settings), [1]
    )


def _scan(b: Builder, cell: _Cell, x: Tensor, initial: list[Tensor | None]) -> Tensor:
    """A loop over the steps, as ONNX's LSTM cannot clip its cell, project or normalise."""

    def matrix(gates: Gates) -> Tensor:
        return b.Transpose(b.Concat(*filter(None, gates), axis=0), perm=[1, 0])

    batch, (units, width) = x.shape[1], cell.sizes
    states = [
        start or b.Expand(b.tensor(0, x.dtype), b.vector(b.size(x, 1), size))
        for start, size in zip(initial, (width, units), strict=True)
    ]
    terms, recurrent = b.MatMul(x, matrix(cell.kernels)), matrix(cell.recurrent)

    graph = b.graph.create_new_graph_with_same_config()
    graph.parent_graph, element = b.graph, helper.np_dtype_to_tensor_dtype(x.dtype)
    inner, ports = Builder(graph, b.node), []
    for role, size in (("hidden", width), ("cell", units), ("terms", recurrent.shape[1])):
        graph.add_graph_input(name := f"{b.node.name}/{role}", element, [batch or -1, size])
        ports.append(Tensor(inner, name))
    hidden, state = _step(inner, cell, ports[2] + inner.MatMul(ports[0], recurrent), ports[1])
    for result, size in ((hidden, width), (state, units), (hidden, width)):
        graph.add_graph_output(inner.Identity(result).name, element, [batch or -1, size])
    scan = b.graph.make_node(
        "Scan",
        [item.name for item in (*states, terms)],
        {"num_scan_inputs": 1},
        output_count=3,
        op_name_scope=b.node.name,
        shapes=[[batch or -1, width], [batch or -1, units], [x.shape[0] or -1, batch or -1, width]],
        dtypes=[element] * 3,
        branches={"body": graph},
    )
    return Tensor(b, scan.output[2])


def _step(b: Builder, cell: _Cell, sums: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The new output and cell. `sums` has the products with both kernels, for every gate."""
    present = [index for index, kernel in enumerate(cell.kernels) if kernel is not None]
    parts = b.multi("Split", len(present), sums, axis=1, num_outputs=len(present))

    def gate(index: int, seen: Tensor) -> Tensor:
        y = parts[present.index(index)]
        if (peephole := cell.peepholes[index]) is not None:
            y = y + seen * peephole
        if (gain := cell.gains[index]) is not None:
            y = y - b.ReduceMean(y, [1])
            y = y / b.Sqrt(b.ReduceMean(y * y, [1]) + 1e-8) * gain
        return b.op(cell.activation if index == _CELL else "Sigmoid", y + cell.biases[index])

    def clipped(y: Tensor, bound: float) -> Tensor:
        return b.Clip(y, -bound, bound) if bound > 0 else y

    kept = gate(_FORGET, state)
    added = gate(_INPUT, state) if _INPUT in present else 1 - kept
    state = clipped(kept * state + added * gate(_CELL, state), cell.cell_clip)
    hidden = gate(_OUTPUT, state) * b.op(cell.activation, state)
    if cell.projection is not None:
        hidden = b.MatMul(hidden, b.Transpose(cell.projection, perm=[1, 0]))
        hidden = hidden if cell.projection_bias is None else hidden + cell.projection_bias
        hidden = clipped(hidden, cell.projection_clip)
    return hidden, state
