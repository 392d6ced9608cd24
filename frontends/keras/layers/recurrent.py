"""LSTM, GRU and SimpleRNN as ONNX's own operators, with any mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core.graph import dtype, rank
from irconv.core.training import Kind
from irconv.frontends.keras import internals
from irconv.frontends.keras.graph.builder import LayerBuilder, Unhandled
from irconv.frontends.keras.graph.registry import entry_for, lowering
from irconv.frontends.keras.layers.activations import name_of
from irconv.frontends.keras.layers.noise import add_dropout
from irconv.frontends.keras.training import regularisers
from irconv.frontends.keras.versions import dtype_of, stock_name

_OPERATORS = {"LSTMCell": "LSTM", "GRUCell": "GRU", "SimpleRNNCell": "RNN"}
# ONNX's name, then its alpha and beta.
_ACTIVATIONS: dict[str | None, tuple[Any, ...]] = {
    "sigmoid": ("Sigmoid",),
    "tanh": ("Tanh",),
    "relu": ("Relu",),
    "softsign": ("Softsign",),
    "softplus": ("Softplus",),
    "linear": ("Affine", 1.0, 0.0),
    "hard_sigmoid": ("HardSigmoid", 1 / 6, 0.5),
    "hard_sigmoid_2": ("HardSigmoid", 0.2, 0.5),
}
_SETTINGS = (
    "cell units activation recurrent_activation use_bias unit_forget_bias reset_after dropout "
    "recurrent_dropout implementation unroll use_cudnn return_sequences return_state go_backwards "
    "zero_output_for_mask"
)


@dataclass(frozen=True)
class _Dropout:
    """The dropout rates of a recurrent layer in training."""

    each_step: float = 0  # of the inputs, with a new mask at each step
    inputs: float = 0  # with one mask for all steps
    state: float = 0
    is_per_gate: bool = False

    @classmethod
    def of(cls, b: LayerBuilder, layer: Any) -> _Dropout:
        if not b.is_training:
            return cls()
        cell = layer.cell
        if b.keras.is_2 and internals.has_fused_kernel(layer):
            return cls(each_step=cell.dropout)
        is_per_gate = getattr(cell, "implementation", 2) == 1
        return cls(0, float(cell.dropout), float(cell.recurrent_dropout), is_per_gate)

    def mark(self, b: LayerBuilder, y: ir.Value) -> None:
        """Mark the node. A target's stock layer has per-gate masks only with state dropout."""
        for kind, rate in ((Kind.STEP_DROPOUT, self.inputs), (Kind.RECURRENT_DROPOUT, self.state)):
            if 0 < rate < 1:
                b.mark(y, kind, rate=rate)
            elif rate:
                b.mark(y, Kind.OTHER, "dropout that keeps nothing")
        if self.is_per_gate and self.inputs and not self.state:
            b.mark(y, Kind.OTHER, "dropout with a mask for each gate")


@dataclass(frozen=True)
class _CellSpec:
    """The settings that two directions must share to become one node."""

    operator: str
    units: int
    activations: tuple[tuple[Any, ...], ...]
    use_bias: bool
    resets_last: bool
    dropout: _Dropout

    @classmethod
    def of(cls, b: LayerBuilder, layer: Any) -> _CellSpec:
        if entry_for(layer).function is not recurrent:
            raise Unhandled
        cell = layer.cell
        if (operator := _OPERATORS.get(stock_name(cell) or "")) is None:
            raise Unhandled
        functions = [cell.activation] * (2 if operator == "LSTM" else 1)
        functions = functions if operator == "RNN" else [cell.recurrent_activation, *functions]
        names = [name_of(function) for function in functions]
        supported = {"tanh", "relu", "sigmoid"} if operator == "RNN" else set(_ACTIVATIONS)
        if not set(names) <= supported:
            raise Unhandled
        activations = tuple(_ACTIVATIONS[name] for name in names)
        resets_last = bool(getattr(cell, "reset_after", False))
        dropout = _Dropout.of(b, layer)
        return cls(operator, cell.units, activations, cell.use_bias, resets_last, dropout)

    @property
    def states(self) -> int:
        return 2 if self.operator == "LSTM" else 1

    def attributes(self, directions: int) -> dict[str, Any]:
        every = self.activations * directions
        return {
            "hidden_size": self.units,
            "direction": "bidirectional" if directions == 2 else None,
            "activations": [name for name, *_ in every],
            "activation_alpha": [item[1] for item in every if item[1:]] or None,
            "activation_beta": [item[2] for item in every if item[1:]] or None,
            "linear_before_reset": 1 if self.resets_last else None,
        }


