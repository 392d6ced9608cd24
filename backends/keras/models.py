"""Prints a graph, or a part of one, as a function that builds a `keras.Model`."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from irconv.backends.conditions import Check
from irconv.backends.keras import snippets
from irconv.backends.keras.printer import Printer, dtype_name, shape_of
from irconv.backends.keras.script import Script
from irconv.backends.printer.calls import call, unless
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
    """Add a function to `script.models`. `ports` names the outermost model's inputs and outputs.

    Verification can watch the values only if the model `runs_once` in each call.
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
    if len(segments := _segments(items)) == 1:
        p.print_items(items)
    else:
        for segment in segments:
            _print_nested(p, segment, runs_once)
    results = [p[value] for value in outputs]
    for index, label in enumerate(ports[1]):
        named = p.layer(outputs[index], "Identity", name=repr(label))
        results[index] = p.let(named, may_inline=False)
    own_name = None if ports[0] else repr(script.name(name))
    model: str = call("keras.Model", one_or_list(placeholders), one_or_list(results), name=own_name)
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
    """Write a single item bare, and several as a list."""
    return items[0] if len(items) == 1 else f"[{', '.join(items)}]"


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


def _print_nested(p: Printer, items: list[ir.Node | Block], runs_once: bool) -> None:
    nodes = list(Block("", (), items).nodes())
    inside = {inner for node in nodes for body in subgraphs(node) for inner in body.all_nodes()}
    inside.update(nodes)
    read = [value for node in nodes for value in _reads(node)]
    read = [value for value in read if value.producer() not in inside and not is_constant(value)]
    inputs = [*(dict.fromkeys(read) or p.inputs[:1]), *p.script.ties.hoisted(nodes)]
    made = (value for node in nodes for value in node.outputs)
    outputs = [v for v in made if v.is_graph_output() or not inside.issuperset(v.consumers())]
    name = p.script.definitions.claim("part")
    function(p.script, name, items, inputs, outputs, runs_once=runs_once)
    p.bind(outputs, f"{name}()({one_or_list([p[value] for value in inputs])})", may_inline=False)


def print_checks(p: Printer, checks: Sequence[Check]) -> None:
    """Print a layer that checks the input sizes. All inputs pass through it, so it always runs."""
    if all(pairs := [_equal_axes(check) for check in checks]):
        return _print_equalities(p, pairs)
    single = len(p.inputs) == 1
    names = {x: "inputs" if single else f"inputs[{i}]" for i, x in enumerate(p.inputs)}
    lines = []
    for check in checks:
        tree = _OnTensors().visit(check.code(lambda x, axis: p.axis_size(names[x], axis)))
        lines.append(f"self.require({ast.unparse(tree)}, {check.message!a})")
    name = p.script.definitions.claim("CheckSizes").replace("_", "")
    p.script.classes[name] = snippets.CHECK_SIZES.format(name=name, checks="\n        ".join(lines))
    given = one_or_list([p[x] for x in p.inputs])
    layer = f"{name}(name={p.script.name('check_sizes')!r})"
    results = p.let(call(layer, given), len(p.inputs), may_inline=False)
    for x, variable in zip(p.inputs, results.split(", "), strict=True):
        p.bind([x], variable)


def _equal_axes(check: Check) -> list[tuple[ir.Value, int]]:
    """The axes of a condition such as `L == L_mask`, if they are on two inputs. Otherwise none."""
    match check.tree:
        case ast.Compare(ast.Name(left), [ast.Eq()], [ast.Name(right)]):
            if check.axes[left][0] is not check.axes[right][0]:
                return [check.axes[left], check.axes[right]]
    return []


def _print_equalities(p: Printer, pairs: Sequence[list[tuple[ir.Value, int]]]) -> None:
    """Stock operations can check these, so the model loads without a custom layer."""
    p.script.helpers[snippets.EQUAL_SIZES] = None
    for (x, x_axis), (y, y_axis) in pairs:
        results = p.let(call("equal_sizes", p[x], x_axis, p[y], y_axis), 2, may_inline=False)
        for value, variable in zip((x, y), results.split(", "), strict=True):
            p.bind([value], variable)


class _OnTensors(ast.NodeTransformer):
    """Sizes are tensors in a TensorFlow graph, where `and` and `or` do not work."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        symbol = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        return functools.reduce(lambda a, b: ast.BinOp(a, symbol, b), map(self.visit, node.values))
