"""Rewrites Python that would fix a free size, so that it computes with the size instead.

    int(h / 2)              ->  sym_int(h / 2)
    2 * h + (h > 8)         ->  2 * h + min(max(h - 8, 0), 1)
    if h > 8: pad = 3       ->  pad = pad + min(max(h - 8, 0), 1) * (3 - pad)
    if h < 8: x = F.pad(x, (0, 8 - h))  ->  x = F.pad(x, (0, min(max(8 - h, 0), 1) * (8 - h)))

Each new form first tests whether its value is symbolic. If not, it does what the old code did.
"""

from __future__ import annotations

import ast
import operator
import sys
from typing import Any

import torch

HELPERS = "_irconv_symbolic"  # the global name under which rewritten code finds this module
MODULE = sys.modules[__name__]
_TEST = "_irconv_test"
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_COMPARISONS = {"Eq": "eq", "NotEq": "ne", "Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge"}


def is_free(x: Any) -> bool:
    """Whether the value is an integer or a flag that depends on a size."""
    return isinstance(x, torch.SymInt | torch.SymBool)


def is_integer(x: Any) -> bool:
    """Whether the value is a whole number, be it symbolic or not."""
    return type(x) in (int, torch.SymInt)


def select(test: Any, if_true: Any, if_false: Any) -> Any:
    """`if_true if test else if_false`, which leaves the test open if both are integers."""
    if not (is_integer(if_true) and is_integer(if_false)):
        return if_true if test else if_false
    if type(if_true) is type(if_false) is int and if_true == if_false:
        return if_true
    return if_false + _as_number(test) * (if_true - if_false)


def compare(name: str, a: Any, b: Any) -> Any:
    """Compare sizes to 0 or 1, by arithmetic. PyTorch cannot test the result of `sym_ite`."""
    if not (is_integer(a) and is_integer(b) and (is_free(a) or is_free(b))):
        return getattr(operator, name)(a, b)
    if name in ("eq", "ne"):
        differs = torch.sym_min(torch.sym_max(a - b, b - a), 1)
        return differs if name == "ne" else 1 - differs
    excess = (a - b if name in ("gt", "ge") else b - a) + (name in ("ge", "le"))
    return torch.sym_min(torch.sym_max(excess, 0), 1)


def is_pad(function: Any) -> bool:
    """Whether the function is PyTorch's, which changes nothing if all amounts are 0."""
    return function is torch.nn.functional.pad


def truth(x: Any) -> Any:
    """A size as 1 unless it is 0. Anything else stays as it is."""
    return compare("ne", x, 0) if isinstance(x, torch.SymInt) else x


def _as_number(x: Any) -> Any:
    return torch.sym_ite(x, 1, 0) if isinstance(x, torch.SymBool) else x


def convert(kind: Any, x: Any) -> Any:
    """`kind(x)`, where `kind` is what the code calls `int` or `float`."""
    if isinstance(x, _SYMBOLIC) and kind in (int, float):
        return (torch.sym_int if kind is int else torch.sym_float)(_as_number(x))
    return kind(x)


class Rewriter(ast.NodeTransformer):
    """Rewrites one function's syntax tree. Every line keeps its number."""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.Call(func=ast.Name(id="int" | "float"), args=[x], keywords=[]):
                if not isinstance(x, ast.Starred | ast.Constant):
                    return ast.copy_location(_call("convert", node.func, x), node)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.Add | ast.Sub | ast.Mult):
            node.left, node.right = _compared(node.left), _compared(node.right)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        if not (_is_arithmetic(node.body) and _is_arithmetic(node.orelse)):
            return node
        chosen = _call("select", _test(), node.body, node.orelse)
        as_written = ast.IfExp(_test(), node.body, node.orelse)
        return ast.copy_location(ast.IfExp(_is_free(node.test), chosen, as_written), node)

    def visit_If(self, node: ast.If) -> ast.stmt:
        if padded := _padding(node):
            return ast.copy_location(padded, node)
        body, orelse = ([_assignment(x) for x in side] for side in (node.body, node.orelse))
        self.generic_visit(node)
        if None in body or None in orelse:
            return node
        merged = _merged([*filter(None, body)], [*filter(None, orelse)])
        # `+=` changes a tensor or a list in place, which an assignment would not.
        updated = (x.target for x in node.body + node.orelse if isinstance(x, ast.AugAssign))
        tests = [_is_free(node.test), *(_call("is_integer", _loaded(x)) for x in updated)]
        test = ast.BoolOp(ast.And(), tests) if len(tests) > 1 else tests[0]
        as_written = ast.If(_test(), node.body, node.orelse)
        return ast.copy_location(ast.If(test, merged, [as_written]), node)


