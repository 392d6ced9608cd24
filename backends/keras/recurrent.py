"""LSTM, GRU and RNN as Keras's own layers."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.backends.keras.printer import Printer, lowering
from irconv.backends.printer.literals import call, unless
from irconv.core import recurrent, weights
from irconv.core.graph import array, attribute, dims, is_used, kind

_GATES = {"LSTM": "ifco", "GRU": "zrh", "RNN": "h"}


def _held(node: ir.Node, direction: recurrent.Direction, has_bias: bool) -> list[ir.Value]:
    held = [weights.transpose(w, (1, 0)) for w in (direction.kernel, direction.recurrent_kernel)]
    first, second = direction.bias, direction.recurrent_bias
    if has_bias and attribute(node, "linear_before_reset"):
        shape = 2, *weights.shape_of(first)
        held.append(
            weights.derive(
                first, ("compute", ()), shape, lambda own: np.stack([own, array(second)])
            )
        )
    elif has_bias:
        held.append(weights.combine(first, [second], lambda own: own + array(second)))
    return held


@lowering("GRU", "LSTM", "RNN", unless=recurrent.LIMITS, reads=recurrent.ATTRIBUTES, outputs=3)
def layer(
    p: Printer,
    node: ir.Node,
    x: ir.Value,
    kernel: ir.Value,
    recurrent_kernel: ir.Value,
    bias: ir.Value | None = None,
    lengths: ir.Value | None = None,
    hidden: ir.Value | None = None,
    cell: ir.Value | None = None,
) -> None:
    directions, states = recurrent.directions(node, _GATES[kind(node)]), 1 + (kind(node) == "LSTM")
    held = [weight for direction in directions for weight in _held(node, direction, bool(bias))]
    resets_first = kind(node) == "GRU" and not attribute(node, "linear_before_reset")
    code = p.stock(
        x,
        "SimpleRNN" if kind(node) == "RNN" else kind(node),
        recurrent.hidden_size(node),
        use_bias=unless(bool(bias), True),
        reset_after=unless(not resets_first, True),
        return_sequences=True,
        return_state=True,
        zero_output_for_mask=unless(bool(lengths), False),
    )
    if len(directions) == 2:
        code = p.stock(x, "Bidirectional", code, merge_mode="None")
    code = p.holding(node, kind(node).lower(), code, *held)

    steps, start, mask = (
        p.let(
            f"ops.transpose({p.with_last_size(x, dims(kernel)[2])}, (1, 0, 2))", may_inline=False
        ),
        None,
        None,
    )
    if given := hidden or cell:
        tensors = [p[s] if s else f"ops.zeros_like({p[given]})" for s in (hidden, cell)[:states]]
        start = (
            f"[{', '.join(f'{s}[{index}]' for index in range(len(directions)) for s in tensors)}]"
        )
    if lengths:
        counts = f"ops.cumsum(ops.ones_like({steps}[:, :, 0], 'int32'), axis=1)"
        mask = p.let(f"{counts} <= ops.expand_dims({p[lengths]}, 1)", may_inline=False)
    results = p.let(
        call(code, steps, initial_state=start, mask=mask), len(directions) * (1 + states)
    ).split(", ")
    sequences, last = results[: len(directions)], results[len(directions) :]
    codes = [f"ops.transpose(ops.stack([{', '.join(sequences)}]), (2, 0, 1, 3))"]
    codes += [f"ops.stack([{', '.join(last[index::states])}])" for index in range(states)]
    for value, result in zip(node.outputs, codes, strict=False):
        if is_used(value):
            p.bind([value], result)
