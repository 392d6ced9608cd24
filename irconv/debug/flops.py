"""Counts the arithmetic of matrix products and convolutions: two for a multiply and an add."""

from __future__ import annotations

import math
from collections.abc import Mapping

import onnx_ir as ir

from irconv.core.graph import attribute, kind, present, required, subgraphs, walk
from irconv.core.ops.operators import ATTENTION, LINEAR
from irconv.core.shapes.symbols import expression

NOMINAL_SIZE = 256  # for a free size other than the batch; the usual strides divide it

# The input that holds each convolution's kernel.
_KERNELS = {"Conv": 1, "ConvInteger": 1, "DeformConv": 1, "QLinearConv": 3}
_PRODUCTS = {"MatMul", "MatMulInteger", "QLinearMatMul", LINEAR}
_RECURRENT = {"GRU", "LSTM", "RNN"}
_ATTENTION = {"Attention", ATTENTION}
_COUNTED = {*_KERNELS, *_PRODUCTS, *_RECURRENT, *_ATTENTION, "ConvTranspose", "Einsum", "Gemm"}


class _UnknownSize(Exception):
    pass


def nominal_sizes(graph: ir.Graph) -> dict[str, int]:
    """The sizes at which FLOPs are counted: 1 for a batch, and 256 for any other free size."""
    shapes = [value.shape for value in graph.inputs if value.shape]
    free = {str(dim): NOMINAL_SIZE for shape in shapes for dim in shape if not isinstance(dim, int)}
    return free | {str(shape[0]): 1 for shape in shapes if str(shape[0]) in free}


def count(graph: ir.Graph, sizes: Mapping[str, int]) -> tuple[int, int]:
    """The operations of one run, and how many nodes only a run could count.

    Of two branches, the costlier one counts.
    """
    total = unknown = 0
    for node in graph:
        if kind(node) == "If":
            counts = [count(body, sizes) for body in subgraphs(node)]
            total += max(known for known, _ in counts)
            unknown += sum(lacking for _, lacking in counts)
        elif kind(node) in _COUNTED:
            try:
                total += 2 * _products(node, sizes)
            except _UnknownSize:
                unknown += 1
        else:
            unknown += sum(kind(n) in _COUNTED for body in subgraphs(node) for n in walk(body))
    return total, unknown


def _products(node: ir.Node, sizes: Mapping[str, int]) -> int:
    def shape(value: ir.Value) -> list[int]:
        if value.shape is None:
            raise _UnknownSize
        return [_size(dim, sizes) for dim in value.shape]

    name, x = kind(node), shape(required(node))
    if name in _RECURRENT:  # every step of every sample meets both weights whole
        return x[0] * x[1] * sum(math.prod(shape(required(node, i))) for i in (1, 2))
    if name == "ConvTranspose":
        return math.prod(x) * math.prod(shape(required(node, 1))[1:])
    results = math.prod(shape(node.outputs[0]))
    if name in _KERNELS:
        return results * math.prod(shape(required(node, _KERNELS[name]))[1:])
    if name in _ATTENTION:
        keys = [required(node, 1), *filter(None, node.inputs[4:5])]
        axis = 1 if attribute(node, "length_first") else -2
        return (math.prod(x) + results) * sum(shape(part)[axis] for part in keys)
    if name == "Einsum":
        return _einsum(attribute(node, "equation"), list(map(shape, present(node))))
    return results * x[0 if attribute(node, "transA") else -1]


def _einsum(equation: str, shapes: list[list[int]]) -> int:
    lengths, batch = dict[str, int](), 1
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    for term, shape in zip(terms, shapes, strict=True):
        head, _, tail = term.partition("...")
        end = len(shape) - len(tail)
        lengths |= dict(zip(head + tail, shape[: len(head)] + shape[end:], strict=True))
        batch = max(batch, math.prod(shape[len(head) : end]))
    return batch * math.prod(lengths.values()) * (len(shapes) - 1)


def _size(dim: int | ir.SymbolicDim, sizes: Mapping[str, int]) -> int:
    if isinstance(dim, int):
        return dim
    formula = expression(dim)
    if formula is None or any(symbol.name not in sizes for symbol in formula.free_symbols):
        raise _UnknownSize
    return int(formula.subs({symbol: sizes[symbol.name] for symbol in formula.free_symbols}))
