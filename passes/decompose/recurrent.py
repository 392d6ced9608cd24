"""LSTM, GRU and RNN in every form, as a Loop over time for each direction."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import attribute, dims, is_used, kind, operand, required
from irconv.core.ops import limits, operators
from irconv.core.ops.recurrent import MASK_PER_DIRECTION
from irconv.core.ops.support import limit
from irconv.passes.decompose import common
from irconv.passes.decompose.registry import decomposition, remedy

Activation = Callable[[Builder, ir.Value], ir.Value]

_STANDARD = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
# By name: the defaults of the parameters that it takes (alpha, then beta), and its formula.
_ACTIVATIONS: dict[str, tuple[tuple[float, ...], Callable[..., ir.Value]]] = {
    "affine": ((1.0, 0.0), lambda p, q, b, x: b.Add(b.Mul(x, p), q)),
    "elu": ((1.0,), lambda p, b, x: b.Elu(x, alpha=p)),
    "hardsigmoid": ((0.2, 0.5), lambda p, q, b, x: b.HardSigmoid(x, alpha=p, beta=q)),
    "leakyrelu": ((0.01,), lambda p, b, x: b.LeakyRelu(x, alpha=p)),
    "relu": ((), lambda b, x: b.Relu(x)),
    "scaledtanh": ((1.0, 1.0), lambda p, q, b, x: b.Mul(b.Tanh(b.Mul(x, q)), p)),
    "sigmoid": ((), lambda b, x: b.Sigmoid(x)),
    "softplus": ((), lambda b, x: b.Softplus(x)),
    "softsign": ((), lambda b, x: b.Softsign(x)),
    "tanh": ((), lambda b, x: b.Tanh(x)),
    "thresholdedrelu": ((1.0,), lambda p, b, x: b.ThresholdedRelu(x, alpha=p)),
}


def _directions(node: ir.Node) -> list[bool]:
    """For each direction, whether it runs backwards."""
    direction = attribute(node, "direction", "forward")
    return [False, True] if direction == "bidirectional" else [direction == "reverse"]


def _activation_names(node: ir.Node) -> list[str]:
    given = attribute(node, "activations") or _STANDARD[kind(node)] * 2
    return [name.lower() for name in given]


@limit("unknown or too few activations")
def INVALID_ACTIVATIONS(node: ir.Node) -> bool:
    names, needed = _activation_names(node), len(_STANDARD[kind(node)]) * len(_directions(node))
    return len(names) < needed or not set(names) <= set(_ACTIVATIONS)


@limit("a hidden state of free size")
def FREE_WIDTH(node: ir.Node) -> bool:
    return not isinstance(_width(node), int)


def _width(node: ir.Node) -> int:
    return attribute(node, "hidden_size", dims(required(node, 2))[2])


def _activations(node: ir.Node) -> Iterator[Activation]:
    """An activation consumes the next alpha and beta only if it has such parameters."""
    supplies = [iter(attribute(node, f"activation_{name}") or ()) for name in ("alpha", "beta")]
    for name in _activation_names(node):
        defaults, formula = _ACTIVATIONS[name]
        yield functools.partial(formula, *map(next, supplies, defaults))


@dataclass(frozen=True)
class _Cell:
    """One direction's step, from the projected input and the states to the next states."""

    node: ir.Node
    width: int
    weight: ir.Value
    bias: ir.Value | None
    peepholes: ir.Value | None
    activations: list[Activation]

    def recur(self, b: Builder, h: ir.Value, gates: range | None = None) -> ir.Value:
        """The hidden state's contribution to some gates, or to all."""
        parameters = [self.weight, self.bias]
        if gates is not None:
            start, stop = gates.start * self.width, gates.stop * self.width
            parameters = [p and common.section(b, p, 0, start, stop) for p in parameters]
        return b.op(operators.LINEAR, h, *parameters)

    def parts(self, b: Builder, x: ir.Value, count: int) -> list[ir.Value]:
        return b.multi("Split", count, x, [self.width] * count, axis=-1)

    def activate(self, b: Builder, which: int, x: ir.Value) -> ir.Value:
        bound = attribute(self.node, "clip")
        return self.activations[which](b, x if bound is None else b.Clip(x, -bound, bound))

    def rnn(self, b: Builder, x: ir.Value, h: ir.Value) -> list[ir.Value]:
        return [self.activate(b, 0, b.Add(x, self.recur(b, h)))]

    def gru(self, b: Builder, x: ir.Value, h: ir.Value) -> list[ir.Value]:
        own, resets_last = self.parts(b, x, 3), attribute(self.node, "linear_before_reset")
        count = 3 if resets_last else 2
        past = self.parts(b, self.recur(b, h, None if resets_last else range(2)), count)
        update, reset = (self.activate(b, 0, b.Add(own[i], past[i])) for i in range(2))
        memory = (
            b.Mul(reset, past[2]) if resets_last else self.recur(b, b.Mul(reset, h), range(2, 3))
        )
        candidate = self.activate(b, 1, b.Add(own[2], memory))
        return [b.Add(b.Mul(b.Sub(1, update), candidate), b.Mul(update, h))]

    def lstm(self, b: Builder, x: ir.Value, h: ir.Value, c: ir.Value) -> list[ir.Value]:
        sums = self.parts(b, b.Add(x, self.recur(b, h)), 4)  # input, output, forget, candidate

        def gate(index: int, cell: ir.Value) -> ir.Value:
            if self.peepholes is None:
                return self.activate(b, 0, sums[index])
            start = index * self.width
            weight = common.section(b, self.peepholes, 0, start, start + self.width)
            return self.activate(b, 0, b.Add(sums[index], b.Mul(cell, weight)))

        admit = gate(0, c)
        keep = b.Sub(1, admit) if attribute(self.node, "input_forget") else gate(2, c)
        c = b.Add(b.Mul(keep, c), b.Mul(admit, self.activate(b, 1, sums[3])))
        return [b.Mul(gate(1, c), self.activations[2](b, c)), c]


