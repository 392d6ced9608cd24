"""Prints a graph, or a part of one, as a function that builds a `keras.Model`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from irconv.backends.keras import size_checks, snippets
from irconv.backends.keras.ports import Ports, print_inputs, print_outputs
from irconv.backends.keras.printer import Printer
from irconv.backends.keras.script import Script
from irconv.backends.printer import cache
from irconv.backends.printer.calls import call, one_or_list
from irconv.core import blocks
from irconv.core.blocks import Block
from irconv.core.graph import captures, is_constant, present, subgraphs
from irconv.core.names import identifier
from irconv.core.ops import families
from irconv.core.ops.operators import LINEAR, plain_kind
from irconv.core.shapes.elements import elements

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
    ports: Ports | None = None,
    runs_once: bool = False,
) -> None:
    """Add a function to `script.models`. Only the outermost model has `ports`.

    Verification can watch the values only if the model `runs_once` in each call.
    """
    p = Printer(script, inputs, ports.inputs if ports else ())
    placeholders = print_inputs(p, ports)
    if ports and ports.checks:
        if placeholders[1:]:  # so that the checked tensors can have the inputs' names
            placeholders = [p.let(one_or_list(placeholders), may_inline=False)]
            p.body.hint(placeholders[0], "inputs")
        size_checks.print_checks(p, ports.checks, ports.past)
    if len(segments := _segments(items)) > 1:
        for segment in segments:
            _print_nested(p, "part", segment, runs_once)
    else:
        for inner, run in blocks.by_models(items, _takes_no_sizes):
            if inner:
                _print_nested(p, identifier(inner.path[0], "model"), run, runs_once)
            else:
                p.print_items(run)
    results, present = print_outputs(p, outputs, ports)
    own_name = None if ports else repr(script.name(name))
    model: str = call("keras.Model", one_or_list(placeholders), one_or_list(results), name=own_name)
    if ports and script.constants:
        script.helpers[snippets.WITH_CONSTANTS] = None
        model = call("with_constants", model)
    if ports and snippets.WITH_STATISTICS in script.helpers:
        model = call("with_statistics", model)
    if ports and script.is_eager:
        model = p.let(model, may_inline=False)
        p.body.hint(model, "model")
        p.body.add(f"{model}.compile('sgd', run_eagerly=True, jit_compile=False)")
    p.body.add(f"return {model}")
    script.models[name] = routine = p.routine(Block("Model", (), list(items)))
    if present:
        cache.collect(routine.statements, present)
    if not runs_once:
        routine.may_repeat()


def _reads(node: ir.Node) -> list[ir.Value]:
    return [*present(node), *(value for body in subgraphs(node) for value in captures(body))]


def depth(nodes: Iterable[ir.Node], depths: dict[ir.Value, int]) -> int:
    """The depth in Keras operations that the nodes reach. Reads and updates `depths`."""
    deepest = 0
    for node in nodes:
        own = 1 if plain_kind(node) in _ONE_OPERATION else 2
        own += max((depths.get(value, 0) for value in _reads(node)), default=0)
        depths |= dict.fromkeys(node.outputs, own)
        deepest = max(deepest, own)
    return deepest


def _segments(items: Sequence[ir.Node | Block]) -> list[list[ir.Node | Block]]:
    """Split the items into consecutive runs, each at most `DEEPEST` operations deep."""
    segments: list[list[ir.Node | Block]] = [[]]
    depths: dict[ir.Value, int] = {}
    for item in items:
        nodes = list(item.nodes()) if isinstance(item, Block) else [item]
        if depth(nodes, depths) > DEEPEST:
            segments.append([])
            depth(nodes, depths := {})
        segments[-1].append(item)
    return segments


def _takes_no_sizes(item: Block) -> bool:
    """Whether the block can be a `keras.Model`, whose inputs are tensors."""
    nodes = set(item.nodes())
    given = [x for node in nodes for x in _reads(node) if x.producer() not in nodes]
    return all(is_constant(x) or elements(x) is None for x in given)


def _print_nested(p: Printer, wanted: str, items: list[ir.Node | Block], runs_once: bool) -> None:
    nodes = list(Block("", (), items).nodes())
    inside = {inner for node in nodes for body in subgraphs(node) for inner in body.all_nodes()}
    inside.update(nodes)
    read = [value for node in nodes for value in _reads(node)]
    read = [value for value in read if value.producer() not in inside and not is_constant(value)]
    inputs = [*(dict.fromkeys(read) or p.inputs[:1]), *p.script.ties.hoisted(nodes)]
    made = (value for node in nodes for value in node.outputs)
    outputs = [v for v in made if v.is_graph_output() or not inside.issuperset(v.consumers())]
    name = p.script.definitions.claim(
        f"{wanted}_model" if wanted in p.parameters.values() else wanted
    )
    function(p.script, name, items, inputs, outputs, runs_once=runs_once)
    p.bind(outputs, f"{name}()({one_or_list([p[value] for value in inputs])})", may_inline=False)
