"""Prints a graph as one Python function. A target adds its table and its framework's spelling."""

from __future__ import annotations

import abc
import ast
import builtins
import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import sympy

from irconv.backends.printer import calls, roles
from irconv.backends.printer.body import Body
from irconv.backends.printer.sizes import Size, extreme
from irconv.backends.printer.statements import Statement, variables
from irconv.core import provenance
from irconv.core.graph import (
    Dim,
    array,
    dims,
    dtype,
    ints,
    is_constant,
    kind,
    present,
    rank,
    scalar,
    static_shape,
)
from irconv.core.names import Namespace, identifier
from irconv.core.ops.support import Table
from irconv.core.shapes import sizes
from irconv.core.shapes.elements import elements, is_size_like, of_constant
from irconv.core.shapes.symbols import is_nonnegative, to_dim

LONGEST_SIZE = 200  # characters; longer shape arithmetic is done on tensors
_EXTREME = re.compile(r"\b_(min|max)\(")
_AXIS = re.compile(r"\b_axis(\d+)\b")
_NUMBER = re.compile(r"\b\d+\b")
_FORMULA = re.compile(r"\b_formula(\d+)\b")
# Names that generated functions rely on, which a parameter must not hide.
_USED = """
    F PACKAGE Tensor keras layer layers math ml_dtypes nn np ops self torch
    apply_rotary apply_rotary_pairs causal_mask channels_first equal_shapes equal_sizes multiple_of
    grouped_linear numpy_tensor quantize quantize_dynamic shaped_weight size stored weight
    pad_or_crop position_buckets resize_linear resize_nearest with_constants
"""
RESERVED = [*_USED.split(), *(name for name in dir(builtins) if name != "input")]


class _Formula(NamedTuple):
    dim: Dim
    code: str
    length: int  # of the code, with the formulas in it spelled out


