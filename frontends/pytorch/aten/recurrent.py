"""Recurrent layers.

PyTorch traces them step by step, which fixes the length. So while a model is captured they become
operators of irconv's own, which also take each sequence's length. onnxscript has nodes for LSTM and
GRU, but unrolls `nn.RNN`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from irconv.frontends.pytorch.aten.lowering import stock_translation
from irconv.frontends.pytorch.aten.registry import Refusal, Value, aten, expansion, op, translation

NAMES = "gru", "lstm", "rnn_relu", "rnn_tanh"
_SCHEMA = (
    "(Tensor input, Tensor[] hx, Tensor? lengths, Tensor[] params, bool has_biases, "
    "int num_layers, float dropout, bool train, bool bidirectional, bool batch_first) -> "
)


def _simple_rnn(
    activation: str,
    input: Value,
    hx: Value,
    params: Sequence[Value],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    count, each = 1 + bidirectional, 4 if has_biases else 2

    def stacked(parts: Sequence[Any]) -> Any:
        return op.Concat(*(op.Unsqueeze(part, [0]) for part in parts), axis=0)

    x, finals = op.Transpose(input, perm=[1, 0, 2]) if batch_first else input, []
    for layer in range(num_layers):
        own: Any = params[layer * count * each : (layer + 1) * count * each]
        pairs = zip(own[2::each], own[3::each], strict=True) if has_biases else ()
        biases = [op.Concat(*pair, axis=0) for pair in pairs]
        steps, final = op.RNN(
            x,
            stacked(own[::each]),
            stacked(own[1::each]),
            stacked(biases) if biases else None,
            None,
            op.Slice(hx, [layer * count], [(layer + 1) * count], [0]),
            activations=[activation] * count,
            direction="bidirectional" if bidirectional else "forward",
            hidden_size=own[1].shape[1],
        )
        x = op.Reshape(op.Transpose(steps, perm=[0, 2, 1, 3]), [0, 0, count * own[1].shape[1]])
        finals.append(final)
    return op.Transpose(x, perm=[1, 0, 2]) if batch_first else x, op.Concat(*finals, axis=0)


_SIMPLE = {
    "rnn_relu": functools.partial(_simple_rnn, "Relu"),
    "rnn_tanh": functools.partial(_simple_rnn, "Tanh"),
}


@translation(aten.lstm.input)
def lstm(x: Value, states: Sequence[Value], *others: Any) -> Value:
    """onnxscript would read a projection's weight as the next layer's."""
    if states[0].shape[2] != states[-1].shape[2]:
        raise Refusal("a projection (proj_size), which ONNX's LSTM lacks")
    return NotImplemented


def run_layer(layer: nn.RNNBase, steps: Tensor, hx: Any, lengths: Tensor) -> tuple[Tensor, ...]:
    """Apply the layer to padded steps, time first. Returns its steps and its last states."""
    layer._update_flat_weights()
    if hx is None:
        widths = [layer.proj_size or layer.hidden_size, layer.hidden_size]
        count = layer.num_layers * (1 + layer.bidirectional)
        hx = [steps.new_zeros(count, steps.shape[1], width) for width in widths]
        hx = hx if layer.mode == "LSTM" else hx[0]
    settings = layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional
    operator = getattr(torch.ops.irconv, layer.mode.lower())
    return operator(steps, _listed(hx), lengths, layer._flat_weights, *settings, False)


def _listed(hx: Any) -> list[Tensor]:
    return [hx] if torch.is_tensor(hx) else list(hx)


def _captured(name: str, input: Tensor, hx: Any, *others: Any, **named: Any) -> Any:
    if input.ndim != 3:  # it is packed
        return NotImplemented
    return getattr(torch.ops.irconv, name)(input, _listed(hx), None, *others, **named)


def _computed(name: str, x: Tensor, hx: list[Tensor], lengths: Tensor | None, *others: Any) -> Any:
    function, is_lstm = getattr(torch, name), name == "lstm"
    if lengths is None:
        return tuple(y.contiguous() for y in function(x, hx if is_lstm else hx[0], *others))
    packed: Any = rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    hx = [state[:, packed.sorted_indices] for state in hx]
    rows, *finals = function(*packed[:2], hx if is_lstm else hx[0], *others[:-1])
    steps, _ = rnn.pad_packed_sequence(packed._replace(data=rows), total_length=len(x))
    return steps, *(state[:, packed.unsorted_indices] for state in finals)


def _faked(x: Tensor, hx: list[Tensor], *others: Any) -> tuple[Tensor, ...]:
    bidirectional = others[-2]
    steps = x.new_empty(*x.shape[:2], hx[0].shape[2] * (1 + bidirectional))
    return steps, *(state.new_empty(state.shape) for state in hx)


def _translated(name: str, x: Value, hx: list[Value], lengths: Value, *others: Any) -> Any:
    lstm(x, hx)
    counts = lengths and op.Cast(lengths, to=ir.DataType.INT32)
    translate = _SIMPLE.get(name) or stock_translation(getattr(aten, name).input)
    results = translate(x, hx if name == "lstm" else hx[0], *others)
    last = results[1].producer()
    layers = [state.producer() for state in last.inputs] if last.op_type == "Concat" else [last]
    for layer in layers:
        layer.replace_input_with(4, counts)
    return results


for _name in NAMES:
    _results = "(Tensor, Tensor, Tensor)" if _name == "lstm" else "(Tensor, Tensor)"
    torch.library.define(f"irconv::{_name}", _SCHEMA + _results)
    torch.library.impl(f"irconv::{_name}", "default", functools.partial(_computed, _name))
    torch.library.register_fake(f"irconv::{_name}", _faked)
    translation(getattr(torch.ops.irconv, _name))(functools.partial(_translated, _name))
    expansion(getattr(torch, _name), getattr(aten, _name).input)(
        functools.partial(_captured, _name)
    )
for _name, _entry in _SIMPLE.items():
    translation(getattr(aten, _name).input)(_entry)
