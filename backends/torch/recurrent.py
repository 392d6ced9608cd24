"""LSTM, GRU and RNN as PyTorch's own layers."""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends.printer.calls import call, number, unless
from irconv.backends.printer.nesting import Member
from irconv.backends.printer.trees import parsed
from irconv.backends.torch.constants import unusual_dtype
from irconv.backends.torch.printer import Printer, lowering
from irconv.backends.torch.stacks import Stack
from irconv.core import provenance
from irconv.core.graph import attribute, dims, is_used, kind, operand, required
from irconv.core.names import layer_path
from irconv.core.ops import recurrent
from irconv.core.ops.support import limit
from irconv.core.training import Kind

_GATES = {"LSTM": "ifco", "GRU": "rzh", "RNN": "h"}
_LIMITS = [*recurrent.LIMITS, recurrent.MASK_PER_DIRECTION]


@limit("the reset gate applied before the recurrent weights")
def _RESET_FIRST(node: ir.Node) -> bool:
    return not attribute(node, "linear_before_reset")


@lowering("LSTM", "RNN", unless=_LIMITS, reads=recurrent.ATTRIBUTES, outputs=3)
@lowering("GRU", unless=[_RESET_FIRST, *_LIMITS], reads=recurrent.ATTRIBUTES, outputs=2)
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
    stack, is_lstm = p.stacks[node], kind(node) == "LSTM"
    count = len(recurrent.directions(node, _GATES[kind(node)]))
    code = call(
        f"nn.{kind(node)}",
        dims(required(stack.layers[0], 1))[2],
        recurrent.hidden_size(node),
        num_layers=unless(len(stack.layers), 1),
        bias=unless(bool(bias), True),
        batch_first=unless(stack.batch_first, False),
        dropout=unless(number(stack.dropout), 0.0),
        bidirectional=unless(count == 2, False),
        dtype=unusual_dtype(x),
    )
    steps, order = _dropped(p, stack), {"batch_first": unless(stack.batch_first, False)}
    module = p.layer(node, kind(node).lower(), code, **_state(stack))
    if lengths:
        pack, sizes = "nn.utils.rnn.pack_padded_sequence", f"{p[lengths]}.cpu()"
        steps = p.let(call(pack, steps, sizes, **order, enforce_sorted=False))
    steps, last = p.let(call(module, steps, _start(p, stack, is_lstm)), 2).split(", ")
    if lengths:
        total = p.size(stack.input, int(stack.batch_first))
        steps = call("nn.utils.rnn.pad_packed_sequence", steps, **order, total_length=total) + "[0]"
    if stack.output is not None:
        p.bind([stack.output], f"{steps}.transpose(0, 1)" if stack.swaps_output else steps)
    elif is_used(node.outputs[0]):
        split = ".unsqueeze(1)" if count == 1 else ".unflatten(2, (2, -1)).transpose(1, 2)"
        p.bind(node.outputs[:1], steps + (".transpose(0, 1)" if stack.batch_first else "") + split)
    for index, whole in enumerate([f"{last}[0]", f"{last}[1]"] if is_lstm else [last], 1):
        if index in stack.finals:
            p.bind([stack.finals[index]], whole)
            continue
        for depth, own in enumerate(stack.layers):
            if index < len(own.outputs) and is_used(own.outputs[index]):
                part = f"[{depth * count or ''}:{(depth + 1) * count}]"
                p.bind([own.outputs[index]], whole + part if len(stack.layers) > 1 else whole)


def _dropped(p: Printer, stack: Stack) -> str:
    """The input after variational dropout, which uses one mask for all time steps."""
    first = stack.layers[0]
    if (found := provenance.behaviour(first, Kind.STEP_DROPOUT)) is None:
        return p[stack.input]
    rate, time = number(found.settings["rate"]), int(stack.batch_first)
    code = call(p.snippet("SharedDropout"), rate, shared=[time])
    module = p.add_member(Member(f"{layer_path(first)}.dropout", "dropout", parsed(code)))
    return p.let(f"{module}({p[stack.input]})")


def _state(stack: Stack) -> dict[str, ir.Value]:
    state: dict[str, ir.Value] = {}
    for depth, node in enumerate(stack.layers):
        directions = recurrent.directions(node, _GATES[kind(node)])
        for weights, end in zip(directions, (f"l{depth}", f"l{depth}_reverse"), strict=False):
            state[f"weight_ih_{end}"] = weights.kernel
            state[f"weight_hh_{end}"] = weights.recurrent_kernel
            if operand(node, 3):
                state[f"bias_ih_{end}"] = weights.bias
                state[f"bias_hh_{end}"] = weights.recurrent_bias
    return state


def _start(p: Printer, stack: Stack, is_lstm: bool) -> str | None:
    def joined(parts: list[ir.Value]) -> str:
        codes = [p[part] for part in parts]
        return f"torch.cat([{', '.join(codes)}])" if codes[1:] else codes[0]

    hidden, cell = (parts and joined(parts) for parts in stack.states)
    if not (is_lstm and (hidden or cell)):
        return hidden or None
    zeros = f"torch.zeros_like({hidden or cell})"
    return f"({hidden or zeros}, {cell or zeros})"
