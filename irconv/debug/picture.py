"""Lays out each block of an outline with Graphviz, which sees only numbers and none of its text."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import pygraphviz

from irconv.debug.outline import Part
from irconv.verification.result import Comparison

WIDTH, HEIGHT, MARGIN = 168, 38, 10  # points
_STATES = ("unseen", "agrees", "differs", "first")  # a block has the last that it holds


@dataclass
class Box:
    """A node, a port or a block in a picture."""

    part: Part
    state: str
    count: int  # of the nodes in a block
    error: float | None
    opens: int | None  # the view of a block
    x: float = 0
    y: float = 0


@dataclass
class View:
    """The picture of one block."""

    title: str
    parent: int | None
    is_open: bool  # it leads to the first bad node
    boxes: list[Box] = field(default_factory=list)
    edges: list[str] = field(default_factory=list)  # SVG paths
    width: float = 0
    height: float = 0


def views(whole: Part, compared: Mapping[str, Comparison], first: str | None) -> list[View]:
    """A view of the whole model, and then one of each block, after its parent's."""
    found: list[View] = []

    def state(name: str) -> str:
        if name == first or name not in compared:
            return "first" if name == first else "unseen"
        return "differs" if compared[name].problem else "agrees"

    def add(block: Part, parent: int | None, is_open: bool) -> int:
        number = len(found)
        found.append(view := View(f"{block.kind} {block.name}".strip(), parent, is_open))
        for part in block.parts:
            leaves = list(part.leaves())
            names = [name for leaf in leaves for name in leaf.results]
            worst = max(map(state, names), key=_STATES.index, default="unseen")
            errors = [e for x in names if x in compared and (e := compared[x].error) is not None]
            opens = add(part, number, worst == "first") if part.parts else None
            view.boxes.append(Box(part, worst, len(leaves), max(errors, default=None), opens))
        _lay_out(view)
        return number

    add(whole, None, True)
    return found


def _lay_out(view: View) -> None:
    graph = pygraphviz.AGraph(directed=True, strict=True, ranksep=0.25, nodesep=0.2)
    graph.node_attr.update(
        shape="box", label="", fixedsize="true", width=WIDTH / 72, height=HEIGHT / 72
    )
    graph.edge_attr.update(arrowsize=0.6)
    makers: dict[str, int] = {}
    for index, box in enumerate(view.boxes):
        graph.add_node(index)
        for leaf in box.part.leaves():
            sources = (makers.get(name, index) for name in leaf.operands)
            graph.add_edges_from((source, index) for source in sources if source != index)
            makers |= dict.fromkeys(leaf.results, index)
    graph.layout("dot")
    *_, right, top = map(float, graph.graph_attr["bb"].split(","))
    view.width, view.height = right + 2 * MARGIN, top + 2 * MARGIN

    def point(text: str) -> tuple[float, float]:
        x, y = map(float, text.split(",")[-2:])
        return round(x + MARGIN, 1), round(top - y + MARGIN, 1)

    for index, box in enumerate(view.boxes):
        box.x, box.y = point(graph.get_node(index).attr["pos"])
    for edge in graph.edges():
        tip, start, *curve = (f"{x} {y}" for x, y in map(point, edge.attr["pos"].split()))
        view.edges.append(f"M{start}C{' '.join(curve)}L{tip}")
