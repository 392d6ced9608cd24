"""The guards of a trace: what it assumed of the free sizes, in the user's names for them."""

from __future__ import annotations

import collections
import functools
import math
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from irconv.core.constraints import Condition
from irconv.frontends.pytorch.calls import Shape, Sizes
from irconv.frontends.pytorch.failures import model_line
from irconv.frontends.pytorch.sizes import formulas, squeezes
from irconv.frontends.pytorch.tracing import capture, paths

SQUEEZE = "a squeeze"  # the place of its guard
_SCANNED = 4096  # a guard on one size is evaluated up to here, to find its range


@dataclass(frozen=True, eq=False)
class Guard:
    """A relation between sizes that was true in the trace."""

    formula: sympy.Basic
    symbols: Mapping[sympy.Symbol, int | str]  # the name or the number that each stands for
    place: str | None = None  # the line in the model's code; None for PyTorch's kernels

    @property
    def names(self) -> list[str]:
        """The names of the free sizes that the guard is about."""
        sizes = (self.symbols[symbol] for symbol in self.formula.free_symbols)
        return sorted({size for size in sizes if isinstance(size, str)})

    @property
    def numbers(self) -> set[int]:
        """The magnitudes of its constants, near which its truth is likely to change."""
        return {abs(int(number)) for number in self.formula.atoms(sympy.Integer, sympy.Float)}

    def holds(self, sizes: Sizes) -> bool:
        """Whether the guard is true at these sizes. One that cannot be evaluated is false."""
        try:
            return bool(formulas.function_of(self.formula)(_values(self.symbols, sizes)))
        except (ArithmeticError, ValueError, TypeError, AssertionError):  # it divides by 0, say
            return False

    def condition(self) -> Condition | None:
        """The guard as a condition for `--assume`, or None if it cannot be written as one."""
        literal = formulas.condition_of(self.formula, self.symbols)
        if len(self.names) != 1:
            return literal
        (name,) = self.names
        inside = [size for size in range(1, _SCANNED + 1) if self.holds({name: size})]
        if not inside or inside != list(range(inside[0], inside[-1] + 1)):
            return literal
        low, high = inside[0], inside[-1]
        if low == 1 and high == _SCANNED:  # the range may end at one of the guard's constants
            for end in sorted(self.numbers):
                beyond = (self.holds({name: size}) for size in (end + 1, 2 * end, 2 * end + 1))
                if end >= _SCANNED and self.holds({name: end}) and not any(beyond):
                    return Condition.parse(f"{name} <= {end}")
        if high == _SCANNED:
            is_open = low > 1 and max(self.numbers, default=0) < _SCANNED
            return Condition.parse(f"{name} > {low - 1}") if is_open else literal
        if low == high:
            return Condition.parse(f"{name} == {low}")
        return Condition.parse(f"{name} <= {high}" if low == 1 else f"{low} <= {name} <= {high}")


def _values(symbols: Mapping[sympy.Symbol, int | str], sizes: Sizes) -> dict[sympy.Symbol, int]:
    return {
        symbol: sizes.get(size, 1) if isinstance(size, str) else size
        for symbol, size in symbols.items()
    }


class Trace:
    """A program, with the shapes that the user gave for its inputs."""

    def __init__(self, program: ExportedProgram, shapes: Mapping[str, Shape]) -> None:
        self.program = program
        self._symbols: dict[sympy.Symbol, int | str] = {}
        self._environment: Any = None
        for shape, tensor in zip(shapes.values(), capture.inputs(program).values(), strict=True):
            for word, size in zip(shape, tensor.shape, strict=False):
                if isinstance(size, torch.SymInt) and size.node._expr.is_Symbol and word:
                    self._environment = size.node.shape_env
                    self._symbols[size.node._expr] = word
        self._read = 0

    @property
    def has_paths(self) -> bool:
        """Whether the model branches on values, so that one run does not show all of its code."""
        return paths.are_in(self.program)

    def new_guards(self) -> list[Guard]:
        """The guards that PyTorch recorded since the last call. Translating to ONNX adds some."""
        recorded = self._environment.guards[self._read :] if self._environment else []
        self._read += len(recorded)
        guards: list[Guard] = []
        for item in recorded:
            frame = item.sloc.framework_loc
            place = model_line(frame) if isinstance(frame, traceback.FrameSummary) else None
            guards += self._guard(item.expr, place)
        return guards

    def squeeze_guards(self) -> list[Guard]:
        """A guard `size != 1` for each squeezed free axis. PyTorch does not record these."""
        sizes = dict.fromkeys(size.node.expr for size in squeezes.free_sizes(self.program))
        return [guard for size in sizes for guard in self._guard(sympy.Ne(size, 1), SQUEEZE)]

    def _guard(self, formula: sympy.Basic, place: str | None) -> Iterator[Guard]:
        if formula.free_symbols <= self._symbols.keys():
            guard = Guard(formula, self._symbols, place)
            if guard.names:
                yield guard

    def has_same_graph(self, other: Trace) -> bool:
        """Whether both traces made the same calls."""
        return self._calls() == other._calls()

    def _calls(self) -> list[str]:
        """The graph's calls as text, without the nodes that only check guards."""
        nodes = list(self.program.graph.nodes)
        needed = {nodes[-1]}
        for node in reversed(nodes):
            if node in needed or isinstance(node.meta.get("val"), torch.Tensor):
                needed |= {node, *node.all_input_nodes}
        places = {node: f"%{i}" for i, node in enumerate(n for n in nodes if n in needed)}
        return [f"{n.target}{map_arg((n.args, n.kwargs), places.get)}" for n in places]

    def elements(self, sizes: Sizes) -> tuple[int, int]:
        """How many elements a run computes at these sizes: in all, and in its largest tensor."""
        values, total, largest = _values(self._symbols, sizes), 0, 0
        for shape, repeats in self._free_shapes.items():
            count = math.prod(_size_at(size, values) for size in shape)
            total, largest = total + repeats * count, max(largest, count)
        return total, largest

    def shrinks_to_one(self, before: Sizes, after: Sizes) -> bool:
        """Whether some tensor has an axis that is longer than 1 at `before` but not at `after`."""
        old, new = _values(self._symbols, before), _values(self._symbols, after)
        sizes = {size for shape in self._free_shapes for size in shape}
        return any(_size_at(size, new) <= 1 < _size_at(size, old) for size in sizes)

    @functools.cached_property
    def _free_shapes(self) -> collections.Counter[tuple[int | sympy.Expr, ...]]:
        """The shapes that have a free size, and how many tensors have each."""
        held = (node.meta.get("val") for node in self.program.graph.nodes)
        shapes = (x.shape for item in held for x in pytree.tree_leaves(item) if torch.is_tensor(x))
        return collections.Counter(
            tuple(size if isinstance(size, int) else size.node._expr for size in shape)
            for shape in shapes
            if any(isinstance(size, torch.SymInt) for size in shape)
        )


def _size_at(size: int | sympy.Expr, values: formulas.Values) -> int:
    if isinstance(size, int):
        return size
    try:
        return max(int(formulas.function_of(size)(values)), 0)
    except (KeyError, ArithmeticError, ValueError, TypeError):  # it depends on the data, say
        return 1
