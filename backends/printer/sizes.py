"""Sizes that the generated code computes with plain Python arithmetic."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    """The code of an integer that is known only at run time. Arithmetic on it builds more code."""

    code: str
    is_nonnegative: bool = False

    def __str__(self) -> str:
        return self.code

    def __add__(self, other: Size | int) -> Size:
        if isinstance(other, int) and other <= 0:
            return self - -other if other else self
        return _binary(self, "+", other)

    __radd__ = __add__

    def __sub__(self, other: Size | int) -> Size:
        if isinstance(other, int) and other <= 0:
            return self + -other
        return Size(f"({self} - {other})")

    def __rsub__(self, other: int) -> Size:
        return Size(f"({other} - {self})") if other else -self

    def __neg__(self) -> Size:
        return Size(f"(-{self})")

    def __mul__(self, other: Size | int) -> Size:
        return self if other == 1 else _binary(self, "*", other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Size | int) -> Size:
        return self if other == 1 else _binary(self, "//", other)

    def __rfloordiv__(self, other: int) -> Size:
        return _binary(other, "//", self)

    def __mod__(self, other: Size | int) -> Size:
        return _binary(self, "%", other)

    def __rmod__(self, other: int) -> Size:
        return _binary(other, "%", self)


def extreme(name: str, a: Size | int, b: Size | int) -> Size | int:
    """The "min" or the "max" of two sizes. A printer spells the function for its target."""
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b) if name == "min" else max(a, b)
    signs = [x >= 0 if isinstance(x, int) else x.is_nonnegative for x in (a, b)]
    return Size(f"_{name}({a}, {b})", all(signs) if name == "min" else any(signs))


def _binary(a: Size | int, symbol: str, b: Size | int) -> Size:
    signs = (x >= 0 if isinstance(x, int) else x.is_nonnegative for x in (a, b))
    return Size(f"({a} {symbol} {b})", all(signs))
