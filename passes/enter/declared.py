"""The output shapes that a source declares. They may be stale, so they only fill gaps."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from irconv.core import axes
from irconv.core.names import identifier
from irconv.core.ports import Port
from irconv.core.shapes.symbols import Symbols

# Exporters give these names to many free sizes that have nothing to do with each other.
_ANONYMOUS = {"", "?", "-1", "none", "null", "unk", "unknown", "dynamic"}


def size_name(dim: int | ir.SymbolicDim) -> str | None:
    """The source's name for a free size, or None for a placeholder such as `unk`."""
    text = "" if isinstance(dim, int) else dim.value or ""
    return None if text.lower() in _ANONYMOUS else text


class DeclaredOutputs:
    """The declared ranks of the outputs, and the names of their free sizes."""

    def __init__(self, graph: ir.Graph) -> None:
        self._size_names = {
            value.name: [size_name(dim) for dim in value.shape]
            for value in graph.outputs
            if value.shape is not None
        }

    @staticmethod
    def of(model: ir.Model) -> DeclaredOutputs:
        """The model's declarations, which are read from its graph on first use."""
        if "declared" not in model.meta:
            model.meta["declared"] = DeclaredOutputs(model.graph)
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
