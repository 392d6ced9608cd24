"""The output shapes that a source declares. They may be stale, so they only fill gaps."""

from __future__ import annotations

import dataclasses
import re

import onnx_ir as ir

from irconv.core import axes
from irconv.core.names import Namespace, identifier
from irconv.core.ports import Port
from irconv.core.shapes.symbols import Symbols

# Exporters give these names to many free sizes that have nothing to do with each other.
_ANONYMOUS = {"", "?", "-1", "none", "null", "unk", "unknown", "dynamic"}
_TORCH_SYMBOLS = "pkg.torch.export.ExportedProgram.range_constraints"  # in the graph's metadata


def size_name(dim: int | ir.SymbolicDim) -> str | None:
    """The source's name for a free size, or None for a placeholder such as `unk`."""
    text = "" if isinstance(dim, int) else dim.value or ""
    return None if text.lower() in _ANONYMOUS else text


def input_size_names(model: ir.Model) -> dict[str, str]:
    """The identifier to show for each named free size of the inputs.

    An author's name is kept. An exporter's `s77` becomes `N`, or `d2` on axis 2, as if nameless.
    """
    first_axis: dict[str, int] = {}
    for value in model.graph.inputs:
        for axis, dim in enumerate(value.shape or ()):
            if text := size_name(dim):
                first_axis.setdefault(text, axis)
    names, made_up = Namespace(), [text for text in first_axis if _is_made_up(text, model)]
    shown = {text: names.claim(identifier(text, "d")) for text in first_axis if text not in made_up}
    for text in made_up:
        shown[text] = names.claim(f"d{first_axis[text]}" if first_axis[text] else "N")
    return shown


def _is_made_up(name: str | None, model: ir.Model) -> bool:
    """Whether it is a symbol of PyTorch's exporter, such as `s77` or `u0`, or a formula of some."""
    symbols = set(re.findall(r"\b[su]\d+\b", name or ""))
    if (listed := model.graph.metadata_props.get(_TORCH_SYMBOLS)) is not None:
        return not symbols.isdisjoint(re.findall(r"\w+", listed))
    # Tools strip the metadata. An author might well write `s1`, but hardly `s77`.
    return model.producer_name == "pytorch" and any(len(symbol) > 2 for symbol in symbols)


class DeclaredOutputs:
    """The declared ranks of the outputs, and the names of their free sizes."""

    def __init__(self, model: ir.Model) -> None:
        shown = input_size_names(model)

        def name_of(dim: int | ir.SymbolicDim) -> str | None:
            name = size_name(dim)
            return shown.get(name or "") if _is_made_up(name, model) else name

        self._size_names = {
            value.name: [name_of(dim) for dim in value.shape]
            for value in model.graph.outputs
            if value.shape is not None
        }

    @staticmethod
    def of(model: ir.Model) -> DeclaredOutputs:
        """The model's declarations, which are read from its graph on first use."""
        if "declared" not in model.meta:
            model.meta["declared"] = DeclaredOutputs(model)
        return model.meta["declared"]

    def fill_ranks(self, model: ir.Model) -> bool:
        """Give outputs of unknown rank the declared one, and say whether there were any.

        Some exporters write a scalar's shape for any that they do not know.
        """
        unranked = [v for v in model.graph.outputs if v.shape is None and self._names(v.name)]
        for value in unranked:
            value.shape = ir.Shape([Symbols.of(model).unknown() for _ in self._names(value.name)])
        return bool(unranked)

    def with_size_names(self, port: Port) -> Port:
        """Name the port's nameless free sizes as the source does."""
        names = self._names(port.source_name)
        if port.shape is None or len(names) != len(port.shape):
            return port
        pairs = zip(port.shape, axes.permute(names, port.perm) if port.perm else names, strict=True)
        shape = tuple(
            identifier(name, "d") if size is None and name else size for size, name in pairs
        )
        return dataclasses.replace(port, shape=shape)

    def _names(self, output: str | None) -> list[str | None]:
        return self._size_names.get(output, [])
