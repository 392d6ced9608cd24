"""Finds blocks from the wiring alone: repeated regions, and repeated chains between them."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from irconv.core.blocks import Block
from irconv.core.graph import kind
from irconv.core.ops import families
from irconv.core.ops.operators import plain_kind
from irconv.passes.structure.forms import are_wide, class_name, form, label, lines, weight_layers
from irconv.passes.structure.order import reads

LONGEST_PERIOD = 16
MOST_TEMPLATES = 32  # how many repeated regions a unique one is compared with
Item = ir.Node | Block
_PER_ELEMENT = families.UNARY | {"Add", "BatchNormalization", "Clip", "Mul", "PRelu"}


def find(nodes: Sequence[ir.Node]) -> Block:
    """The tree of candidate blocks, for nodes in the order of `order.by_wiring`."""
    tree = Block("Model", (), _regions(nodes))
    _Recurring(tree, set(nodes)).arrange(tree, is_outermost=True)
    _group_gaps(tree)
    return tree


def add_periods(tree: Block) -> None:
    """Add a block for the body of a loop over several lists of layers, which is no module."""
    for block in (*tree.blocks(), tree):
        paths = [item.path for item in block.items if isinstance(item, Block) and item.path]
        if not paths or any(path[-1].isdigit() for path in paths):  # else each has its own name
            block.items = _with_periods(block.items, is_outermost=False)


def _nodes(items: Sequence[Item]) -> list[ir.Node]:
    return list(Block("", (), list(items)).nodes())


def _block(items: Sequence[Item]) -> Block:
    return Block(class_name(_nodes(items)), (), list(items))


class _Recurring:
    def __init__(self, tree: Block, main: set[ir.Node]) -> None:
        self._main = main
        self._forms = {region: form(list(region.nodes())) for region in tree.blocks()}
        self._counts = collections.Counter(self._forms.values())
        common = (shape for shape, count in self._counts.most_common(MOST_TEMPLATES) if count > 1)
        self._templates = [_labels(shape) for shape in common if len(shape) > 3]

    def arrange(self, block: Block, is_outermost: bool = False) -> None:
        items = _with_activations(list(self._kept(block.items, is_outermost)))
        for item in items:
            if isinstance(item, Block):
                item.kind = class_name(list(item.nodes()))
        if is_outermost:
            items = _with_plain_variants(items)
        block.items = _with_periods(items, is_outermost)

    def _kept(self, items: Sequence[Item], is_outermost: bool) -> Iterator[Item]:
        for item in items:
            if not isinstance(item, Block):
                yield item
            elif self._recurs(item) and self._inputs(item) <= 1 + is_outermost:
                self.arrange(item)
                yield item
            else:
                yield from self._kept(item.items, is_outermost)

    def _recurs(self, region: Block) -> bool:
        """Whether the region occurs again. One projection more or less still counts as the same."""
        if len(shape := self._forms[region]) < 3:
            return False
        own = _labels(shape)
        near = (((own - other) + (other - own)).total() <= 2 for other in self._templates)
        return bool(weight_layers(region.nodes())) and (self._counts[shape] > 1 or any(near))

    def _inputs(self, region: Block) -> int:
        nodes = set(region.nodes())
        makers = {value.producer() for node in nodes for value in reads(node)}
        return len((makers & self._main) - nodes)


def _follows(item: Item, earlier: Item) -> bool:
    """Whether the item is an elementwise node that alone reads the earlier item's result."""
    if isinstance(item, Block) or plain_kind(item) not in _PER_ELEMENT:
        return False
    last = earlier
    while isinstance(last, Block):
        last = last.items[-1]
    return reads(item) == [last.outputs[0]] and len(last.outputs[0].consumers()) == 1


def _with_activations(items: Sequence[Item]) -> list[Item]:
    """Move an activation into the region before it, if other regions are followed by it too."""
    after = {
        item: label(item)
        for region, item in itertools.pairwise(items)
        if isinstance(region, Block) and _follows(item, region) and isinstance(item, ir.Node)
        if kind(item) in {*families.UNARY, "Clip"}
    }
    counts = collections.Counter(after.values())
    found: list[Item] = []
    for item in items:
        if item in after and counts[after[item]] > 1:
            found[-1].items.append(item)  # type: ignore[union-attr]
        else:
            found.append(item)
    return found


def _units(items: Sequence[Item]) -> list[list[Item]]:
    """Group each layer with the padding before it and the norm and activation after it."""
    units: list[list[Item]] = []
    for item in items:
        last = units[-1][-1] if units else None
        if isinstance(last, ir.Node) and isinstance(item, ir.Node):
            is_padded = label(last) == "Pad" and last.outputs[0] in item.inputs
            if is_padded or _follows(item, last):
                units[-1].append(item)
                continue
        units.append([item])
    return units


def _with_plain_variants(items: Sequence[Item]) -> list[Item]:
    """Also find the variant of a block that changes sizes, and so has no shortcut."""
    kinds = {weight_layers(item.nodes()): item.kind for item in items if isinstance(item, Block)}
    kinds = {layers: name for layers, name in kinds.items() if len(set(layers)) > 1}
    widths = {are_wide(item.nodes()) for item in items if isinstance(item, Block)}
    units, start = _units(items), 0
    layers = [weight_layers(_nodes(unit)) for unit in units]
    found: list[Item] = []
    while start < len(units):
        seen: tuple[str, ...] = ()
        stop = start + 1
        is_loose = layers[start] and not isinstance(units[start][0], Block)
        for index in range(start, min(start + LONGEST_PERIOD, len(units)) if is_loose else 0):
            seen += layers[index]
            if layers[index] in kinds:
                break
            chain = [*itertools.chain(*units[start : index + 1])]
            if layers[index] and seen in kinds and are_wide(_nodes(chain)) in widths:
                stop = index + 1
                found.append(Block(kinds[seen], (), chain))
                break
        if stop == start + 1:
            found += units[start]
        start = stop
    return found