@dataclass(frozen=True)
class _Packing:
    """Moves unmasked steps to the front, because ONNX takes only a length for each row."""

    mask: ir.Value
    counts: ir.Value  # of kept steps, up to and with each step
    lengths: ir.Value

    @classmethod
    def of(cls, b: LayerBuilder, mask: ir.Value) -> _Packing:
        if rank(mask) != 2:
            raise Unhandled
        mask = b.cast(mask, np.bool_)
        ones = b.cast(mask, np.int64)
        return cls(mask, b.CumSum(ones, b.constant(1)), b.ReduceSum(ones, [1]))

    def pack(self, b: LayerBuilder, x: ir.Value) -> ir.Value:
        skipped = b.Sub(b.CumSum(b.cast(b.Not(self.mask), np.int64), b.constant(1)), 1)
        steps, behind = b.Add(self.counts, skipped), b.Add(self.lengths, skipped)
        places = b.Where(self.mask, b.Sub(self.counts, 1), behind)
        return _steps_at(b, x, b.ScatterElements(steps, places, steps, axis=1))

    def unpack(self, b: LayerBuilder, y: ir.Value, zero_where_masked: bool) -> ir.Value:
        """Move the steps back. A masked step repeats the previous output, or is zero."""
        shown = self.mask if zero_where_masked else b.Greater(self.counts, 0)
        y = _steps_at(b, y, b.Max(b.Sub(self.counts, 1), 0))
        return b.Where(b.Unsqueeze(shown, [2]), y, 0)


def _steps_at(b: LayerBuilder, x: ir.Value, steps: ir.Value) -> ir.Value:
    return b.GatherND(x, b.Unsqueeze(steps, [2]), batch_dims=1)


def _stacked(b: LayerBuilder, parts: Sequence[ir.Value]) -> ir.Value:
    rows = [b.Unsqueeze(part, [0]) for part in parts]
    return rows[0] if len(rows) == 1 else b.Concat(*rows, axis=0)


def _parameters(b: LayerBuilder, spec: _CellSpec, cell: Any, x: ir.Value) -> list[ir.Value]:
    """ONNX's W, R and B for one direction."""

    def in_order(variable: Any) -> ir.Value:
        if spec.operator != "LSTM":
            return b.weight(variable, x)
        rows = np.arange(4 * spec.units).reshape(4, -1)[[0, 3, 1, 2]]  # from i f c o to i o f c
        return b.Gather(b.weight(variable, x), rows.reshape(-1), axis=-1)

    kernels = [b.transpose(in_order(w), (1, 0)) for w in (cell.kernel, cell.recurrent_kernel)]
    if not spec.use_bias:
        return kernels
    if spec.resets_last:
        return [*kernels, b.Reshape(in_order(cell.bias), [-1])]
    return [*kernels, b.Concat(in_order(cell.bias), np.zeros(cell.bias.shape[0]), axis=0)]


