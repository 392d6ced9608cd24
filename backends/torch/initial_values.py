"""Initial values for the tensors outside stock layers, so that a new `Model()` can train."""

from __future__ import annotations

import collections
import hashlib
import re
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from irconv.backends.printer.calls import call
from irconv.core import provenance, weights
from irconv.core.graph import array, is_constant, is_float, kind, present, scalar
from irconv.core.ops import families
from irconv.core.ops.operators import ATTENTION, LINEAR, RMS_NORM
from irconv.core.training import Kind

Use = tuple[str, int]  # an operator, and which of its inputs

_MOVES = families.RESHAPES | {"Cast", "Expand", "Identity", "Slice", "Split", "Tile", "Transpose"}
_MOVES |= {Kind.STOP_GRADIENT.value}
_NORMS = ["BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization"]
_POSITIVE = {("Div", 1), ("Log", 0), ("Reciprocal", 0), ("Sqrt", 0), ("BatchNormalization", 4)}
_POSITIVE |= {("Pow", 1), ("Clip", 2), ("Min", 0), ("Min", 1)}
_GAINS = {("Mul", 0), ("Mul", 1), ("Div", 0), *((name, 1) for name in (*_NORMS, RMS_NORM))}
_OFFSETS = {(name, index) for name in ("Add", "Sub") for index in (0, 1)}
_OFFSETS |= {(name, 2) for name in (*_NORMS, LINEAR, "Conv", "ConvTranspose")}
_OFFSETS |= {("BatchNormalization", 3), (ATTENTION, 3), ("Exp", 0), ("Sigmoid", 0), ("Tanh", 0)}
_PRODUCTS = {LINEAR, "Conv", "ConvTranspose", "Einsum", "Gather", "MatMul"}


def by_role(readers: Sequence[ir.Value], shape: Sequence[int], element: object) -> str:
    """Ones for a gain or a divisor, zeros for an offset, else small normal numbers.

    `readers` are the graph's constants that are made from the tensor.
    """
    uses = {use for value in readers for use in _uses(value, through_numbers=False)}
    further = {use for value in readers for use in _uses(value, through_numbers=True)}
    is_kernel = sum(size > 1 for size in shape) > 1 and any(map(_reaches_product, readers))
    if further & _POSITIVE or (uses & _GAINS and not is_kernel):
        function = "torch.ones"
    elif uses <= _OFFSETS and not is_kernel:
        function = "torch.zeros"
    else:
        function = "0.02 * torch.randn"
    return call(function, ", ".join(map(str, shape)) or "()", dtype=element)


def _uses(value: ir.Value, through_numbers: bool, depth: int = 8) -> Iterator[Use]:
    """The operators that read the value. `through_numbers` looks past steps such as `+ epsilon`."""
    for node, index in value.uses():
        is_slight = kind(node) in ("Add", "Max", "Clip", "Abs") and all(
            other is value or scalar(other) is not None for other in present(node)
        )
        if depth and ((kind(node) in _MOVES and index == 0) or (through_numbers and is_slight)):
            for result in node.outputs:
                yield from _uses(result, through_numbers, depth - 1)
        if kind(node) == "Pow" and index == 0 and scalar(node.inputs[1]) not in (2, 3):
            yield "Sqrt", 0  # it needs a positive base as well
        elif kind(node) not in _MOVES and kind(node) != "Shape":
            yield kind(node), index


def _reaches_product(value: ir.Value, depth: int = 6) -> bool:
    """Whether the value becomes a layer's kernel, possibly after arithmetic among weights."""
    return any(
        kind(node) in _PRODUCTS
        or (
            depth > 0
            and all(map(_is_made_of_weights, present(node)))
            and any(_reaches_product(result, depth - 1) for result in node.outputs)
        )
        for node in value.consumers()
    )


def _is_made_of_weights(value: ir.Value, depth: int = 8) -> bool:
    if (node := value.producer()) is None:
        return is_constant(value)
    return depth > 0 and all(_is_made_of_weights(x, depth - 1) for x in present(node))


def per_layer_buffers(graph: ir.Graph) -> set[str]:
    """The names of buffers that many layers have, each with its own contents, such as statistics.

    Their real values would become an argument of every block, so `by_role` initialises them.
    """
    groups = collections.defaultdict[str, dict[str, ir.Value]](dict)
    for value in graph.initializers.values():
        origin = provenance.weight_origin(value)
        is_state = origin is not None and origin.trained and origin.is_buffer and is_float(value)
        if origin and is_state and sum(size > 1 for size in weights.shape_of(value)) < 2:
            groups[re.split(r"[./]", origin.name)[-1]][origin.name] = value
    many = (group for group in groups.values() if len(set(map(contents, group.values()))) > 2)
    return {name for group in many for name in group}


def contents(value: ir.Value) -> object:
    """A key that is equal for constants with the same dtype, shape and data."""
    numbers = array(value)
    return value.dtype, numbers.shape, hashlib.sha256(numbers.tobytes()).digest()
