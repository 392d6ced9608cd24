"""Prints a graph, or a stretch of one, as a function that builds a `keras.Model`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from irconv.backends.conditions import Check
from irconv.backends.keras import snippets
from irconv.backends.keras.conditions import print_checks
from irconv.backends.keras.printer import Printer, dtype_name, shape_of
from irconv.backends.keras.script import Script
from irconv.backends.printer.literals import call, unless
from irconv.core.blocks import Block
from irconv.core.graph import captures, is_constant, present, subgraphs
from irconv.core.ops import families
from irconv.core.ops.operators import LINEAR, plain_kind

# Keras walks a model recursively, and fails near a depth of 1,000 operations.
DEEPEST = 600
_ONE_OPERATION = families.SPATIAL | families.UNARY | {LINEAR, "Add", "Clip", "Concat", "Mul"}


def function(
    script: Script,
    name: str,
    items: Sequence[ir.Node | Block],
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    *,
    ports: tuple[Sequence[str], Sequence[str]] = ((), ()),
    runs_once: bool = False,
    checks: Sequence[Check] = (),
) -> None:
    """`ports` has the layer names of the inputs and the outputs, for the outermost model.

    Only where the model `runs_once` in a call do its values have places.
    """
    p = Printer(script, inputs, ports[0])
    labels: Sequence[str | None] = [repr(label) for label in ports[0]] or [None] * len(inputs)
    for value, label in zip(inputs, labels, strict=True):
        element = unless(dtype_name(value), "'float32'")
        code = call("keras.Input", batch_shape=shape_of(value), dtype=element, name=label)
        p.body.add(f"{p[value]} = {code}")
    placeholders = [p[value] for value in inputs]
    if checks:
        print_checks(p, checks)
    if len(stretches := _stretches(items)) == 1:
        p.print_items(items)
    else:
        for stretch in stretches:
            _print_nested(p, stretch, runs_once)
    results = [p[value] for value in outputs]
    for index, label in enumerate(ports[1]):
        results[index] = p.let(
            p.layer(outputs[index], "Identity", name=repr(label)), may_inline=False
        )
    model = call(
        "keras.Model",
        one_or_list(placeholders),
        one_or_list(results),
        name=None if ports[0] else repr(script.name(name)),
    )
    if ports[0] and script.constants:
        script.helpers[snippets.WITH_CONSTANTS] = None
        model = call("with_constants", model)
    if ports[0] and snippets.WITH_STATISTICS in script.helpers:
        model = call("with_statistics", model)
    if ports[0] and script.is_eager:
        model = p.let(model, may_inline=False)
        p.body.add(f"{model}.compile('sgd', run_eagerly=True, jit_compile=False)")
    p.body.add(f"return {model}")
    script.models[name] = p.routine(Block("Model", (), list(items)))
    if not runs_once:
        p.expressions.clear()


def one_or_list(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"[{', '.join(items)}]"


def _reads(node: ir.Node) -> list[ir.Value]:
    return [*present(node), *(value for body in subgraphs(node) for value in captures(body))]


def depth(nodes: Iterable[ir.Node], depths: dict[ir.Value, int]) -> int:
    """How deep the nodes go, on from the `depths` of earlier values. Adds their own."""
    deepest = 0
    for node in nodes:
        own = 1 if plain_kind(node) in _ONE_OPERATION else 2
        own += max((depths.get(value, 0) for value in _reads(node)), default=0)
        depths |= dict.fromkeys(node.outputs, own)
        deepest = max(deepest, own)
    return deepest


def _stretches(items: Sequence[ir.Node | Block]) -> list[list[ir.Node | Block]]:
    """Cut the items into runs that are each shallow enough."""
    stretches: list[list[ir.Node | Block]] = [[]]
    depths: dict[ir.Value, int] = {}
    for item in items:
        nodes = list(item.nodes()) if isinstance(item, Block) else [item]
        if depth(nodes, depths) > DEEPEST:
            stretches.append([])
            depth(nodes, depths := {})
        stretches[-1].append(item)
    return stretches


def _print_nested(p: Printer, items: list[ir.Node | Block], runs_once: bool) -> None:
    nodes = list(Block("", (), items).nodes())
    inside = {inner for node in nodes for body in subgraphs(node) for inner in body.all_nodes()}
    inside.update(nodes)
    read = (
        v
        for node in nodes
        for v in _reads(node)
        if v.producer() not in inside and not is_constant(v)
    )
    inputs = [*(dict.fromkeys(read) or p.inputs[:1]), *p.script.ties.hoisted(nodes)]
    made = (value for node in nodes for value in node.outputs)
    outputs = [v for v in made if v.is_graph_output() or not inside.issuperset(v.consumers())]
    name = p.script.definitions.claim("part")
    function(p.script, name, items, inputs, outputs, runs_once=runs_once)
    p.bind(outputs, f"{name}()({one_or_list([p[value] for value in inputs])})", may_inline=False)