def _run(
    b: LayerBuilder, layers: Sequence[Any], x: ir.Value, mask: Any, initial: Sequence[Any]
) -> list[list[ir.Value]]:
    """The output and final states of each direction. A second layer runs backwards."""
    spec = _CellSpec.of(b, layers[0])
    if rank(x) != 3 or len(initial) not in (0, spec.states * len(layers)):
        raise Unhandled
    x = b.cast(x, dtype_of(layers[0].compute_dtype))
    x = add_dropout(b, x, spec.dropout.each_step)
    initial = [b.tensor(state, dtype(x)) for state in initial]
    if layers[0].go_backwards:
        x, mask = b.flip(x, 1), mask and b.flip(mask, 1)
    packing = None if mask is None else _Packing.of(b, mask)
    own = [_parameters(b, spec, layer.cell, x) for layer in layers]
    parameters = [_stacked(b, parts) for parts in zip(*own, strict=True)]
    steps, *finals = b.multi(
        spec.operator,
        1 + spec.states,
        b.transpose(packing.pack(b, x) if packing else x, (1, 0, 2)),
        *[*parameters, None][:3],
        packing and b.cast(b.Max(b.Squeeze(packing.lengths, [1]), 1), np.int32),
        *(_stacked(b, initial[i :: spec.states]) for i in range(spec.states) if initial),
        **spec.attributes(len(layers)),
    )
    spec.dropout.mark(b, steps)

    def direction(stack: ir.Value, axis: int, index: int) -> ir.Value:
        return b.Gather(stack, index, axis=axis) if layers[1:] else b.Squeeze(stack, [axis])

    results = []
    for index, layer in enumerate(layers):
        states = [direction(final, 0, index) for final in finals]
        y = b.transpose(direction(steps, 1, index), (1, 0, 2))
        y = y if layer.return_sequences else states[0]
        if packing is not None:
            ran = b.Greater(packing.lengths, 0)
            if layer.return_sequences:
                y = packing.unpack(b, y, layer.zero_output_for_mask)
            else:
                shown = b.slice(packing.mask, 1, -1) if layer.zero_output_for_mask else ran
                y = b.Where(shown, y, 0)
            starts = initial[index * spec.states :] or [0] * spec.states
            states = [b.Where(ran, *pair) for pair in zip(states, starts, strict=False)]
        results.append([y, *states])
    return results


def _operands(b: LayerBuilder, inputs: Any, mask: Any, initial: Any) -> tuple[Any, Any, list[Any]]:
    """The input, mask and initial states. Keras 2 passes the states among the inputs."""
    x, *states = b.keras.tree.flatten(inputs)
    mask = b.keras.tree.flatten(mask)[0]
    states = states or ([] if initial is None else b.keras.tree.flatten(initial))
    return x, None if mask is None else b.tensor(mask), states


def _mask_of_sequences(b: LayerBuilder, layer: Any, inputs: Any, mask: Any) -> list[Any]:
    count = 2 if getattr(layer, "merge_mode", "") is None else 1
    return b.keras.tree.flatten(mask)[:1] * count if layer.return_sequences else []


@lowering(
    "LSTM", "GRU", "SimpleRNN", "RNN", reads=_SETTINGS, mask=_mask_of_sequences, integers=True
)
def recurrent(
    b: LayerBuilder, layer: Any, inputs: Any, *, mask: Any = None, initial_state: Any = None
) -> Any:
    (results,) = _run(b, [layer], *_operands(b, inputs, mask, initial_state))
    return results if layer.return_state else results[0]


_MERGES: dict[str | None, Callable[..., list[ir.Value]]] = {
    "concat": lambda b, y, z: [b.Concat(y, z, axis=-1)],
    "sum": lambda b, y, z: [b.Add(y, z)],
    "mul": lambda b, y, z: [b.Mul(y, z)],
    "ave": lambda b, y, z: [b.Div(b.Add(y, z), 2)],
    None: lambda b, y, z: [y, z],
}


@lowering(
    "Bidirectional", reads="layer backward_layer merge_mode", mask=_mask_of_sequences, integers=True
)
def bidirectional(
    b: LayerBuilder, layer: Any, inputs: Any, *, mask: Any = None, initial_state: Any = None
) -> Any:
    x, mask, initial = _operands(b, inputs, mask, initial_state)
    forward, backward, half = layer.forward_layer, layer.backward_layer, len(initial) // 2
    spec = _CellSpec.of(b, forward)
    is_symmetric = spec == _CellSpec.of(b, backward) and not forward.go_backwards
    if is_symmetric and not spec.dropout.each_step:
        (y, *states), (z, *others) = _run(b, [forward, backward], x, mask, initial)
    else:
        ((y, *states),) = _run(b, [forward], x, mask, initial[:half])
        ((z, *others),) = _run(b, [backward], x, mask, initial[half:])
        z = b.flip(z, 1) if layer.return_sequences else z
    count = len(states) if layer.return_state else 0
    y, *states = regularisers.mark_activity(b, forward, [y, *states[:count]])
    z, *others = regularisers.mark_activity(b, backward, [z, *others[:count]])
    if layer.return_sequences and forward.supports_masking:
        b.masks[y] = mask or b.masks.get(x)  # set by the forward layer; visible if unmerged
    results = _MERGES[layer.merge_mode](b, y, z) + states + others
    return results if results[1:] else results[0]
