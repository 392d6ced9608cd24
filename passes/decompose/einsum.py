"""Einsum, as matrix products of two operands at a time."""

from __future__ import annotations

import string

import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import dims, rank
from irconv.passes.decompose import common
from irconv.passes.decompose.registry import decomposition

Term = tuple[ir.Value, str]  # a tensor, and a distinct label for each of its axes


@decomposition("Einsum")
def einsum(b: Builder, node: ir.Node, *operands: ir.Value, equation: str) -> ir.Value:
    labels, result = _labels(equation, [rank(x) for x in operands])
    terms = [_without_repeats(b, x, own) for x, own in zip(operands, labels, strict=True)]
    total = terms[0]
    for index, term in enumerate(terms[1:], 2):
        total = _product(b, total, term, result + "".join(labels[index:]))
    return _in_order(b, _summed(b, total, result), result)


def _labels(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """One character for each axis of each operand and of the result."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    counts = [n - len(term.replace("...", "")) for term, n in zip(terms, ranks, strict=True)]
    batch = (string.digits + string.punctuation.replace(".", ""))[: max(counts)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    spelled = [
        t.replace("...", batch[len(batch) - n :]) for t, n in zip(terms, counts, strict=True)
    ]
    return spelled, result.replace("...", batch)


def _without_repeats(b: Builder, x: ir.Value, labels: str) -> Term:
    """A repeated label takes the diagonal."""
    for axis in reversed(range(len(labels))):
        if (first := labels.index(labels[axis])) != axis:
            diagonal = b.Equal(common.positions(b, x, first), common.positions(b, x, axis))
            x = b.ReduceSum(b.Where(diagonal, x, 0), [axis], keepdims=0)
            labels = labels[:axis] + labels[axis + 1 :]
    return x, labels


def _summed(b: Builder, term: Term, kept: str) -> Term:
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    left = "".join(label for label in labels if label in kept)
    return (b.ReduceSum(x, axes, keepdims=0) if axes else x), left


def _in_order(b: Builder, term: Term, order: str) -> ir.Value:
    return b.transpose(term[0], [term[1].index(label) for label in order])


def _product(b: Builder, left: Term, right: Term, needed: str) -> Term:
    """Multiply two terms, and sum over the shared labels that are not `needed` later."""
    left, right = _summed(b, left, needed + right[1]), _summed(b, right, needed + left[1])

    def broadcasts(label: str) -> bool:
        return sum(dims(x)[own.index(label)] == 1 for x, own in (left, right)) == 1

    shared = [label for label in left[1] if label in right[1]]
    batch = "".join(label for label in shared if label in needed or broadcasts(label))
    inner = "".join(label for label in shared if label not in batch)
    rows, columns = ("".join(c for c in own if c not in shared) for _, own in (left, right))

    def matrices(term: Term, first: str, second: str) -> tuple[ir.Value, ir.Value]:
        x, count = _in_order(b, term, batch + first + second), len(batch)
        sides = range(count, count + len(first)), range(count + len(first), rank(x))
        lead = common.sizes(b, x, range(count))
        return x, common.reshape(b, x, lead, *(common.volume(b, x, side) for side in sides))

    (x, first), (y, second) = matrices(left, rows, inner), matrices(right, inner, columns)
    result, count = b.MatMul(first, second), len(batch)
    sizes = [
        common.sizes(b, result, range(count)),
        common.sizes(b, x, range(count, count + len(rows))),
        common.sizes(b, y, range(count + len(inner), rank(y))),
    ]
    return common.reshape(b, result, *sizes), batch + rows + columns
