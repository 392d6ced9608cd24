"""Prints a graph as one Python function. A target adds its table and its framework's spelling."""

from __future__ import annotations

import abc
import ast
import builtins
import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from irconv.backends.printer import literals
from irconv.backends.printer.body import Body
from irconv.backends.printer.sizes import Size
from irconv.backends.printer.statements import Statement, variables
from irconv.core import provenance
from irconv.core.graph import (
    Dim,
    array,
    dims,
    dtype,
    ints,
    is_constant,
    present,
    rank,
    scalar,
    static_shape,
)
from irconv.core.names import Namespace, identifier
from irconv.core.ops.support import Table
from irconv.core.shapes import sizes
from irconv.core.shapes.elements import of_constant

LONGEST_SIZE = 200  # characters; longer shape arithmetic is done on tensors
_AXIS = re.compile(r"\b_axis(\d+)\b")
# Names that generated functions rely on, which a parameter must not hide.
_USED = (
    "F PACKAGE channels_first itertools keras layer layers nn np ops self size stored torch weight"
    " numpy_tensor shaped_weight with_constants"
)
RESERVED = [*_USED.split(), *(name for name in dir(builtins) if name != "input")]


class FunctionPrinter(abc.ABC):
    """A lowering gets the printer as `p`, and gives the code of the node's result or results.

    `p[x]` is the code of a tensor. A lowering that binds the outputs itself gives None.
    """

    def __init__(self, table: Table, inputs: Sequence[ir.Value], names: Iterable[str] = ()) -> None:
        self.body, self.inputs = Body(), list(inputs)
        self.expressions: dict[ir.Value, tuple[ast.expr, int | None]] = {}  # with a result's index
        self._table = table
        self._variables = {value: self.body.variable() for value in inputs}
        self._elements: dict[ir.Value, np.ndarray] = {}
        self._axes: list[tuple[ir.Value, int]] = []
        self._axis_numbers: dict[Dim, int] = {}
        self._reading: list[ir.Value] = []
        self._nodes: dict[ir.Node, None] = {}
        self._latest: dict[Dim, ir.Value] = {}  # the last tensor to have each free size
        wanted = [identifier(name) for name in names] or [
            "x",
            *(f"in{i}" for i in range(2, len(inputs) + 1)),
        ]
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

    @abc.abstractmethod
    def axis_size(self, tensor: str, axis: int) -> str:
        """The code that reads the size of an axis."""

    @abc.abstractmethod
    def element(self, tensor: str) -> str:
        """The code that makes a size of an integer tensor of rank 0."""

    @abc.abstractmethod
    def smaller(self, a: object, b: object) -> Size:
        """The smaller of two sizes."""

    def print_nodes(self, nodes: Iterable[ir.Node]) -> None:
        self._nodes = dict.fromkeys(nodes)
        for node in self._nodes:
            self._reading = present(node)
            self.print_node(node)
        self._reading = []

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[Statement]]:
        """Collects the statements of a branch. Later code cannot use what they compute."""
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
        found = sizes.compute(node, self._known_elements, self.size)
        free = [] if found is None else [item for item in found.flat if isinstance(item, Size)]
        if found is not None and free and all(len(size.code) <= LONGEST_SIZE for size in free):
            self._elements[node.outputs[0]] = found
        elif (code := self._table.call(self, node)) is not None:
            self.bind(node.outputs if node.op_type == "Split" else node.outputs[:1], code)

    def bind(self, values: Sequence[ir.Value], code: str, may_inline: bool = True) -> None:
        """Let `code` give the value, or the tuple of the values."""
        if code.isidentifier():
            self._variables[values[0]] = code
            same = (
                v for v in self._reading if self._variables.get(v) == code and v in self.expressions
            )
            if (earlier := next(same, None)) is not None:
                self.expressions[values[0]] = self.expressions[earlier]
            return
        targets = [self.body.variable() for _ in values]
        tree = self.body.assign(targets, self.resolved(code), may_inline)
        for index, (value, target) in enumerate(zip(values, targets, strict=True)):
            self._variables[value] = target
            self.expressions[value] = tree, index if len(values) > 1 else None
            self._latest |= {dim: value for dim in value.shape or () if not isinstance(dim, int)}

    def let(self, code: str, count: int = 1, may_inline: bool = True) -> str:
        """A variable for a result that is no value of the graph; several are joined by commas."""
        targets = [self.body.variable() for _ in range(count)]
        self.body.assign(targets, self.resolved(code), may_inline)
        return ", ".join(targets)

    def finish(self) -> list[ast.stmt]:
        return self.body.finish(self.parameters)

    def __getitem__(self, value: ir.Value) -> str:
        if is_constant(value):
            return self.constant(value)
        if value not in self._variables:
            self.bind([value], self.tensor_of_sizes(value, self._elements[value]))
        return self._variables[value]

    def operands(self, *values: ir.Value) -> list[str]:
        """Operands that broadcast. Single numbers are literals, as long as one tensor is left."""
        tensors = [value for value in values if not self.is_number(value)] or [
            max(values, key=rank)
        ]
        most = max(map(rank, tensors))
        return [self[v] if v in tensors or rank(v) > most else self.number(v) for v in values]

    def is_number(self, value: ir.Value) -> bool:
        """Whether a literal can stand for the value."""
        return scalar(value) is not None and not provenance.is_trained(value)

    def number(self, value: ir.Value) -> str:
        """A literal for a constant of one element, else the tensor."""
        known = scalar(value)
        return self[value] if known is None else f"({literals.number(known, dtype(value))})"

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
        """Read each free size from the nearest tensor that has it."""

        def nearest(match: re.Match[str]) -> str:
            first, axis = self._axes[int(match[1])]
            value = self.holder(dims(first)[axis]) or first
            return self.axis_size(self[value], dims(value).index(dims(first)[axis]))

        return _AXIS.sub(nearest, code)

    def holder(self, dim: Dim) -> ir.Value | None:
        """A tensor at hand that has the size."""
        near = (*self._reading, *self.inputs, self._latest.get(dim))
        known = (v for v in near if v is not None and v in self._variables and v.shape is not None)
        return next((value for value in known if dim in dims(value)), None)

    def _known_elements(self, value: ir.Value) -> np.ndarray | None:
        return of_constant(value) if is_constant(value) else self._elements.get(value)
