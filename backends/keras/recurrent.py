"""LSTM, GRU and RNN as Keras's own layers."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from irconv.backends import parameters
from irconv.backends.keras import ties
from irconv.backends.keras.printer import Printer, lowering, shares_weights
from irconv.backends.printer.calls import Call, call, number, unless
from irconv.core import provenance, weights
from irconv.core.graph import array, attribute, dims, is_used, kind, operand, present
from irconv.core.ops import limits, recurrent
from irconv.core.ops.support import limit
from irconv.core.training import Kind

_GATES = {"LSTM": "ifco", "GRU": "zrh", "RNN": "h"}
_DROPOUTS = {"dropout": Kind.STEP_DROPOUT, "recurrent_dropout": Kind.RECURRENT_DROPOUT}
_DEFAULTS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_PLAIN = ("relu", "sigmoid", "softplus", "softsign", "tanh")
# Keras's name, and the alpha and beta that it has.
_SLOPED = {"affine": ("linear", (1.0, 0.0)), "hardsigmoid": ("hard_sigmoid", (1 / 6, 0.5))}


def _activations(node: ir.Node) -> list[dict[str, object]] | None:
    """The activation arguments of each direction, or None if Keras cannot express them."""
    defaults = _DEFAULTS[kind(node)]
    count = 2 if attribute(node, "direction") == "bidirectional" else 1
    numbers = (attribute(node, f"activation_{name}") or () for name in ("alpha", "beta"))
    slopes = zip(*numbers, strict=False)
    names = []
    for given in (attribute(node, "activations") or defaults * count)[: len(defaults) * count]:
        name, wanted = _SLOPED.get(given.lower(), (given.lower(), None))
        has = [np.float32(x) for x in next(slopes, ())] if wanted else None
        if not (has == [np.float32(x) for x in wanted] if wanted else name in _PLAIN):
            return None
        names.append(repr(name))
    found = []
    for index in range(count):
        own = names[index * len(defaults) : (index + 1) * len(defaults)]
        if len(own) < len(defaults) or len(set(own[1:])) > 1:
            return None
        found.append({"activation": unless(own[-1], "'tanh'")})
        if own[1:]:
            found[-1]["recurrent_activation"] = unless(own[0], "'sigmoid'")
    return found


@limit("activations that Keras's layer lacks")
def _OTHER_ACTIVATIONS(node: ir.Node) -> bool:
    return _activations(node) is None


def _held(node: ir.Node) -> list[dict[str, ir.Value]]:
    """Each direction's weights. Keras has a single bias, except in a GRU with `reset_after`."""
    found, bias = [], operand(node, 3)
    is_trained = provenance.is_trained(node.inputs[1])
    is_made_up = bias and is_trained and not parameters.is_parameter(bias)
    for direction in recurrent.directions(node, _GATES[kind(node)]):
        kernels = {"kernel": direction.kernel, "recurrent": direction.recurrent_kernel}
        found.append({role: weights.transpose(weight, (1, 0)) for role, weight in kernels.items()})
        biases = direction.bias, direction.recurrent_bias
        if bias is None or (is_made_up and not array(bias).any()):
            continue
        if attribute(node, "linear_before_reset"):
            found[-1]["bias"] = weights.reshape(weights.join(biases, 0), [2, -1])
        else:
            found[-1]["bias"] = weights.add(*biases)
    return found


@limit("weights of which only some train")
def _PARTLY_FROZEN(node: ir.Node) -> bool:
    """A Keras layer trains all of its weights or none."""
    origins = filter(None, map(provenance.weight_origin, present(node)[1:4]))
    if not any(
        part.is_frozen or part.is_buffer for x in origins if x.trained for part in x.sources()
    ):
        return False
    for held in _held(node):
        states = set(map(parameters.trains, held.values()))
        for origin in filter(None, map(provenance.weight_origin, held.values())):
            if not any(step == "add" for step, _ in origin.steps):
                states |= {not (part.is_frozen or part.is_buffer) for part in origin.sources()}
        if len(states) > 1:
            return True
    return False


def _layer(p: Printer, node: ir.Node, x: ir.Value, has_lengths: bool) -> str:
    directions, activations = _held(node), _activations(node)
    assert activations is not None
    if standalone := [
        weight for held in directions for weight in held.values() if p.is_standalone(weight)
    ]:
        raise ties.refusal(standalone)
    rates = {name: provenance.behaviour(node, which) for name, which in _DROPOUTS.items()}
    resets_first = kind(node) == "GRU" and not attribute(node, "linear_before_reset")
    is_shared = p.script.training is not None and shares_weights(node)  # some calls may have a mask

    def direction(index: int, **more: object) -> Call:
        held = directions[index]
        return p.stock(
            x,
            "SimpleRNN" if kind(node) == "RNN" else kind(node),
            recurrent.hidden_size(node),
            **activations[index],
            use_bias=unless("bias" in held, True),
            reset_after=unless(not resets_first, True),
            **{name: number(item.settings["rate"]) for name, item in rates.items() if item},
            # The default needs a QR decomposition, which no back end has in bfloat16.
            recurrent_initializer="'glorot_uniform'" if x.dtype == ir.DataType.BFLOAT16 else None,
            return_sequences=True,
            return_state=True,
            zero_output_for_mask=unless(has_lengths or is_shared, False),
            **p.script.layer_settings(held, may_stand_alone=False),
            **more,
        )

    code = direction(0)
    if len(directions) == 2:
        differs = direction(1) != code
        backward = direction(1, go_backwards=True) if differs else None
        code = p.stock(x, "Bidirectional", code, merge_mode="None", backward_layer=backward)
    every = [weight for held in directions for weight in held.values()]
    return p.named(node, kind(node).lower(), code, every)


@lowering(
    "GRU",
    "LSTM",
    "RNN",
    unless=[
        limits.computed("weights", 1, 2, 3),
        limits.attribute_outside("direction", "forward", "bidirectional"),
        _OTHER_ACTIVATIONS,
        _PARTLY_FROZEN,
    ],
    reads=[*recurrent.ATTRIBUTES, "activation_alpha", "activation_beta"],
    outputs=3,
)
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
    code, states = _layer(p, node, x, bool(lengths)), 1 + (kind(node) == "LSTM")
    count = weights.shape_of(kernel)[0]
    data = p.with_last_size(x, dims(kernel)[2])
    steps = p.let(f"ops.transpose({data}, (1, 0, 2))", may_inline=False)
    start = mask = None
    if given := hidden or cell:
        tensors = [p[s] if s else f"ops.zeros_like({p[given]})" for s in (hidden, cell)[:states]]
        start = f"[{', '.join(f'{s}[{index}]' for index in range(count) for s in tensors)}]"
    if lengths:
        counts = f"ops.cumsum(ops.ones_like({steps}[:, :, 0], 'int32'), axis=1)"
        mask = p.let(f"{counts} <= ops.expand_dims({p[lengths]}, 1)", may_inline=False)
    called = call(code, steps, initial_state=start, mask=mask)
    results = p.let(called, count * (1 + states)).split(", ")
    sequences, last = results[:count], results[count:]
    codes = [f"ops.transpose(ops.stack([{', '.join(sequences)}]), (2, 0, 1, 3))"]
    codes += [f"ops.stack([{', '.join(last[index::states])}])" for index in range(states)]
    for value, result in zip(node.outputs, codes, strict=False):
        if is_used(value):
            p.bind([value], result)
