"""A model's inputs and outputs, with the names and axis order that the user sees."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from irconv.core.axes import Perm
from irconv.core.shapes.symbols import Symbols


@dataclass(frozen=True)
class Port:
    """An input or an output of a built model."""

    name: str
    source_name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None  # a word or None is a free size
    perm: Perm | None = None  # built = source.transpose(perm)


@dataclass
class Label:
    """A port's name in the result and in the source, and how its axes were permuted."""

    name: str
    source_name: str
    perm: Perm | None = None


@dataclass
class Labels:
    """One label for each of the main graph's inputs and outputs, in their order."""

    inputs: list[Label]
    outputs: list[Label]
    state: dict[str, str] = field(default_factory=dict)  # source names: input, and its next value

    @staticmethod
    def of(model: ir.Model) -> Labels:
        """The model's labels. They start out as the values' own names."""
        if "labels" not in model.meta:
            inputs, outputs = (
                [Label(str(value.name), str(value.name)) for value in side]
                for side in (model.graph.inputs, model.graph.outputs)
            )
            model.meta["labels"] = Labels(inputs, outputs)
        return model.meta["labels"]


def ports(model: ir.Model) -> tuple[list[Port], list[Port]]:
    """The inputs and the outputs, as the graph now has them."""
    labels, graph, symbols = Labels.of(model), model.graph, Symbols.of(model)
    return (
        [_port(*pair, symbols) for pair in zip(labels.inputs, graph.inputs, strict=True)],
        [_port(*pair, symbols) for pair in zip(labels.outputs, graph.outputs, strict=True)],
    )


def _port(label: Label, value: ir.Value, symbols: Symbols) -> Port:
    def shown(dim: int | ir.SymbolicDim) -> int | str | None:
        return dim if isinstance(dim, int) else symbols.name_of(dim)

    shape = None if value.shape is None else tuple(map(shown, value.shape))
    element = "unknown" if value.dtype is None else value.dtype.numpy().name
    return Port(label.name, label.source_name, element, shape, label.perm)
