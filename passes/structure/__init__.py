"""Find the blocks that the model's author wrote. The graph stays flat; see `core.blocks`.

    Conv Relu Conv Add  Conv Relu Conv Add  ->  ResidualBlock[Conv Relu Conv Add] twice

Any grouping of consecutive nodes gives a correct model, so these heuristics affect only style.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from irconv.core import blocks, modules
from irconv.core.blocks import Block
from irconv.passes.registry import Goal, Position, graph_pass
from irconv.passes.structure import order, outlining_cost, scopes, wiring
from irconv.passes.structure.forms import form, lines


@graph_pass(
    "structure",
    "Find repeated blocks, which become classes or functions",
    applies=lambda goal: goal.target.has_blocks,
    position=Position.LAST,
)
def run(model: ir.Model, goal: Goal) -> bool:
    trees = {"blocks": find(model, model.graph)}
    if modules.keeps_keys(model):
        trees["modules"] = _every_module(model)
    for body in () if goal.trainable else model.graph.subgraphs():  # those may share their weights
        body.meta["blocks"] = find(model, body)
        trees["blocks"].bodies.append(body.meta["blocks"])
    model.meta.update(trees)
    return any(any(tree.blocks()) for tree in (*trees.values(), *trees["blocks"].bodies))


def find(model: ir.Model, graph: ir.Graph) -> Block:
    """The tree of repeated blocks of a graph whose shapes are inferred."""
    nodes = list(graph)
    aside = order.blockless(nodes)
    main = [node for node in nodes if node not in aside]
    tree = scopes.find(main, modules.classes(model))
    if graph is model.graph:
        scopes.mark_models(tree, model)
    outlining_cost.prune(tree)
    if any(tree.blocks()):
        wiring.add_periods(tree)
        outlining_cost.prune(tree)
    if (saved := _saved(tree)) < 0.7 * lines(main):
        wired = _by_wiring(tree, [node for node in order.by_wiring(graph) if node not in aside])
        outlining_cost.prune(wired)
        tree = wired if 0.8 * _saved(wired) > saved else tree
    if not any(tree.blocks()):
        return Block("Model", (), list(nodes))
    order.reinsert(tree, aside)
    return tree


def _by_wiring(tree: Block, nodes: Sequence[ir.Node]) -> Block:
    """Find blocks from the wiring: inside each nested model of the tree, and between them."""

    def found(items: Iterable[ir.Node | Block]) -> list[ir.Node | Block]:
        own = set(Block("", (), list(items)).nodes())
        return wiring.find([node for node in nodes if node in own]).items

    parts: list[ir.Node | Block] = []
    for model, run in blocks.by_models(tree.items):
        parts += [replace(model, items=found(run))] if model else found(run)
    return Block("Model", (), parts)


def _every_module(model: ir.Model) -> Block:
    nodes = list(model.graph)
    aside = order.blockless(nodes, spare_weights=True)
    tree = scopes.find([node for node in nodes if node not in aside], modules.classes(model))
    tree.dissolve(lambda block: scopes.is_no_class(block, modules.classes(model)))
    order.reinsert(tree, aside)
    return tree


def _saved(tree: Block) -> float:
    """Estimate how many lines of source the blocks save."""
    seen: set[object] = set()

    def saved(block: Block) -> float:
        nodes = list(block.nodes())
        if (shape := form(nodes)) in seen:
            return lines(nodes)
        seen.add(shape)
        return sum(saved(item) for item in block.items if isinstance(item, Block))

    return saved(tree)
