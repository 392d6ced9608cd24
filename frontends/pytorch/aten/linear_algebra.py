"""Matrix products, distances, inverses and factorisations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from irconv.frontends.pytorch.aten.helpers import is_fixed
from irconv.frontends.pytorch.aten.registry import Refusal, aten, decomposition
from irconv.frontends.pytorch.aten.shapes import rows_and_columns

_LARGEST_ORDER = 32  # of a matrix that is eliminated: each column costs about twenty nodes


def _scaled_product(multiply: Any) -> Any:
    def entry(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
        """With beta = 0 the addend is not read, so a NaN in it does not show."""
        if beta != 0 and a.is_floating_point():
            return NotImplemented
        if not a.is_floating_point():
            alpha, beta = int(alpha), int(beta)
        product = multiply(a, b) if alpha == 1 else multiply(a, b) * alpha
        return product + x * beta if beta != 0 else product

    return entry


decomposition(aten.addmm, aten.addmv, aten.baddbmm)(_scaled_product(torch.matmul))
decomposition(aten.addbmm)(_scaled_product(lambda a, b: (a @ b).sum(0, dtype=a.dtype)))


@decomposition(aten.einsum)
def einsum(equation: str, operands: Sequence[Tensor], *, path: Any = None) -> Tensor:
    """In ONNX, each ellipsis stands for the same number of axes."""
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    counts = {i: operands[i].ndim + 3 - len(term) for i, term in enumerate(terms) if "..." in term}
    if len(set(counts.values())) < 2:
        return NotImplemented
    widened = list(operands)
    for i, count in counts.items():
        for _ in range(max(counts.values()) - count):
            widened[i] = widened[i].unsqueeze(terms[i].index("..."))
    return aten.einsum(equation, widened)


@decomposition(aten.cross)
def cross(a: Tensor, b: Tensor, dim: int | None = None) -> Tensor:
    """Without `dim`, it is the first axis of size 3."""
    if dim is None:
        dim = next(axis for axis, size in enumerate(a.shape) if isinstance(size, int) and size == 3)
    return torch.linalg.cross(a, b, dim=dim)


@decomposition(aten.cdist, aten._cdist_forward)
def cdist(a: Tensor, b: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    """The norms of all differences, or for long lists PyTorch's formula with a matrix product."""
    is_long = is_fixed(a.shape[-2], b.shape[-2]) and max(a.shape[-2], b.shape[-2]) > 25
    if p == 2 and (compute_mode == 1 or (is_long and not compute_mode)):
        return aten._euclidean_dist(a, b)
    differences = a.unsqueeze(-2) - b.unsqueeze(-3)
    if isinstance(a.shape[-1], int) and a.shape[-1] == 0:
        return differences.sum(-1)
    return torch.linalg.vector_norm(differences, p, -1)


