"""LSTM, GRU and RNN as PyTorch's own layers."""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends.printer.literals import call, unless
from irconv.backends.torch.printer import Printer, lowering, unusual_dtype
from irconv.core import recurrent
from irconv.core.graph import attribute, dims, is_used, kind
from irconv.core.support import limit

_GATES = {"LSTM": "ifco", "GRU": "rzh", "RNN": "h"}


@limit("the reset gate applied before the recurrent weights")
def _RESET_FIRST(node: ir.Node) -> bool:
    return not attribute(node, "linear_before_reset")


@lowering("LSTM", "RNN", unless=recurrent.LIMITS, reads=recurrent.ATTRIBUTES, outputs=3)
@lowering("GRU", unless=[*recurrent.LIMITS, _RESET_FIRST], reads=recurrent.ATTRIBUTES, outputs=2)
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
    directions, is_lstm = recurrent.directions(node, _GATES[kind(node)]), kind(node) == "LSTM"
    state: dict[str, ir.Value] = {}
    for weights, suffix in zip(directions, ("l0", "l0_reverse"), strict=False):
        state |= {
            f"weight_ih_{suffix}": weights.kernel,
            f"weight_hh_{suffix}": weights.recurrent_kernel,
        }
        if bias:
            state |= {
                f"bias_ih_{suffix}": weights.bias,
                f"bias_hh_{suffix}": weights.recurrent_bias,
            }
    code = call(
        f"nn.{kind(node)}",
        dims(kernel)[2],
        recurrent.hidden_size(node),
        bias=unless(bool(bias), True),
        bidirectional=unless(len(directions) == 2, False),
        dtype=unusual_dtype(x),
    )
    start = None
    if given := hidden or cell:
        first, second = (p[s] if s else f"torch.zeros_like({p[given]})" for s in (hidden, cell))
        start = f"({first}, {second})" if is_lstm else first
    steps = p[x]
    if lengths:
        steps = p.let(
            f"nn.utils.rnn.pack_padded_sequence({steps}, {p[lengths]}.cpu(), enforce_sorted=False)"
        )
    module = p.layer(node, kind(node).lower(), code, **state)
    steps, last = p.let(call(module, steps, start), 2).split(", ")
    if lengths:
        steps = f"nn.utils.rnn.pad_packed_sequence({steps}, total_length={p.size(x, 0)})[0]"
    split = ".unsqueeze(1)" if len(directions) == 1 else ".unflatten(2, (2, -1)).transpose(1, 2)"
    results = [steps + split, f"{last}[0]" if is_lstm else last, f"{last}[1]"]
    for value, result in zip(node.outputs, results, strict=False):
        if is_used(value):
            p.bind([value], result)
