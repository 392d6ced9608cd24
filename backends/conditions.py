"""Turns the model's conditions on free sizes into checks that a target can run."""

from __future__ import annotations

import ast
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from irconv.backends.printer.trees import parsed, replace_names
from irconv.core.constraints import Constraints
from irconv.core.constraints.conditions import links, negation
from irconv.core.errors import UnsupportedError
from irconv.core.graph import dims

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

    @property
    def equal_axes(self) -> list[tuple[ir.Value, int]]:
        """The axes of a condition such as `L == L_mask`, if they are on two inputs. Else none."""
        match self.tree:
            case ast.Compare(ast.Name(left), [ast.Eq()], [ast.Name(right)]):
                if self.axes[left][0] is not self.axes[right][0]:
                    return [self.axes[left], self.axes[right]]
        return []

    @property
    def defined(self) -> tuple[ir.Value, int, Check] | None:
        """For `L == L_mask` or `T == P + L`: the axis that must fit, and the size that it needs."""
        match self.tree:
            case ast.Compare(ast.Name() as size, [ast.Eq()], [ast.Name(name)]):
                return *self.axes[name], replace(self, tree=size)
            case ast.Compare(ast.Name(name), [ast.Eq()], [ast.BinOp() as total]):
                return *self.axes[name], replace(self, tree=total)
        return None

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


def by_shapes(found: Sequence[Check]) -> list[list[Check]]:
    """Group the checks that together give an input's whole shape. Others stay alone."""
    groups: dict[object, list[Check]] = {}
    for check in found:
        groups.setdefault(check.defined[0] if check.defined else check.text, []).append(check)
    return [part for group in groups.values() for part in _if_whole(group)]


def _if_whole(group: list[Check]) -> list[list[Check]]:
    defined = [check.defined for check in group if check.defined]
    if defined[1:]:
        free = [axis for axis, size in enumerate(dims(defined[0][0])) if not isinstance(size, int)]
        if sorted(axis for _, axis, _ in defined) == free:
            return [group]
    return [[check] for check in group]


def alike_inputs(group: Sequence[Check]) -> tuple[ir.Value, ir.Value] | None:
    """The two inputs of which a group of `by_shapes` says that they have one shape, if it does."""
    pairs = [check.equal_axes for check in group]
    if not group[1:] or not all(pair and pair[0][1] == pair[1][1] for pair in pairs):
        return None
    x, y = pairs[0][0][0], pairs[0][1][0]
    fixed = [[size if isinstance(size, int) else None for size in dims(z)] for z in (x, y)]
    return (x, y) if fixed[0] == fixed[1] and all(pair[0][0] is x for pair in pairs) else None


def text_of(group: Sequence[Check]) -> str:
    """The conditions as one, in the form that `--assume` takes."""
    return " and ".join(check.text for check in group)


def _without_chains(tree: ast.expr) -> ast.expr:
    """Split chains of comparisons, which tensors do not support."""
    match tree:
        case ast.BoolOp(op, items):
            return ast.BoolOp(op, [_without_chains(item) for item in items])
        case ast.Compare(ops=[_, _, *_]):
            parts = (ast.Compare(a, [op], [b]) for a, op, b in links(tree))
            return ast.BoolOp(ast.And(), [copy.deepcopy(part) for part in parts])
    return tree
