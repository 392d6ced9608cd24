"""Decides which blocks are worth a class or a function of their own."""

from __future__ import annotations

import collections
import itertools
import math
from dataclasses import replace

import onnx_ir as ir

from irconv.core.blocks import Block
from irconv.passes.structure.forms import lines, weight_layers
from irconv.passes.structure.order import reads

CLASS_LINES = 9  # what a definition costs
LARGE = 60  # a module of this many lines gets a class even if it occurs once
MODEL_LINES = 30  # a nested model may have as many ports as a block of this size
FEWEST_LINES, FEWEST_NESTED = 2.5, 6
SHARES = 0.8, 0.5  # how much of a top-level parent, and of a nested one, a block may fill


def prune(tree: Block) -> None:
    """Dissolve the blocks that would make the source neither shorter nor clearer."""
    sizes = {block: lines(block.nodes()) for block in tree.blocks()}
    alike = collections.defaultdict(list)
    for block, size in sizes.items():
        alike[block.kind, _scale(size)].append(size)
    summaries = {key: (len(found), min(found)) for key, found in alike.items()}

    main, whole = set(tree.nodes()), lines(tree.nodes())

    chosen, defined = set[tuple[str, int]](), set[tuple[str, int]]()

    def is_part(module: Block) -> bool:
        """Whether a module that occurs once is one of several large parts of the model."""
        return LARGE <= sizes[module] <= 0.6 * whole and len(module.items) > 2

    def kept(items: list[ir.Node | Block], room: float | None, outer: str) -> list[ir.Node | Block]:
        found: list[ir.Node | Block] = []
        for item in items:
            if not isinstance(item, Block):
                found.append(item)
                continue
            near = ((item.kind, _scale(sizes[item]) + step) for step in (-1, 0, 1))
            counts, smallest = zip(*filter(None, map(summaries.get, near)), strict=True)
            size = min(smallest)  # so that the variants of a block are treated alike
            fits = size >= FEWEST_LINES if room is None else FEWEST_NESTED <= size <= room
            pays = (sum(counts) - 1) * size > CLASS_LINES
            is_stack = item.kind == "RecurrentBlock" and len(weight_layers(item.nodes())) == 1
            is_unit = not (_is_list(item) or is_stack)
            key = item.kind, _scale(sizes[item])
            fits = fits or (bool(item.path) and key in defined)
            is_whole = is_unit and (fits or item.path) and _is_closed(item, size, main)
            item.is_model = item.is_model and _is_closed(item, MODEL_LINES, main)
            if item.is_model:
                found.append(replace(item, items=kept(item.items, None, item.kind)))
            elif is_whole and fits and pays and item.kind != outer:
                chosen.add(key)
                share = size * SHARES[room is not None]
                found.append(replace(item, items=kept(item.items, share, item.kind)))
            elif is_whole and room is None and item.path and is_part(item):
                found.append(replace(item, items=kept(item.items, None, item.kind)))
            else:
                found += kept(item.items, room, outer)
        return found

    # A module that has a class anyway is used even where it fills most of its parent.
    kept(tree.items, None, tree.kind)
    defined |= chosen
    tree.items = kept(tree.items, None, tree.kind)


def _scale(size: float) -> int:
    return round(math.log(size, 1.4))


def _is_closed(block: Block, size: float, main: set[ir.Node]) -> bool:
    """Whether few tensors cross the block's border, masks and sizes aside."""
    nodes = set(block.nodes())
    read = {value: value.producer() for node in nodes for value in reads(node)}
    inputs = [value for value, node in read.items() if node in main and node not in nodes]
    made = (value for node in nodes for value in node.outputs)
    outputs = [y for y in made if y.is_graph_output() or main.intersection(y.consumers()) - nodes]
    return len(inputs) + len(outputs) <= 2 + size // 6


def _is_list(block: Block) -> bool:
    """Whether the block holds only blocks of one kind, which print as a Sequential or a loop."""
    kinds = (item.kind if isinstance(item, Block) else None for item in block.items)
    runs = [name for name, _ in itertools.groupby(kinds)]
    if len(runs) > 1 or runs[0] is None:
        return False
    inner = [item for item in block.items if isinstance(item, Block)]
    return len(inner) == 1 or all(lines(item.nodes()) >= FEWEST_NESTED for item in inner)
