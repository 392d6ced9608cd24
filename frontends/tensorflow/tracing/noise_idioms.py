"""Recognises dropout and Gaussian noise in a traced function, however they are written.

An elementwise formula of one tensor and one random draw is evaluated on a grid of both.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from irconv.core.training import Kind
from irconv.frontends.tensorflow.body import Body, NodeDef, node_name, operands

DRAWS = ("RandomUniform", "RandomStandardNormal")
_SMOOTH: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "AddV2": np.add,
    "Identity": lambda x: x,
    "Mul": np.multiply,
    "Neg": np.negative,
    "RealDiv": np.divide,
    "SelectV2": lambda condition, x, y: np.where(condition != 0, x, y),
    "Sub": np.subtract,
    "ZerosLike": lambda x: np.zeros(()),
}
_STEPWISE: dict[str, Callable[..., Any]] = {  # only on the draw: a grid could miss a step
    "Cast": lambda x: x,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
}
_X = np.array([[-37.0], [-1.3], [0.02], [0.7], [250.0]])
_STEPS = 1 << 16
_FRACTIONS = (np.arange(_STEPS) + 0.5) / _STEPS
_NORMAL_GRID = 12 * _FRACTIONS - 6


@dataclass(frozen=True)
class Noise:
    """A kind of noise and its settings. Plain dropout is shared dropout with no shared axes."""

    kind: Kind
    settings: Mapping[str, Any]


class _NoIdiom(Exception):
    """The formula is neither dropout nor Gaussian noise."""


def recognise(
    body: Body,
    end: NodeDef,
    known: Callable[[str], Hashable | None],
    readers: Mapping[str, list[NodeDef]],
) -> tuple[str, Noise] | None:
    """The tensor that `end` adds noise to, and the noise. `known` numbers the candidates."""
    formula = _Formula(body, known)
    try:
        with np.errstate(all="ignore"):
            y = formula.at(f"{end.name}:0")
    except (_NoIdiom, RecursionError):
        return None
    if formula.x is None or formula.draw is None or y.shape != (len(_X), _STEPS):
        return None
    random = {node_name(t) for t, value in formula.values.items() if _STEPS in value.shape}
    others = {node.name for name in random - {end.name} for node in readers[name]} - random
    if others or (random - {end.name}) & set(map(node_name, body.outputs)):
        return None  # the draw serves something else too
    shared = _shared_axes(shape_of(body, f"{formula.draw.name}:0"), shape_of(body, formula.x))
    if shared is None:
        return None
    if formula.draw.op == "RandomUniform":
        noise = _dropout(y / _X, shared)
    else:
        noise = None if shared else _gaussian(y)
    return None if noise is None else (formula.x, noise)


def shape_of(body: Body, tensor: str) -> tf.TensorShape:
    """The shape that tracing recorded for a tensor, which may be unknown."""
    node, index = body.nodes[node_name(tensor)], int(tensor.partition(":")[2])
    shapes = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else ()
    return tf.TensorShape(shapes[index] if index < len(shapes) else None)


class _Formula:
    """Evaluates nodes on a grid, with the tensor along the rows and the draw along columns."""

    def __init__(self, body: Body, known: Callable[[str], Hashable | None]) -> None:
        self._body, self._known = body, known
        self.x: str | None = None
        self.draw: NodeDef | None = None
        self.values: dict[str, np.ndarray] = {}

    def at(self, tensor: str) -> np.ndarray:
        if tensor not in self.values:
            self.values[tensor] = np.asarray(self._compute(tensor), np.float64)
        return self.values[tensor]

    def _is_number(self, tensor: str, depth: int = 4) -> bool:
        node = self._body.nodes[node_name(tensor)]
        if node.op == "Const":
            constant = node.attr["value"].tensor
            return not constant.tensor_shape.dim and tf.as_dtype(constant.dtype) != tf.string
        is_formula = depth > 0 and node.op in _SMOOTH | _STEPWISE
        return is_formula and all(self._is_number(x, depth - 1) for x in operands(node))

    def _compute(self, tensor: str) -> Any:
        node = self._body.nodes[node_name(tensor)]
        if self._is_number(tensor):
            if node.op == "Const":
                return tf.make_ndarray(node.attr["value"].tensor)
        elif (number := self._known(tensor)) is not None:
            self.x = self.x or tensor
            if number != self._known(self.x):
                raise _NoIdiom
            return _X
        if node.op in DRAWS and self.draw is None:
            self.draw = node
            return _FRACTIONS if node.op == "RandomUniform" else _NORMAL_GRID
        if node.op not in _SMOOTH | _STEPWISE:
            raise _NoIdiom
        given = [self.at(x) for x in operands(node)]
        if node.op in _SMOOTH:
            return _SMOOTH[node.op](*given)
        if any(x.ndim == 2 for x in given):
            raise _NoIdiom
        if node.op == "Cast" and not (element := tf.as_dtype(node.attr["DstT"].type)).is_floating:
            return given[0].astype(element.as_numpy_dtype)
        return _STEPWISE[node.op](*given)


def _shared_axes(noise: tf.TensorShape, x: tf.TensorShape) -> list[int] | None:
    if noise.rank is None or x.rank is None or noise.rank > x.rank:
        return None
    pairs = list(zip([1] * (x.rank - noise.rank) + noise.as_list(), x.as_list(), strict=True))
    if any(size not in (1, own) for size, own in pairs):
        return None
    return [axis for axis, (size, own) in enumerate(pairs) if size != own]


def _dropout(factors: np.ndarray, shared: list[int]) -> Noise | None:
    is_kept, scale = factors[0] != 0, factors.max()
    if not scale >= 1 or not np.allclose(factors, is_kept * scale, rtol=1e-6, atol=0):
        return None
    if abs(is_kept.mean() - 1 / scale) > 2 / _STEPS:
        return None
    rate = round(1 - 1 / float(scale), 6)
    return Noise(Kind.SHARED_DROPOUT, {"rate": rate, "shared": shared})


def _gaussian(y: np.ndarray) -> Noise | None:
    for kind, spread in (
        (Kind.GAUSSIAN_NOISE, (y - _X) / _NORMAL_GRID),
        (Kind.GAUSSIAN_DROPOUT, (y / _X - 1) / _NORMAL_GRID),
    ):
        if np.allclose(spread, spread[0, 0], rtol=1e-6, atol=1e-8):
            stddev = abs(float(spread[0, 0]))
            if kind is Kind.GAUSSIAN_NOISE:
                return Noise(kind, {"stddev": float(f"{stddev:.7g}")})
            return Noise(kind, {"rate": float(f"{stddev**2 / (1 + stddev**2):.6g}")})
    return None