@decomposition(aten._pdist_forward, aten.pdist)
def pdist(x: Tensor, p: float = 2) -> Tensor:
    """The distances of the pairs (i, j) with i < j, row by row."""
    count = x.shape[0]
    rows, pairs = torch.arange(count), torch.arange(count * (count - 1) // 2)
    starts = rows * (2 * count - 1 - rows) // 2  # of each row's pairs
    first = torch.searchsorted(starts, pairs, right=True) - 1
    second = pairs - starts.index_select(0, first) + first + 1
    differences = x.index_select(0, first) - x.index_select(0, second)
    if isinstance(x.shape[1], int) and x.shape[1] == 0:
        return differences.sum(-1)
    return torch.linalg.vector_norm(differences, p, -1)


def _order(matrix: Tensor) -> int:
    order = matrix.shape[-1]
    if not isinstance(order, int) or order > _LARGEST_ORDER:
        raise Refusal(f"a matrix of free size, or of more than {_LARGEST_ORDER} rows")
    return order


def _eliminate(matrix: Tensor, right: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Gauss-Jordan elimination with partial pivoting.

    Returns the solution, and the pivots with the signs that make their product the determinant.
    """
    order, pivots = _order(matrix), []
    batch = torch.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
    table = torch.cat([x.expand(*batch, *x.shape[-2:]) for x in (matrix, right)], -1)
    rows = torch.arange(order).unsqueeze(1)
    for step in range(order):  # each step drops the first column, which it has cleared
        best = torch.where(rows >= step, table[..., :1].abs(), -1).argmax(-2, keepdim=True)
        chosen = table.gather(-2, best.expand(*batch, 1, table.shape[-1]))
        table = torch.where(rows == best, table[..., step : step + 1, :], table)
        pivot = chosen[..., :1]
        pivots.append(torch.where(best == step, pivot, -pivot)[..., 0, 0])
        unit = chosen[..., 1:] / pivot
        table = torch.where(rows == step, unit, table[..., 1:] - table[..., :1] * unit)
    return table.contiguous(), pivots


def _identity(matrix: Tensor) -> Tensor:
    return torch.eq(*rows_and_columns(matrix)).to(matrix.dtype)


def _first_bad(is_bad: list[Tensor], matrix: Tensor) -> Tensor:
    """LAPACK's `info`: the first step that failed, counted from 1, or else 0."""
    info = matrix.new_zeros(matrix.shape[:-2], dtype=torch.int32)
    for step, failed in reversed(list(enumerate(is_bad, 1))):
        info = torch.where(failed, step, info)
    return info


@decomposition(aten.linalg_inv_ex)
def inverse(matrix: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    """Where PyTorch raises for a singular matrix, the result is not finite."""
    solution, pivots = _eliminate(matrix, _identity(matrix))
    return solution, _first_bad([pivot == 0 for pivot in pivots], matrix)


@decomposition(aten.linalg_inv)
def unchecked_inverse(matrix: Tensor) -> Tensor:
    """An ONNX graph cannot raise."""
    return inverse(matrix)[0]


@decomposition(aten.linalg_solve)
def solve(matrix: Tensor, right: Tensor, *, left: bool = True) -> Tensor:
    """The right side may be matrices or vectors."""
    if not left:
        return solve(matrix.mT, right.mT).mT.contiguous()
    is_vector = right.ndim == 1 or (
        right.ndim == matrix.ndim - 1 and right.shape == matrix.shape[:-1]
    )
    if is_vector:
        return _eliminate(matrix, right.unsqueeze(-1))[0].squeeze(-1)
    return _eliminate(matrix, right)[0]


@decomposition(aten.linalg_solve_triangular)
def solve_triangular(
    matrix: Tensor, right: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """Only one triangle of the matrix is read."""
    skipped = int(unitriangular)
    triangle = matrix.triu(skipped) if upper else matrix.tril(-skipped)
    triangle = triangle + _identity(matrix) if unitriangular else triangle
    if left:
        return _eliminate(triangle, right)[0]
    return _eliminate(triangle.mT, right.mT)[0].mT.contiguous()


@decomposition(aten.linalg_slogdet)
def slogdet(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A sum of logarithms, since the determinant itself may overflow."""
    ones = matrix.new_ones(matrix.shape[:-2])
    pivots = torch.stack([ones, *_eliminate(matrix, matrix[..., :1])[1]])
    is_singular = (pivots == 0).any(0)
    sign, size = pivots.sign().prod(0), pivots.abs().log().sum(0)
    return torch.where(is_singular, 0, sign), torch.where(is_singular, -math.inf, size)


@decomposition(aten.logdet)
def logdet(matrix: Tensor) -> Tensor:
    """NaN for a negative determinant."""
    sign, size = slogdet(matrix)
    return torch.where(sign < 0, math.nan, size)


@decomposition(aten.linalg_det)
def determinant(matrix: Tensor) -> Tensor:
    """The determinant of an empty matrix is 1."""
    is_empty = isinstance(matrix.shape[-1], int) and matrix.shape[-1] == 0
    return matrix.new_ones(matrix.shape[:-2]) if is_empty else NotImplemented


@decomposition(aten.linalg_cholesky_ex)
def cholesky(matrix: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    """Column by column. Where PyTorch raises for an indefinite matrix, the result holds NaN."""
    rest, order = matrix.mT if upper else matrix, _order(matrix)
    rows, columns, is_bad = torch.arange(order).unsqueeze(1), [rest[..., :0]], []
    for step in range(order):
        pivot = rest[..., step : step + 1, step : step + 1]
        is_bad.append(~(pivot[..., 0, 0] > 0))
        columns.append(torch.where(rows >= step, rest[..., step : step + 1] / pivot.sqrt(), 0))
        rest = rest - columns[-1] * columns[-1].mT
    lower = torch.cat(columns[1:] or columns, -1)
    return (lower.mT if upper else lower).contiguous(), _first_bad(is_bad, matrix)


@decomposition(aten.linalg_cholesky)
def unchecked_cholesky(matrix: Tensor, *, upper: bool = False) -> Tensor:
    """An ONNX graph cannot raise."""
    return cholesky(matrix, upper=upper)[0]