class FunctionPrinter(abc.ABC):
    """Runs the lowerings. Each gets the printer as `p`, and returns the code of the node's results.

    `p[x]` is the code of a tensor. A lowering that binds the outputs itself returns None.
    """

    extreme_call = "{}"  # the function for "min" and for "max" of two sizes
    largest_size = 2**63 - 1

    def __init__(self, table: Table, inputs: Sequence[ir.Value], names: Iterable[str] = ()) -> None:
        self.body, self.inputs = Body(), list(inputs)
        self.expressions: dict[ir.Value, tuple[ast.expr, int | None]] = {}  # and tuple index
        self._table = table
        self._variables = {value: self.body.variable() for value in inputs}
        self._elements: dict[ir.Value, np.ndarray] = {}
        self._axes: list[tuple[ir.Value, int]] = []
        self._axis_numbers: dict[Dim, int] = {}
        self._formulas: list[_Formula] = []
        self._reading: list[ir.Value] = []
        self._nodes: dict[ir.Node, None] = {}
        self._latest: dict[Dim, ir.Value] = {}  # the last tensor to have each free size
        wanted = [identifier(name) for name in names] or roles.of_parameters(inputs)
        namespace = Namespace(RESERVED)
        self.parameters = {
            v: namespace.claim(n) for v, n in zip(self._variables.values(), wanted, strict=False)
        }

    @abc.abstractmethod
    def constant(self, value: ir.Value) -> str:
        """The code of a constant tensor."""

    @abc.abstractmethod
    def tensor_of_sizes(self, value: ir.Value, elements: np.ndarray) -> str:
        """The code that makes a tensor of sizes."""

    def axis_size(self, tensor: str, axis: int) -> str:
        """The code that reads the size of an axis."""
        return f"{tensor}.shape[{axis}]"

    def element(self, tensor: str) -> str:
        """The code that turns an integer tensor of rank 0 into a size."""
        return f"int({tensor})"

    def smaller(self, a: Size | int, b: Size | int) -> Size | int:
        """The smaller of two sizes."""
        return extreme("min", a, b)

    def list_inputs(self, name: str, values: Sequence[ir.Value]) -> None:
        """Take these inputs as the items of one list, and not as parameters."""
        for index, value in enumerate(values):
            del self.parameters[self._variables[value]]
            self._variables[value] = f"{name}[{index}]"

    def print_nodes(self, nodes: Iterable[ir.Node]) -> None:
        """Lower the nodes in order, and append their statements to the body."""
        self._nodes = dict.fromkeys(nodes)
        for node in self._nodes:
            self._reading = present(node)
            self.print_node(node)
        self._reading = []

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[Statement]]:
        """Collect the statements of a branch. Code after the branch cannot use their results."""
        outer = self.body.statements, self._nodes, self._reading, dict(self._latest)
        known, axes = dict(self._variables), set(self._axis_numbers)
        inner = self.body.statements = list[Statement]()
        yield inner
        self.body.statements, self._nodes, self._reading, self._latest = outer
        local = {name.id for item in inner for name in variables(item.tree, ast.Store)}
        self._variables = {v: code for v, code in self._variables.items() if code not in local}
        self._variables |= known
        for dim in self._axis_numbers.keys() - axes:
            del self._axis_numbers[dim]

    def prints(self, node: ir.Node) -> bool:
        """Whether the node belongs to this function."""
        return node in self._nodes

    def print_node(self, node: ir.Node) -> None:
        """Lower one node. Shape arithmetic becomes Python integers, and needs no statement."""
        found = self._computed_sizes(node)
        free = [] if found is None else [item for item in found.flat if isinstance(item, Size)]
        if found is not None and free and all(map(self._is_plain, free)):
            self._elements[node.outputs[0]] = found
        elif (code := self._table.call(self, node)) is not None:
            self.bind(node.outputs if node.op_type == "Split" else node.outputs[:1], code)

    def _computed_sizes(self, node: ir.Node) -> np.ndarray | None:
        y, found = node.outputs[0], sizes.compute(node, self._known_elements, self.size)
        if kind(node) in ("Max", "Min") and is_size_like(y) and len(node.inputs) == 2:
            a, b = map(self._known_elements, present(node))
            if a is not None and b is not None:
                pairs = zip(*(x.flat for x in np.broadcast_arrays(a, b)), strict=True)
                picked = [extreme(kind(node).lower(), *pair) for pair in pairs]
                found = sizes.pack(picked).reshape(static_shape(y) or ())
        if found is None or (inferred := elements(y)) is None:
            return found
        named = list(map(self._named, found.flat, inferred.flat))
        return sizes.pack(named).reshape(found.shape)

    def _named(self, size: Size | int, inferred: sympy.Expr | int) -> Size | int:
        """A placeholder for a formula, so that `resolved` can read it off a tensor that has it."""
        if not isinstance(size, Size):
            return size
        # Inference knows more, such as that `H - 1` is not negative.
        sign = size.is_nonnegative or is_nonnegative(sympy.sympify(inferred))
        if size.code.isidentifier() or isinstance(dim := to_dim(inferred), int):
            return Size(size.code, sign)
        self._formulas.append(_Formula(dim, size.code, self._length(size)))
        return Size(f"_formula{len(self._formulas) - 1}", sign)

    def _is_plain(self, size: Size) -> bool:
        """Whether a formula is short, and the target's sizes can hold its numbers."""
        code = _FORMULA.sub(lambda match: self._formulas[int(match[1])].code, size.code)
        fits = all(int(number) <= self.largest_size for number in _NUMBER.findall(code))
        return fits and self._length(size) <= LONGEST_SIZE

    def _length(self, size: Size) -> int:
        inner = (self._formulas[int(x[1])].length - len(x[0]) for x in _FORMULA.finditer(size.code))
        return len(size.code) + sum(inner)

    def bind(self, values: Sequence[ir.Value], code: str, may_inline: bool = True) -> None:
        """Assign `code` to the values. If there are several, it must evaluate to a tuple."""
        if code.isidentifier():
            self._variables[values[0]] = code
            same = (v for v in self._reading if self._variables.get(v) == code)
            if (earlier := next(filter(self.expressions.__contains__, same), None)) is not None:
                self.expressions[values[0]] = self.expressions[earlier]
            return
        targets = [self.body.variable() for _ in values]
        tree = self.body.assign(targets, self.resolved(code), may_inline)
        for index, (value, target) in enumerate(zip(values, targets, strict=True)):
            self._variables[value] = target
            self.body.describe(target, value)
            self.expressions[value] = tree, index if len(values) > 1 else None
            self._latest |= {dim: value for dim in value.shape or () if not isinstance(dim, int)}

    def bind_counter(self, value: ir.Value, variable: str) -> None:
        """Say that a tensor of one element is the Python integer in a loop's variable."""
        size = sizes.pack([Size(variable, is_nonnegative=True)])
        self._elements[value] = size.reshape((1,) * rank(value))

    def forget_places(self, body: ir.Graph) -> None:
        """A loop computes its tensors many times, so verification cannot watch them."""
        for value in (*body.inputs, *(y for node in body for y in node.outputs)):
            self.expressions.pop(value, None)

    def let(self, code: str, count: int = 1, may_inline: bool = True) -> str:
        """Assign `code` to `count` temporary variables, and return them joined by commas."""
        targets = [self.body.variable() for _ in range(count)]
        self.body.assign(targets, self.resolved(code), may_inline)
        return ", ".join(targets)

    def finish(self) -> list[ast.stmt]:
        return self.body.finish(self.parameters, RESERVED)

    def __getitem__(self, value: ir.Value) -> str:
        if is_constant(value):
            return self.constant(value)
        if value not in self._variables:
            self.bind([value], self.tensor_of_sizes(value, self._elements[value]))
        return self._variables[value]

    def operands(self, *values: ir.Value) -> list[str]:
        """The code of operands that broadcast. Scalars become literals, but one stays a tensor."""
        tensors = [v for v in values if not self.is_number(v)] or [max(values, key=rank)]
        most = max(map(rank, tensors))
        return [self[v] if v in tensors or rank(v) > most else self.number(v) for v in values]

    def is_number(self, value: ir.Value) -> bool:
        """Whether a literal can stand for the value."""
        return scalar(value) is not None and not provenance.is_trained(value)

    def number(self, value: ir.Value) -> str:
        """A literal for a constant of one element, else the tensor."""
        known = scalar(value)
        return self[value] if known is None else f"({calls.number(known, dtype(value))})"

    def sizes(self, value: ir.Value) -> list[Size | int]:
        """The elements of an integer scalar, or of a vector of fixed length."""
        if (known := ints(value)) is not None:
            return list(known)
        if value in self._elements:
            return list(self._elements[value].flat)
        if not (shape := static_shape(value)):
            return [Size(self.element(self[value]))]
        return [Size(self.element(f"{self[value]}[{index}]")) for index in range(shape[0])]

    def size(self, value: ir.Value, axis: int) -> Size | int:
        """The size of an axis: an int if it is static, else a placeholder for `resolved`."""
        if isinstance(dim := dims(value)[axis], int):
            return dim
        if dim not in self._axis_numbers:
            self._axis_numbers[dim] = len(self._axes)
            self._axes.append((value, axis % rank(value)))
        return Size(f"_axis{self._axis_numbers[dim]}", is_nonnegative=True)

    def is_sizes(self, value: ir.Value) -> bool:
        """Whether `sizes` gives the value without reading a tensor's contents."""
        return is_constant(value) or value in self._elements

    def is_never_negative(self, value: ir.Value) -> bool:
        return is_constant(value) and bool((array(value) >= 0).all())

    def resolved(self, code: str) -> str:
        """Replace each size placeholder by code that reads the nearest tensor with that size."""

        def nearest(match: re.Match[str]) -> str:
            first, axis = self._axes[int(match[1])]
            value = self.tensor_with(dims(first)[axis]) or first
            return self.axis_size(self[value], dims(value).index(dims(first)[axis]))

        def read_off(match: re.Match[str]) -> str:
            dim, formula, _ = self._formulas[int(match[1])]
            if (value := self.tensor_with(dim)) is None:
                return _FORMULA.sub(read_off, formula)
            return self.axis_size(self[value], dims(value).index(dim))

        code = _FORMULA.sub(read_off, code)
        code = _EXTREME.sub(lambda match: f"{self.extreme_call.format(match[1])}(", code)
        return _AXIS.sub(nearest, code)

    def tensor_with(self, dim: Dim) -> ir.Value | None:
        """A tensor in scope that has an axis of this size."""
        near = (*self._reading, *self.inputs, self._latest.get(dim))
        known = (v for v in near if v is not None and v in self._variables and v.shape is not None)
        return next((value for value in known if dim in dims(value)), None)

    def _known_elements(self, value: ir.Value) -> np.ndarray | None:
        return of_constant(value) if is_constant(value) else self._elements.get(value)
