"""Orders the nodes, so that similar blocks list their nodes in the same order."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from irconv.core import provenance
from irconv.core.blocks import Block
from irconv.core.graph import captures, is_constant, kind, present, subgraphs
from irconv.core.names import is_made_up
from irconv.core.ops import families
from irconv.core.shapes.elements import elements
from irconv.passes.structure.forms import is_layer


def reads(node: ir.Node) -> list[ir.Value]:
    """The tensors that a node or its subgraphs read, other than constants."""
    inner = (value for body in subgraphs(node) for value in captures(body))
    return [value for value in (*present(node), *inner) if not is_constant(value)]


def _producers(node: ir.Node) -> list[ir.Node]:
    makers = (value.producer() for value in reads(node))
    return [maker for maker in makers if maker is not None and maker.graph is node.graph]


def by_wiring(graph: ir.Graph) -> list[ir.Node]:
    """A topological order that takes the deepest input first: a branch, then its shortcut."""
    depths: dict[ir.Node, int] = {}
    makers = {node: _producers(node) for node in graph}
    for node, before in makers.items():
        depths[node] = 1 + max((depths[maker] for maker in before), default=0)

    def deepest_first(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
        return iter(sorted(nodes, key=lambda node: -depths[node]))

    placed: dict[ir.Node, None] = {}
    stack: list[tuple[ir.Node | None, Iterator[ir.Node]]] = [(None, deepest_first(makers))]
    while stack:
        waiting, pending = stack[-1]
        if (maker := next((item for item in pending if item not in placed), None)) is not None:
            in_turn = iter if maker.op_type == "Concat" else deepest_first
            stack.append((maker, in_turn(makers[maker])))
            continue
        stack.pop()
        if waiting is not None:
            placed[waiting] = None
    return list(placed)


def blockless(nodes: Sequence[ir.Node], spare_weights: bool = False) -> dict[ir.Node, None]:
    """The nodes that belong to no block: shape arithmetic, and what is shared, such as a mask.

    Clean-up leaves one copy of these, in the first block that needs it. With `spare_weights`, a
    node that reads one of the source's weights stays where it is.
    """
    sizes = {node for node in nodes if elements(node.outputs[0]) is not None}
    features: set[ir.Node] = set()
    sized = set(sizes)  # no input's elements reach these, as with a table of relative positions
    for node in nodes:
        if reads(node) and all(value.producer() in sized for value in reads(node)):
            sized.add(node)
        stays = is_layer(node) and (spare_weights or node not in sized)
        stays = stays or kind(node) in families.RANDOM or (spare_weights and _reads_weight(node))
        if node not in sizes and (stays or not features.isdisjoint(_producers(node))):
            features.add(node)
    shared: set[ir.Node] = set()
    for node in reversed(nodes if features else ()):
        readers = set(node.successors())
        if node not in features and node not in sizes and (len(readers) > 1 or readers & shared):
            shared.add(node)
    return {node: None for node in nodes if node in sizes or node in shared}


def _reads_weight(node: ir.Node) -> bool:
    origins = map(provenance.weight_origin, filter(is_constant, present(node)))
    return any(origin and not is_made_up(origin.name) for origin in origins)


def reinsert(tree: Block, nodes: Iterable[ir.Node]) -> None:
    """Insert each node as early as it can run, and there in the outermost block possible."""
    places = {node: index for index, node in enumerate(tree.nodes())}
    after = collections.defaultdict(list)
    for node in nodes:
        places[node] = max((places[maker] for maker in _producers(node)), default=-1)
        after[places[node]].append(node)

    def fill(block: Block) -> int:
        """Returns the index of the block's last node."""
        items: list[ir.Node | Block] = []
        last = -1
        for item in block.items:
            items += after.pop(last, ()) if items else ()
            last = fill(item) if isinstance(item, Block) else places[item]
            items.append(item)
        block.items = items
        return last

    first = after.pop(-1, [])
    last = fill(tree)
    tree.items = [*first, *tree.items, *after.pop(last, ())]
