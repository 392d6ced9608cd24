"""Prints the inputs and the outputs of a model."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from irconv.backends.conditions import Check
from irconv.backends.keras.printer import Printer, dtype_name
from irconv.backends.printer import roles, trees
from irconv.backends.printer.cache import PAST, PRESENT
from irconv.backends.printer.calls import call, tuple_of, unless
from irconv.core.graph import dims
from irconv.core.names import identifier

_PARTS = "key", "value"


@dataclass(frozen=True)
class Ports:
    """What only the outermost model has: names, conditions, and perhaps a decoder's cache."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    checks: Sequence[Check] = ()
    past: Sequence[ir.Value] = ()
    present: Sequence[ir.Value] = ()


def print_inputs(p: Printer, ports: Ports | None) -> list[str]:
    """Create the inputs, and return the items of the list that the model gets."""
    past = ports.past if ports else ()
    labels: list[str | None] = [*map(repr, ports.inputs)] if ports else [None] * len(p.inputs)
    plain = p.inputs[: len(p.inputs) - len(past)]
    for value, label in zip(plain, labels, strict=False):
        p.body.add(f"{p[value]} = {_input(value, label)}")
    if not ports or not past:
        return [p[value] for value in plain]
    p.list_inputs(PAST, past)
    if _is_regular(ports):
        p.body.add(
            f"slots = [f'{{n}}_{{part}}' for n in range({len(past) // 2}) for part in {_PARTS}]"
        )
        items = _input(past[0], "f'past_key_values_{slot}'") + " for slot in slots"
    else:
        items = ", ".join(map(_input, past, labels[len(plain) :]))
    p.body.add(f"{PAST} = [{items}]")
    return [*(p[value] for value in plain), f"*{PAST}"]


def _is_regular(ports: Ports) -> bool:
    """Whether the tensors of the cache are alike, and have their usual names."""
    slots = [f"{i}_{part}" for i in range(len(ports.past) // 2) for part in _PARTS]
    names = [*ports.inputs[-len(slots) :], *ports.outputs[1:]]
    usual = [f"{side}_{slot}" for side in ("past_key_values", "present") for slot in slots]
    return names == usual and len({_input(value, None) for value in ports.past}) == 1


def _input(value: ir.Value, label: str | None) -> str:
    sizes = [size if isinstance(size, int) else None for size in dims(value)]
    shape = (
        {"shape": tuple_of(sizes[1:])} if sizes[:1] == [None] else {"batch_shape": tuple_of(sizes)}
    )
    return call("keras.Input", **shape, dtype=unless(dtype_name(value), "'float32'"), name=label)


def print_outputs(
    p: Printer, outputs: Sequence[ir.Value], ports: Ports | None
) -> tuple[list[str], list[str]]:
    """Name the outputs. Returns the items of the model's list, and the cache to collect in it."""
    results = [p[value] for value in outputs]
    count = 1 if ports and ports.past and _is_regular(ports) else len(outputs)
    for index, label in enumerate(ports.outputs[:count] if ports else ()):
        if not _name_layer(p, outputs[index], label):
            named = p.layer(outputs[index], "Identity", name=repr(label))
            results[index] = p.let(named, may_inline=False)
        if len(outputs) > 1 and roles.is_telling(label):
            p.body.hint(results[index], label)
    if count == len(outputs):
        return results, []
    pairs = f"zip(slots, {PRESENT})"
    layer = p.stock(outputs[1], "Identity", name="f'present_{slot}'")
    p.body.add(f"{PRESENT} = [{layer}(t) for slot, t in {pairs}]")
    return [results[0], f"*{PRESENT}"], results[1:]


def _name_layer(p: Printer, value: ir.Value, label: str) -> bool:
    """Keras names an output after its layer. That will do, unless the layer has another name."""
    tree, index = p.expressions.get(value, (None, 0))
    match tree:
        case ast.Call(ast.Call(ast.Attribute(ast.Name("layers")), keywords=keywords)) if (
            index is None
        ):
            own = next((ast.unparse(item.value) for item in keywords if item.arg == "name"), None)
        case _:
            return False
    if own is None:
        keywords.append(ast.keyword("name", trees.parsed(repr(label))))
    elif (member := p.members.get(own)) and identifier(member.path, "") == label:
        member.name = label
        p.script.outputs.add(member)
    else:
        return False
    return True
