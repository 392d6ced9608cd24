"""Finds a model's inputs, from its Input layers or from --input."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from irconv.core.errors import UnsupportedError, UsageError
from irconv.core.names import Namespace
from irconv.core.specs import parse_input
from irconv.frontends.keras.graph import naming, state
from irconv.frontends.keras.versions import Keras, dtype_of

BATCH = "N"


@dataclass(frozen=True)
class Inputs:
    """A model's inputs as ONNX values, and how to pass them to the model."""

    values: list[ir.Value]
    arguments: Callable[[list[Any]], tuple[Any, ...]]  # flat tensors to the model's arguments
    is_restated: bool = False  # whether the user gave a size other than the model's own
    own_shapes: Mapping[str, Sequence[int | None]] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [str(value.name) for value in self.values]


def of(keras: Keras, model: Any, stated: Sequence[str]) -> Inputs:
    """Find the inputs. Sizes from --input replace the model's own, as lowering uses fixed sizes."""
    if (graph := keras.graph_of(model)) is None:
        ports = {slot.name for slot in state.slots_of(keras, model)}
        return _as_stated(model, [text for text in stated if text.partition(":")[0] not in ports])
    names = naming.input_names(keras, graph)
    shapes = _stated_shapes(stated, names)
    words = Namespace(size for shape in shapes.values() for size in shape if isinstance(size, str))
    values, is_restated = [], False
    for name, tensor in zip(names, graph.inputs, strict=True):
        kind = type(getattr(tensor, "type_spec", None)).__name__
        is_uneven = getattr(tensor, "sparse", False) or getattr(tensor, "ragged", False)
        if is_uneven or kind.startswith(("Sparse", "Ragged")) or "string" in str(tensor.dtype):
            raise UnsupportedError(
                f"The input {name!r} is sparse, ragged or text. "
                "Make a model of the layers that take dense numbers, and convert that."
            )
        element = ir.DataType.from_numpy(dtype_of(tensor.dtype))
        shape = own = list(tensor.shape)
        if len(shapes.get(name, ())) == len(own):
            shape = shapes.get(name, own)
            is_restated |= [n if isinstance(n, int) else None for n in shape] != own
        values.append(_value(name, shape, element, words))
    facts = is_restated, {name: tuple(x.shape) for name, x in zip(names, graph.inputs, strict=True)}
    if len(values) == 1 and not isinstance(graph.input, Mapping):
        return Inputs(values, tuple, *facts)
    return Inputs(values, lambda flat: (keras.tree.pack_sequence_as(graph.input, flat),), *facts)


def _stated_shapes(stated: Sequence[str], names: Sequence[str]) -> dict[str, list[Any]]:
    shapes = {}
    for text in stated:
        with contextlib.suppress(UsageError):  # it may name an inner tensor
            if (spec := parse_input(text, names)).shape is not None:
                shapes[spec.name] = spec.shape
    return shapes


def _as_stated(model: Any, stated: Sequence[str]) -> Inputs:
    specs = [parse_input(text, [text.partition(":")[0]]) for text in stated]
    if not specs or any(spec.shape is None for spec in specs):
        raise UsageError(
            f"The model {model.name!r} has no Input layers to tell its shapes. State each input, "
            "in order, as in --input image:Nx224x224x3 or --input tokens:NxT:int32."
        )
    sizes = Namespace(size for spec in specs for size in spec.shape or () if isinstance(size, str))
    values = [_value(s.name, s.shape, s.dtype or ir.DataType.FLOAT, sizes) for s in specs]
    parameters = inspect.signature(model.call).parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    if len(values) in (1, len(needed)):
        return Inputs(values, tuple)
    return Inputs(values, lambda flat: (list(flat),))


def _value(name: str, shape: Any, element: ir.DataType, names: Namespace) -> ir.Value:
    """An input value. The batch size is shared by all inputs, and other free sizes are not."""
    sizes = [
        (names.claim(f"d{axis}") if axis else BATCH) if size is None else size
        for axis, size in enumerate(shape)
    ]
    return ir.Value(name=name, type=ir.TensorType(element), shape=ir.Shape(sizes))
