"""Lets tf2onnx turn a loop into an LSTM or GRU only if the cell really is one.

Its patterns match by operators alone. They take any order of the gates and any constants, and
for TensorFlow 1 any activation. A cell that is turned down here stays a loop, which is exact.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tf2onnx import tfonnx
from tf2onnx.graph_matcher import GraphMatcher
from tf2onnx.rewriter import rnn_utils

Rewriter = Callable[[Any, list[Any]], list[Any]]

_HARD_SIGMOID = (0, 1, 0.5, 0.2)  # max(min(0.2 * x + 0.5, 1), 0), from the outside in


def _part(node: Any, slot: int = 0) -> int:
    """The index of the Split output that feeds the node, following first inputs."""
    while node.inputs[slot].type != "Split":
        node, slot = node.inputs[slot], 0
        if not node.input:
            return -1
    return node.inputs[slot].output.index(node.input[slot])


def _is_number(node: Any, number: float) -> bool:
    return node.is_const() and np.allclose(node.get_tensor_value(as_list=False), number)


def _is_hard_sigmoid(node: Any) -> bool:
    for number in _HARD_SIGMOID:
        if not _is_number(node.inputs[1], number):
            return False
        node = node.inputs[0]
    return True


def _is_lstm(match: Any, order: Sequence[int]) -> bool:
    """`order` gives the Split outputs for the input, forget and output gates and the candidate."""
    kept, added = match.get_op("ct").inputs
    sides = {"it": added, "ft": kept, "ot": match.get_op("ht")}
    gates = [match.get_op(name) or side.inputs[0] for name, side in sides.items()]
    if len({gate.type for gate in gates}) > 1:
        return False
    if gates[0].type == "Maximum" and not all(map(_is_hard_sigmoid, gates)):
        return False
    return [_part(node) for node in (*gates, match.get_op("gt"))] == list(order)


def _is_old_lstm(match: Any) -> bool:
    kinds = [match.get_op(name).type for name in ("ft", "gt", "ct'")]
    return kinds == ["Sigmoid", "Tanh", "Tanh"] and _is_lstm(match, (0, 2, 3, 1))


def _is_new_lstm(match: Any) -> bool:
    return _is_lstm(match, (0, 1, 3, 2) if match.get_op("xh") is None else (0, 2, 3, 1))


def _is_gru(match: Any) -> bool:
    """Check the gate order. The update gate is first in Keras, and second in TensorFlow 1."""
    terms = match.get_op("cell_output").inputs
    rest = next(node for term in terms for node in term.inputs if node.type == "Sub")
    if not _is_number(rest.inputs[0], 1):
        return False
    if match.get_op("cell_inputs") is not None:
        return _part(rest, 1) == 1
    candidate = match.get_op("optional_activation").inputs[0]
    slot = next(slot for slot, node in enumerate(candidate.inputs) if node.type == "Split")
    return (_part(rest, 1), _part(candidate, slot)) == (0, 2)


def _guarded(rewriter: Rewriter, patterns: Sequence[Any], holds: Callable[[Any], bool]) -> Rewriter:
    def rewrite(graph: Any, nodes: list[Any]) -> list[Any]:
        matchers = [GraphMatcher(pattern, allow_reorder=True) for pattern in patterns]
        matches = (match for matcher in matchers for match in matcher.match_ops(nodes))
        return rewriter(graph, nodes) if all(map(holds, matches)) else nodes

    return rewrite


_NEW_LSTMS = [
    rnn_utils.make_lstm_pattern(from_keras=True, use_bias=bias, recurrent_activation=gate)
    for bias in (False, True)
    for gate in ("", "hard_sigmoid")
]
_NEW_LSTMS.append(rnn_utils.make_lstm_pattern("Identity"))
_NEW_GRUS = [rnn_utils.make_grucell_pattern("Identity"), rnn_utils.keras_gru_pattern]

REWRITERS = (
    _guarded(tfonnx.rewriter_lstm_tf2, _NEW_LSTMS, _is_new_lstm),
    _guarded(tfonnx.rewrite_gru_tf2, _NEW_GRUS, _is_gru),
    _guarded(tfonnx.rewrite_single_direction_lstm, [rnn_utils.lstmcell_pattern], _is_old_lstm),
    tfonnx.rewrite_bi_direction_lstm,
    _guarded(tfonnx.rewrite_single_direction_gru, [rnn_utils.grucell_pattern], _is_gru),
    tfonnx.rewrite_bi_direction_gru,
)
