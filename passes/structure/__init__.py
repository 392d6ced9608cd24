"""Find the blocks that the model's author wrote. The graph stays flat; see `core.blocks`.

    Conv Relu Conv Add  Conv Relu Conv Add  ->  ResidualBlock[Conv Relu Conv Add] twice

Any grouping of consecutive nodes gives a correct model, so these heuristics affect only style.
"""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import modules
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
    trees = {"blocks": find(model)}
    if modules.keeps_keys(model):
        trees["modules"] = _every_module(model)
    model.meta.update(trees)
    return any(any(tree.blocks()) for tree in trees.values())


def find(model: ir.Model) -> Block:
    """The tree of repeated blocks of a model whose shapes are inferred."""
    nodes = list(model.graph)
    aside = order.blockless(nodes)
    main = [node for node in nodes if node not in aside]
    tree = scopes.find(main, modules.classes(model))
    outlining_cost.prune(tree)
    if any(tree.blocks()):
        wiring.add_periods(tree)
        outlining_cost.prune(tree)
    if (saved := _saved(tree)) < 0.7 * lines(main):
        wired = wiring.find([node for node in order.by_wiring(model.graph) if node not in aside])
        outlining_cost.prune(wired)
        tree = wired if 0.8 * _saved(wired) > saved else tree
    if not any(tree.blocks()):
        return Block("Model", (), list(nodes))
    order.reinsert(tree, aside)
    return tree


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
