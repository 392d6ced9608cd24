"""Recurrent layers. onnxscript has nodes for LSTM and GRU, but unrolls `nn.RNN`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from irconv.core.errors import SourceError
from irconv.frontends.pytorch.aten.registry import Refusal, Value, aten, expansion, op, translation
from irconv.frontends.pytorch.failures import PACKED_SEQUENCES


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


translation(aten.rnn_tanh.input)(functools.partial(_simple_rnn, "Tanh"))
translation(aten.rnn_relu.input)(functools.partial(_simple_rnn, "Relu"))


@translation(aten.lstm.input)
def lstm(x: Value, states: Sequence[Value], *others: Any) -> Value:
    """onnxscript would read a projection's weight as the next layer's."""
    if states[0].shape[2] != states[1].shape[2]:
        raise Refusal("a projection (proj_size), which ONNX's LSTM lacks")
    return NotImplemented


@expansion(torch._pack_padded_sequence, aten._pack_padded_sequence)
def pack_padded_sequence(*arguments: Any) -> Any:
    """PyTorch's own error would come later, and blame a branch on a tensor's values."""
    raise SourceError(PACKED_SEQUENCES)
