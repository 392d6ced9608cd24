"""A model's inputs and outputs as the user meets them."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from irconv.core.axes import Perm


@dataclass(frozen=True)
class Port:
    name: str
    source_name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None  # a word or None is a free size
    perm: Perm | None = None  # built = source.transpose(perm)


@dataclass
class Label:
    """What the graph cannot say of a port."""

    name: str
    source_name: str
    perm: Perm | None = None


@dataclass
class Labels:
    """One label for each of the main graph's inputs and outputs, in their order."""

    inputs: list[Label]
    outputs: list[Label]

    @staticmethod
    def of(model: ir.Model) -> Labels:
        """On first use, the labels are the values' own names."""
        if "labels" not in model.meta:
            sides = model.graph.inputs, model.graph.outputs
            model.meta["labels"] = Labels(
                *([Label(str(value.name), str(value.name)) for value in side] for side in sides)
            )
        return model.meta["labels"]


def ports(model: ir.Model) -> tuple[list[Port], list[Port]]:
    """The inputs and the outputs, as the graph now has them."""
    labels, graph = Labels.of(model), model.graph
    return (
        [_port(*pair) for pair in zip(labels.inputs, graph.inputs, strict=True)],
        [_port(*pair) for pair in zip(labels.outputs, graph.outputs, strict=True)],
    )


def _port(label: Label, value: ir.Value) -> Port:
    def shown(dim: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(dim, int):
            return dim
        return dim.value if dim.value and dim.value.isidentifier() and dim.value[0] != "_" else None

    shape = None if value.shape is None else tuple(map(shown, value.shape))
    element = "unknown" if value.dtype is None else value.dtype.numpy().name
    return Port(label.name, label.source_name, element, shape, label.perm)
