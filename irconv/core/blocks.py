"""A model's architecture: its nodes, grouped into blocks that nest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir


@dataclass(eq=False)
class Block:
    kind: str  # what it is, such as `Bottleneck`; blocks of one kind are alike
    path: tuple[str, ...]  # what it is called, outermost part first; any text
    items: list[ir.Node | Block]  # in an order in which they can run

    def nodes(self) -> Iterator[ir.Node]:
        for item in self.items:
            yield from item.nodes() if isinstance(item, Block) else [item]

    def blocks(self) -> Iterator[Block]:
        """Those inside it, each after its own."""
        for item in self.items:
            if isinstance(item, Block):
                yield from item.blocks()
                yield item


def of(model: ir.Model) -> Block:
    """What the `structure` pass found, or one block of all the nodes."""
    return model.meta.get("blocks") or Block("Model", (), list(model.graph))