def _padding(node: ast.If) -> ast.If | None:
    """The new form of `if test: x = F.pad(x, amounts)`, or None for any other `if`."""
    match node:
        case ast.If(
            body=[ast.Assign(targets=[ast.Name() as x], value=ast.Call() as call)], orelse=[]
        ):
            pass
        case _:
            return None
    match call.args:
        case [ast.Name(id=x.id) as given, ast.Tuple(elts=amounts) | ast.List(elts=amounts), *rest]:
            settings = [*rest, *(keyword.value for keyword in call.keywords)]
        case _:
            return None
    settings = [item for item in settings if not isinstance(item, ast.Constant)]
    if not all(map(_is_arithmetic, (call.func, *amounts, *settings))):
        return None
    chosen = ast.List([_call("select", _test(), n, ast.Constant(0)) for n in amounts], ast.Load())
    always = ast.Assign([x], ast.Call(call.func, [given, chosen, *rest], call.keywords))
    test = ast.BoolOp(ast.And(), [_is_free(node.test), _call("is_pad", call.func)])
    return ast.If(test, [always], [ast.If(_test(), node.body, [])])


def _merged(
    body: list[tuple[ast.expr, ast.expr]], orelse: list[tuple[ast.expr, ast.expr]]
) -> list[ast.stmt]:
    """Both sides' assignments, each of which keeps the old value if its side does not run."""
    if len(body) == len(orelse) == 1 and ast.dump(body[0][0]) == ast.dump(orelse[0][0]):
        choices = [(*body[0], orelse[0][1])]  # there may be no old value
    else:
        choices = [(target, value, _loaded(target)) for target, value in body]
        choices += [(target, _loaded(target), value) for target, value in orelse]
    return [ast.Assign([x], _call("select", _test(), a, b)) for x, a, b in choices]


def _assignment(statement: ast.stmt) -> tuple[ast.expr, ast.expr] | None:
    """The target and the value of a statement that sets a variable or an item by arithmetic."""
    match statement:
        case ast.Assign(targets=[target], value=value):
            pass
        case ast.AugAssign(target=target, op=how, value=step):
            value = ast.BinOp(_loaded(target), how, step)
        case _:
            return None
    is_local = isinstance(target, ast.Name | ast.Subscript)
    return (target, value) if is_local and all(map(_is_arithmetic, (target, value))) else None


def _is_arithmetic(node: ast.expr) -> bool:
    """Whether the expression has no effect, so that it may be computed where it is not needed."""
    match node:
        case ast.Name() | ast.Constant(value=int() | float()):
            return True
        case ast.Call(func=ast.Attribute(value=x, attr="size"), args=axes, keywords=[]):
            return all(map(_is_arithmetic, (x, *axes)))
        case ast.Attribute(value=x) | ast.UnaryOp(op=ast.USub(), operand=x):
            return _is_arithmetic(x)
        case (
            ast.Subscript(value=a, slice=b)
            | ast.BinOp(left=a, op=ast.Add() | ast.Sub() | ast.Mult(), right=b)
        ):
            return _is_arithmetic(a) and _is_arithmetic(b)
        case ast.BinOp(left=a, op=ast.FloorDiv() | ast.Mod(), right=b):
            # A divisor that depends on a size may be 0 on the side that does not run.
            is_fixed = isinstance(b, ast.Constant) or ast.unparse(b).startswith("self.")
            return is_fixed and _is_arithmetic(a) and _is_arithmetic(b)
    return False


def _call(helper: str, *args: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(ast.Name(HELPERS, ast.Load()), helper, ast.Load()), [*args], [])


def _compared(node: ast.expr) -> ast.expr:
    match node:
        case ast.Compare(left=a, ops=[how], comparators=[b]) if type(how).__name__ in _COMPARISONS:
            return _call("compare", ast.Constant(_COMPARISONS[type(how).__name__]), a, b)
    return node


def _is_free(test: ast.expr) -> ast.expr:
    """Also keeps the test's value, as 0 or 1 if it is a size, for the code that follows."""
    flag = _compared(test) if isinstance(test, ast.Compare) else _call("truth", test)
    return _call("is_free", ast.NamedExpr(ast.Name(_TEST, ast.Store()), flag))


def _test() -> ast.expr:
    return ast.Name(_TEST, ast.Load())


def _loaded(target: ast.expr) -> ast.expr:
    if isinstance(target, ast.Subscript):
        return ast.Subscript(target.value, target.slice, ast.Load())
    if isinstance(target, ast.Attribute):
        return ast.Attribute(target.value, target.attr, ast.Load())
    return ast.Name(ast.unparse(target), ast.Load())