def _with_periods(items: Sequence[Item], is_outermost: bool) -> list[Item]:
    """Make a block of each sequence that repeats back to back, such as attention plus MLP."""

    def unit_key(unit: Sequence[Item]) -> object:
        if isinstance(unit[0], Block):
            return unit[0].kind
        return weight_layers(_nodes(unit)) or form(_nodes(unit))

    runs = [list(run) for _, run in itertools.groupby(_units(items), unit_key)]
    tokens = [(unit_key(run[0]), len(run)) for run in runs]
    found: list[Item] = []
    start = 0
    while start < len(runs):
        unit = runs[start][0]
        period, count = _period(tokens, start) if weight_layers(_nodes(unit)) else (1, 1)
        if [token[0] for token in tokens[start : start + period]] == [("Conv",), ("Depthwise",)]:
            period = count = 1  # a separable convolution starts with its depthwise half
        for first in range(start, start + period * count, period):
            units = [*itertools.chain(*runs[first : first + period])]
            if period > 1:
                inside = _with_periods([*itertools.chain(*units)], is_outermost=False)
                found.append(_block(inside))
            else:
                least = 2 if len(units) > 5 else 3
                for own in units:
                    is_block = is_outermost and len(own) >= least and weight_layers(_nodes(own))
                    found += [_block(own)] if is_block else own
        start += period * count
    return found


def _period(tokens: Sequence[object], start: int) -> tuple[int, int]:
    """The period and the count of the longest repetition that begins at `start`."""
    best = 1, 1
    for period in range(2, LONGEST_PERIOD + 1):
        end = start + period
        while end < len(tokens) and tokens[end] == tokens[end - period]:
            end += 1
        count = (end - start) // period
        if count > 1 and period * count > best[0] * best[1]:
            best = period, count
    return best


def _group_gaps(tree: Block) -> None:
    """Make blocks of the repeated chains between blocks, or between nodes that join tensors."""

    def is_loose(item: Item) -> bool:
        return isinstance(item, ir.Node) and len(set(reads(item))) == 1

    gaps = [(loose, list(run)) for loose, run in itertools.groupby(tree.items, is_loose)]
    forms = [form(_nodes(run)) if loose else None for loose, run in gaps]
    counts = collections.Counter(forms)
    tree.items = []
    for shape, (_, run) in zip(forms, gaps, strict=True):
        recurs = shape and counts[shape] > 1 and lines(_nodes(run)) > 4
        tree.items += [_block(run)] if recurs else run


def _labels(shape: Sequence[object]) -> collections.Counter[object]:
    return collections.Counter(step[0] for step in shape)  # type: ignore[index]


class _Edge(NamedTuple):
    value: ir.Value
    start: int
    end: int


def _regions(nodes: Sequence[ir.Node]) -> list[Item]:
    """Nest the nodes by cutting where one tensor crosses, then again without the longest edges."""
    places = {node: index for index, node in enumerate(nodes)}
    first = nodes[0].inputs[:1] if nodes else ()
    edges = [
        _Edge(value, places.get(value.producer(), -1), index)  # type: ignore[arg-type]
        for index, node in enumerate(nodes)
        for value in reads(node)
        if value.producer() in places or value in first
    ]
    return _cut(nodes, 0, len(nodes), edges)


def _cut(nodes: Sequence[ir.Node], low: int, high: int, edges: Sequence[_Edge]) -> list[Item]:
    while len(cuts := _cut_points(low, high, edges)) == 2 and high - low > 1:
        edges = _shorter(edges, low)
    ending = collections.defaultdict(list)
    for edge in edges:
        ending[edge.end].append(edge)
    items: list[Item] = []
    for start, stop in itertools.pairwise(cuts):
        if stop - start == 1:
            items.append(nodes[start])
        else:
            inner = [edge for index in range(start, stop) for edge in ending[index]]
            items.append(Block("", (), _cut(nodes, start, stop, inner)))
    return items


def _cut_points(low: int, high: int, edges: Sequence[_Edge]) -> list[int]:
    """The two ends, and the points between them that at most one tensor crosses."""
    spans = {edge.value: (max(edge.start + 1, low), edge.end) for edge in edges}
    changes = [0] * (high - low + 1)
    for first, last in spans.values():
        changes[first - low] += 1
        changes[last + 1 - low] -= 1
    alive = enumerate(itertools.accumulate(changes), low)
    return [place for place, count in alive if count <= 1 or place in (low, high)]


def _shorter(edges: Sequence[_Edge], low: int) -> list[_Edge]:
    """Drop edges over half the longest, and all edges of a tensor that has 3 or more such."""
    lengths = [edge.end - max(edge.start, low - 1) for edge in edges]
    limit = max(lengths) // 2
    far = collections.Counter(e.value for e, n in zip(edges, lengths, strict=True) if n > limit)
    return [e for e, n in zip(edges, lengths, strict=True) if n <= limit and far[e.value] < 3]
