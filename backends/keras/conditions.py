"""Prints the layer that checks the model's conditions on its input sizes."""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence

from irconv.backends.conditions import Check
from irconv.backends.keras import snippets
from irconv.backends.keras.printer import Printer


def print_checks(p: Printer, checks: Sequence[Check]) -> None:
    """Pass all inputs through the layer, so that no output can be computed without it."""
    single = len(p.inputs) == 1
    names = {x: "inputs" if single else f"inputs[{i}]" for i, x in enumerate(p.inputs)}
    lines = []
    for check in checks:
        tree = _OnTensors().visit(check.code(lambda x, axis: p.axis_size(names[x], axis)))
        lines.append(f"self.require({ast.unparse(tree)}, {check.message!a})")
    name = p.script.definitions.claim("CheckSizes").replace("_", "")
    p.script.classes[name] = snippets.CHECK_SIZES.format(name=name, checks="\n        ".join(lines))
    given = ", ".join(p[x] for x in p.inputs)
    layer = f"{name}(name={p.script.name('check_sizes')!r})"
    results = p.let(
        f"{layer}({given if single else f'[{given}]'})", len(p.inputs), may_inline=False
    )
    for x, variable in zip(p.inputs, results.split(", "), strict=True):
        p.bind([x], variable)


class _OnTensors(ast.NodeTransformer):
    """Sizes are tensors in a TensorFlow graph, where `and` and `or` do not work."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        symbol = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        return functools.reduce(lambda a, b: ast.BinOp(a, symbol, b), map(self.visit, node.values))
