"""A model's architecture: its nodes, grouped into blocks that nest."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir


@dataclass(eq=False)
class Block:
    """A run of nodes and nested blocks that a printer may turn into a class or a function."""

    kind: str  # what it is, such as `Bottleneck`; blocks of one kind are alike
    path: tuple[str, ...]  # its module in the source, if that is known; any text
    items: list[ir.Node | Block]  # in an order in which they can run
    is_model: bool = False  # a model inside the source, such as a backbone, which stays one
    bodies: list[Block] = field(default_factory=list)  # for the root: the trees of all subgraphs

    def nodes(self) -> Iterator[ir.Node]:
        """All nodes, including those of nested blocks, in execution order."""
        for item in self.items:
            yield from item.nodes() if isinstance(item, Block) else [item]

    def blocks(self) -> Iterator[Block]:
        """Nested blocks, in post-order."""
        for item in self.items:
            if isinstance(item, Block):
                yield from item.blocks()
                yield item

    def dissolve(self, unwanted: Callable[[Block], object]) -> None:
        """Replace each unwanted nested block by its own items."""
        items: list[ir.Node | Block] = []
        for item in self.items:
            if isinstance(item, Block):
                item.dissolve(unwanted)
            items += item.items if isinstance(item, Block) and unwanted(item) else [item]
        self.items = items
        for body in self.bodies:
            body.dissolve(unwanted)


def of(model: ir.Model, every_module: bool = False) -> Block:
    """What the `structure` pass found, or one block of all the nodes.

    Where `modules.keeps_keys`, it has also found a block for each of the source's modules.
    """
    found = model.meta.get("modules" if every_module else "blocks")
    return found or Block("Model", (), list(model.graph))


def of_body(graph: ir.Graph) -> Block:
    """The same for a branch or for the body of a loop."""
    return graph.meta.get("blocks") or Block("Body", (), list(graph))


def by_models(
    items: Iterable[ir.Node | Block], counts: Callable[[Block], bool] = lambda block: True
) -> Iterator[tuple[Block | None, list[ir.Node | Block]]]:
    """Each nested model with its items, and each run of other items with None."""

    def model(item: ir.Node | Block) -> Block | None:
        return item if isinstance(item, Block) and item.is_model and counts(item) else None

    for found, run in itertools.groupby(items, model):
        yield found, found.items if found else list(run)