@decomposition(
    *_STANDARD,
    unless=[
        limits.attribute_outside("direction", "forward", "reverse", "bidirectional"),
        INVALID_ACTIVATIONS,
        FREE_WIDTH,
    ],
    reads=(
        *("activation_alpha", "activation_beta", "activations", "clip", "direction"),
        *("hidden_size", "input_forget", "linear_before_reset"),
    ),
    outputs=None,
)
def recurrent(
    b: Builder, node: ir.Node, x: ir.Value, *others: ir.Value | None, layout: int
) -> list[ir.Value | None]:
    x, activations = common.move_axis(b, x, layout, 0), _activations(node)
    runs = [
        _run_direction(b, node, x, index, [next(activations) for _ in _STANDARD[kind(node)]])
        for index in range(len(_directions(node)))
    ]
    finals = [common.stack(b, states, layout) for states in zip(*(r[1] for r in runs), strict=True)]
    if not is_used(node.outputs[0]):
        return [None, *finals]
    every_step = common.stack(b, [steps[0] for steps, _ in runs], 1)
    return [b.transpose(every_step, (2, 0, 1, 3)) if layout else every_step, *finals]


def _run_direction(
    b: Builder, node: ir.Node, x: ir.Value, index: int, activations: list[Activation]
) -> tuple[Sequence[ir.Value], Sequence[ir.Value]]:
    """Returns the hidden states of all steps, if they are used, and the final states."""

    def own(position: int, axis: int = 0) -> ir.Value | None:
        given = operand(node, position)
        return given and b.Squeeze(common.section(b, given, axis, index, index + 1), [axis])

    width, weight, both_biases = _width(node), own(2), own(3)
    gates = width * {"LSTM": 4, "GRU": 3, "RNN": 1}[kind(node)]
    biases = [both_biases and common.section(b, both_biases, 0, i, i + gates) for i in (0, gates)]
    assert weight is not None
    cell = _Cell(node, width, weight, biases[1], own(7), activations)
    projected = b.op(operators.LINEAR, x, own(1), biases[0])
    blank = common.full(b, b.vector(b.size(x, 1), width), 0, x)
    positions = (5, 6) if kind(node) == "LSTM" else (5,)
    initial = [own(position, attribute(node, "layout", 0)) or blank for position in positions]
    lengths = operand(node, 4)
    lengths = lengths and b.Unsqueeze(b.cast(lengths, np.int64), [1])
    backwards, last = _directions(node)[index], common.as_scalar(b, b.Sub(b.size(x, 0), 1))

    def step(b: Builder, count: ir.Value, *states: ir.Value) -> list[ir.Value]:
        time = b.Sub(last, count) if backwards else count
        news = getattr(cell, kind(node).lower())(b, b.Gather(projected, time), *states)
        shown = news[0]
        if lengths is not None:
            active = b.Less(time, lengths)
            shown = b.Where(active, shown, 0)
            news = [b.Where(active, new, old) for new, old in zip(news, states, strict=True)]
        return [*news, shown] if is_used(node.outputs[0]) else news

    results = common.loop(b, b.size(x, 0), initial, step)
    finals, steps = results[: len(initial)], results[len(initial) :]
    if lengths is not None:  # onnxruntime gives zeros for an empty sequence, not the first state
        finals = [b.Where(b.Greater(lengths, 0), state, 0) for state in finals]
    return [common.flip(b, y, 0) if backwards else y for y in steps], finals


@remedy(MASK_PER_DIRECTION)
def each_direction(b: Builder, node: ir.Node) -> list[ir.Value]:
    """Split a bidirectional operator into two forward ones, one of them on reversed steps."""
    lengths = operand(node, 4)  # unlike the other optional inputs, it has no axis of directions

    def reversed_(steps: ir.Value) -> ir.Value:
        if lengths is None:
            return common.flip(b, steps, 0)
        return b.ReverseSequence(steps, b.Cast(lengths, to=ir.DataType.INT64))

    def run(index: int, steps: ir.Value) -> list[ir.Value]:
        others = [
            x if x is None or place == 4 else b.slice(x, 0, index, index + 1)
            for place, x in enumerate(node.inputs[1:], 1)
        ]
        names = attribute(node, "activations")
        own = names[: len(names) // 2] if names else None
        forwards = {"direction": None, "activations": own}
        return b.multi_like(node, len(node.outputs), steps, *others, **forwards)

    ahead, *states = run(0, required(node))
    back, *others = run(1, reversed_(required(node)))
    back = b.Unsqueeze(reversed_(b.Squeeze(back, [1])), [1])
    lasts = [b.Concat(*pair, axis=0) for pair in zip(states, others, strict=True)]
    return [b.Concat(ahead, back, axis=1), *lasts]
