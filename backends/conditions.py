"""Turns the model's conditions on free sizes into checks that a target can run."""

from __future__ import annotations

import ast
import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from irconv.backends.printer.trees import parsed, replace_names
from irconv.core.constraints import Constraints
from irconv.core.constraints.conditions import links, negation
from irconv.core.errors import UnsupportedError

_OPERATORS: dict[type, str] = {
    **{ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Mod: "Mod"},
    **{ast.Eq: "Equal", ast.Lt: "Less", ast.LtE: "LessOrEqual", ast.And: "And", ast.Or: "Or"},
    **{ast.Gt: "Greater", ast.GtE: "GreaterOrEqual"},
}

AxisReader = Callable[[ir.Value, int], Any]  # gives the size of an input's axis


@dataclass(frozen=True)
class Check:
    """One condition, with the input axis that holds each of its sizes."""

    text: str
    tree: ast.expr  # single comparisons, joined by `and` and `or`
    axes: Mapping[str, tuple[ir.Value, int]]

    @property
    def message(self) -> str:
        """The text of the error that the built model raises."""
        return f"This model needs {self.text}"

    def code(self, size: AxisReader, negated: bool = False) -> ast.expr:
        """The condition as a Python expression. `size` returns the code that reads an axis."""
        tree = copy.deepcopy(negation(self.tree) if negated else self.tree)
        return replace_names(tree, lambda name: parsed(size(*self.axes[name])))

    def statement(self, size: AxisReader) -> str:
        """Python that raises a ValueError where the condition does not hold."""
        test = ast.unparse(self.code(size, negated=True))
        return f"if {test}:\n    raise ValueError({self.message!a})"

    def evaluate(self, size: AxisReader, apply: Callable[..., Any]) -> Any:
        """Compute the condition in a graph.

        `apply(operator, *operands)` adds an ONNX operator, whose operands may be Python ints.
        """

        def visit(tree: ast.expr) -> Any:
            match tree:
                case ast.Constant(int(number)):
                    return number
                case ast.Name(name):
                    return size(*self.axes[name])
                case ast.UnaryOp(ast.USub(), operand):
                    return apply("Sub", 0, visit(operand))
                case ast.BinOp(left, ast.FloorDiv(), right):  # ONNX's Div rounds towards zero
                    a, b = visit(left), visit(right)
                    return apply("Div", apply("Sub", a, apply("Mod", a, b)), b)
                case ast.Compare(left, [ast.NotEq()], [right]):
                    return apply("Not", apply("Equal", visit(left), visit(right)))
                case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
                    type(op) in _OPERATORS
                ):
                    return apply(_OPERATORS[type(op)], visit(left), visit(right))
                case ast.BoolOp(op, items):
                    join = functools.partial(apply, _OPERATORS[type(op)])
                    return functools.reduce(join, map(visit, items))
            raise UnsupportedError(f"A graph cannot check the condition {self.text!r}.")

        return visit(self.tree)


def checks(model: ir.Model) -> list[Check]:
    """One check for each condition that the model may rely on."""
    axes: dict[str, tuple[ir.Value, int]] = {}
    for value in model.graph.inputs:
        for axis, size in enumerate(value.shape or ()):
            axes.setdefault(str(size), (value, axis))
    found = []
    for condition in Constraints.of(model).required:
        if missing := sorted(condition.names - axes.keys()):
            raise UnsupportedError(
                f"The condition {condition.text!r} cannot be checked: "
                f"no input has a size named {missing[0]}."
            )
        tree = _without_chains(parsed(condition.text))
        found.append(Check(condition.text, tree, {name: axes[name] for name in condition.names}))
    return found


def _without_chains(tree: ast.expr) -> ast.expr:
    """Split chains of comparisons, which tensors do not support."""
    match tree:
        case ast.BoolOp(op, items):
            return ast.BoolOp(op, [_without_chains(item) for item in items])
        case ast.Compare(ops=[_, _, *_]):
            parts = (ast.Compare(a, [op], [b]) for a, op, b in links(tree))
            return ast.BoolOp(ast.And(), [copy.deepcopy(part) for part in parts])
    return tree
