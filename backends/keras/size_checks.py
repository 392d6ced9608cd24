"""Prints the checks of a model's conditions on its sizes."""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence

import onnx_ir as ir

from irconv.backends import conditions
from irconv.backends.conditions import Check
from irconv.backends.keras import snippets
from irconv.backends.keras.printer import Printer
from irconv.backends.printer.calls import call, one_or_all, one_or_list
from irconv.core.graph import rank

Axis = tuple[ir.Value, int]


def print_checks(p: Printer, checks: Sequence[Check], past: Sequence[ir.Value]) -> None:
    """Inputs pass through the checks, so that those always run. A cache stays as it is."""
    others = [check for check in checks if not _multiple(check, past)]
    if all(_sides(check, past) for check in others):
        for count, x, axis in filter(None, (_multiple(check, past) for check in checks)):
            _pass_through(p, call(p.helper("multiple_of"), count, p[x], axis), [x])
        groups = conditions.by_shapes(others)
        if all(pairs := [*map(conditions.alike_inputs, groups)]):
            for x, y in filter(None, pairs):
                _pass_through(p, call(p.helper("equal_shapes"), p[x], p[y]), [x, y])
        else:
            for first, *summed in (_sides(check, past) for check in others):
                _print_equality(p, first, summed)
        return
    inputs = [x for x in p.inputs if x not in past[1:]]
    names = {x: f"inputs[{i}]" if inputs[1:] else "inputs" for i, x in enumerate(inputs)}
    lines = []
    for check in checks:
        tree = _OnTensors().visit(check.code(lambda x, axis: p.axis_size(names[x], axis)))
        lines.append(f"self.require({ast.unparse(tree)}, {check.message!a})")
    name = p.script.definitions.claim("CheckSizes").replace("_", "")
    p.script.classes[name] = snippets.CHECK_SIZES.format(name=name, checks="\n        ".join(lines))
    layer = f"{name}(name={p.script.name('check_sizes')!r})"
    _pass_through(
        p,
        call(layer, one_or_list([p[x] for x in inputs])),
        [None if x in past else x for x in inputs],
    )


def _multiple(check: Check, past: Sequence[ir.Value]) -> tuple[int, ir.Value, int] | None:
    """The count, the input and the axis of a condition such as `H % 8 == 0`."""
    match check.tree:
        case ast.Compare(
            ast.BinOp(ast.Name(size), ast.Mod(), ast.Constant(int(count))),
            [ast.Eq()],
            [ast.Constant(0)],
        ) if count > 0 and check.axes[size][0] not in past:
            return count, *check.axes[size]
    return None


def _sides(check: Check, past: Sequence[ir.Value]) -> list[Axis]:
    """The axes of `L == L_mask`, or of a decoder's `T == P + L`. Other conditions give none."""
    match check.tree:
        case ast.Compare(
            ast.Name(total), [ast.Eq()], [ast.BinOp(ast.Name(a), ast.Add(), ast.Name(b))]
        ):
            found = [check.axes[name] for name in (total, a, b)] if past else []
            return found if found and found[0][0] not in past else []
    return [] if any(x in past for x, _ in check.equal_axes) else check.equal_axes


def _print_equality(p: Printer, first: Axis, summed: Sequence[Axis]) -> None:
    """Stock operations can check these, so the model loads without a custom layer."""
    other: ir.Value | None
    other, axis = summed[0]
    code = p[other]
    if summed[1:]:
        lines = [
            call("ops.any", p[x], one_or_all([i for i in range(rank(x)) if i != own]))
            for x, own in summed
        ]
        code, other, axis = p.let(f"ops.concatenate([{', '.join(lines)}])"), None, 0
        p.body.hint(code, "tokens")
    _pass_through(
        p, call(p.helper("equal_sizes"), p[first[0]], first[1], code, axis), [first[0], other]
    )


def _pass_through(p: Printer, code: str, values: Sequence[ir.Value | None]) -> None:
    names = dict(zip(p.inputs, p.parameters.values(), strict=False))
    results = p.let(code, len(values), may_inline=False).split(", ")
    for value, variable in zip(values, results, strict=True):
        if value is not None:
            p.bind([value], variable)
            p.body.hint(variable, names[value])


class _OnTensors(ast.NodeTransformer):
    """Sizes are tensors in a TensorFlow graph, where `and` and `or` do not work."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        symbol = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        return functools.reduce(lambda a, b: ast.BinOp(a, symbol, b), map(self.visit, node.values))
