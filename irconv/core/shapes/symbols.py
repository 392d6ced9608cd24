"""The names of sizes that are not known until the model runs."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Sequence

import onnx_ir as ir
import sympy

from irconv.core.constraints import Constraints
from irconv.core.graph import Dim
from irconv.core.shapes import periodic
from irconv.core.shapes.assumptions import Assumptions

Shape = Sequence[Dim | None]  # None is a size of which nothing is known
ShapeRule = Callable[[ir.Node, "Symbols"], Shape | None]

_UNKNOWN, _BROADCAST = "_size", "_wider"  # no input's size starts with an underscore
_HAS_UNKNOWN, _HAS_BROADCAST = (
    re.compile(rf"\b{start}\d").search for start in (_UNKNOWN, _BROADCAST)
)


class ShapeError(Exception):
    """The shapes of a node's inputs do not fit each other."""


class Symbols:
    """Creates one model's symbols. A symbol is never used for two sizes that may differ."""

    def __init__(self) -> None:
        self.assumptions = Assumptions(Constraints())
        self.declared: dict[str, str] = {}  # the source's name for an axis that got its own
        self._count = 0
        self._members: dict[Dim, frozenset[Dim]] = {}
        self._broadcasts: dict[frozenset[Dim], ir.SymbolicDim] = {}

    @staticmethod
    def of(model: ir.Model) -> Symbols:
        """The model's symbols, created on first use."""
        if "symbols" not in model.meta:
            model.meta["symbols"] = Symbols()
        return model.meta["symbols"]

    def simplified(self, dim: Dim) -> Dim:
        """The size in the simplest form that the model's conditions allow."""
        if not self.assumptions or isinstance(dim, int) or may_be_empty(dim):
            return dim
        return to_dim(self.assumptions.simplified(expression(dim)))

    def name_of(self, dim: ir.SymbolicDim) -> str | None:
        """The word that the user knows this size by, if there is one."""
        texts = {self.declared.get(str(x), str(x)) for x in self.members(dim)}
        text = texts.pop()
        is_word = dim.value and not texts and text.isidentifier() and text[0] != "_"
        return text if is_word else None

    def unknown(self) -> ir.SymbolicDim:
        """A new symbol for a size of which nothing is known."""
        return self._mint(_UNKNOWN)

    def members(self, dim: Dim) -> frozenset[Dim]:
        """The sizes that were broadcast to this one. Each is equal to it, or is 1."""
        return self._members.get(dim, frozenset([dim]))

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        """Broadcast two sizes. Either free size may be 1, so unequal ones get a new symbol."""
        if a == b or b == 1 or self._is_same(a, b):
            return a
        if a == 1 or isinstance(b, int):
            return b
        if isinstance(a, int) or any(_is_capped(b, size) for size in self.members(a)):
            return a
        if any(_is_capped(a, size) for size in self.members(b)):
            return b
        members = self.members(a) | self.members(b)
        if members not in self._broadcasts:
            prefix = _UNKNOWN if any(map(may_be_empty, members)) else _BROADCAST
            self._broadcasts[members] = self._mint(prefix)
            self._members[self._broadcasts[members]] = members
        return self._broadcasts[members]

    def broadcast_shapes(self, *shapes: Sequence[Dim]) -> list[Dim]:
        """The shape that these broadcast to. Raises a `ShapeError` if fixed sizes conflict."""
        result = []
        for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
            if len({size for size in sizes if isinstance(size, int)} - {1}) > 1:
                raise ShapeError("its inputs do not broadcast")
            result.append(functools.reduce(self.broadcast, sizes))
        return result[::-1]

    def _is_same(self, a: Dim, b: Dim) -> bool:
        return not isinstance(b, int) and self.simplified(a) == self.simplified(b)

    def _mint(self, prefix: str) -> ir.SymbolicDim:
        self._count += 1
        return ir.SymbolicDim(f"{prefix}{self._count}")


def _is_capped(capped: Dim, size: Dim) -> bool:
    """Whether `capped` is min(limit, size), as for the rows of a table of positions."""
    match = re.fullmatch(r"Min\((\d+), (.+)\)", str(capped))
    return match is not None and int(match[1]) > 1 and match[2] == str(size)


def is_minted(dim: Dim) -> bool:
    """Whether the size depends on a symbol that inference created, not on inputs' alone."""
    return may_be_empty(dim) or bool(_HAS_BROADCAST(str(dim)))


def may_be_empty(dim: Dim) -> bool:
    """Whether nothing is known of the size, which may depend on the data and be 0."""
    return not isinstance(dim, int) and (dim.value is None or bool(_HAS_UNKNOWN(dim.value)))


def expression(dim: Dim) -> sympy.Expr:
    """The size as a sympy expression, in which every symbol is positive."""
    return sympy.Integer(dim) if isinstance(dim, int) else dim._expr


def assuming(size: sympy.Expr, **facts: bool) -> sympy.Expr:
    """Give the symbols that may be 0 other sympy assumptions than "positive"."""
    unknown = [symbol for symbol in size.free_symbols if _HAS_UNKNOWN(symbol.name)]
    return size.xreplace({old: sympy.Symbol(old.name, integer=True, **facts) for old in unknown})


def is_nonnegative(size: sympy.Expr) -> bool:
    """Whether the size is at least 0, even where unknown sizes are 0."""
    unknown = [symbol for symbol in size.free_symbols if _HAS_UNKNOWN(symbol.name)]
    if size.has(sympy.floor) and periodic.is_nonnegative(size, least=0 if unknown else 1):
        return True
    emptied = (size.xreplace({symbol: sympy.Integer(0)}) for symbol in unknown)
    try:
        return bool(size.is_nonnegative) and all(map(is_nonnegative, emptied))
    except (ValueError, ZeroDivisionError):  # it divides by such a symbol
        return False


def to_dim(size: sympy.Expr | Dim) -> Dim:
    """Convert to a size of a shape, which is an int wherever the expression is a number."""
    if isinstance(size, ir.SymbolicDim):
        if "floor" not in (size.value or ""):
            return int(size.value) if size.value and size.value.lstrip("-").isdigit() else size
        size = expression(size)
    return int(size) if isinstance(size, int | sympy.Integer) else _canonical(size)


@functools.lru_cache(maxsize=4096)
def _canonical(size: sympy.Expr) -> Dim:
    """Write each floor in one way, so that two halvings equal one division by 4."""

    def merged(argument: sympy.Expr) -> sympy.Expr:
        offset, rest = argument.as_coeff_Add(rational=True)
        factor, inner = rest.as_coeff_Mul(rational=True)
        if isinstance(inner, sympy.floor) and factor.p == 1 and (offset * factor.q).is_Integer:
            return merged(inner.args[0] * factor + offset)
        whole = sympy.ceiling(offset)
        return sympy.floor(argument - whole) + whole

    size = size.replace(sympy.floor, merged)
    return int(size) if isinstance(size, sympy.Integer) else ir.SymbolicDim(size)


def same_product(left: tuple[Dim, ...], right: tuple[Dim, ...]) -> bool:
    """Whether two shapes provably have the same number of elements."""
    products = (sympy.Mul(*map(expression, side)) for side in (left, right))
    return next(products) == next(products)
