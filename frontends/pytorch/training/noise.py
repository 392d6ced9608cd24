"""Recognises dropout, stochastic depth and Gaussian noise in a decomposed trace.

x * new_empty(n, 1).bernoulli_(keep) / keep    ->  x, marked as shared dropout
x + randn_like(x) * stddev                     ->  x, marked as Gaussian noise
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from irconv.core.training import Kind
from irconv.frontends.pytorch import graphs
from irconv.frontends.pytorch.aten.training_ops import DROPOUT
from irconv.frontends.pytorch.training.markers import Findings

_KEEPING_VALUES = "_to_copy", "alias", "clone", "convert_element_type", "unsqueeze", "view"
_TOLERANCE = 1e-6


def sites(graph: Graph) -> set[tuple[str, str]]:
    """The sites at which the graph draws random numbers."""
    return {graphs.site(node) for node in graph.nodes if _is_random(node)}


def raise_idioms(graph: Graph, findings: Findings, kept: Collection[tuple[str, str]]) -> None:
    """Replace the idioms in place. Draws at the `kept` sites stay, as inference has them too."""
    graphs.remove_unread(graph)
    for node in [x for x in graph.nodes if _is_random(x) and graphs.site(x) not in kept]:
        name = graphs.name(node)
        if name in ("dropout", "native_dropout"):
            _dropout(node)
        elif name in ("randn", "randn_like"):
            _gaussian(node, 1, findings)
        elif name in ("normal", "normal_functional"):
            given = graphs.arguments(node)
            if _number(given["mean"]) == 0 and (stddev := _number(given["std"])):
                _gaussian(node, stddev, findings)
        elif (mask := _mask(node)) is not None:
            _masking(*mask, findings)
    graphs.remove_unread(graph)


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _dropout(node: Node) -> None:
    x, rate, is_on = graphs.arguments(node).values()
    result = node if graphs.name(node) == "dropout" else _only_user(node)
    if result is None or (result.target is operator.getitem and result.args[1] != 0):
        return
    if is_on is not False and isinstance(rate, int | float) and 0 < rate < 1:
        graphs.replace(result, graphs.insert(result, DROPOUT, x, float(rate)))


def _gaussian(draw: Node, stddev: float, findings: Findings) -> None:
    noise, scale = _scaled(draw)
    stddev *= scale
    total = _only_user(noise)
    if total is None or graphs.name(total) not in ("add", "sub"):
        return
    first, second, alpha = graphs.arguments(total).values()
    if not isinstance(alpha, int | float) or (
        first is noise and (alpha != 1 or graphs.name(total) == "sub")
    ):
        return
    x = second if first is noise else first
    if x is not noise and _is_alike(x, total) and _count(draw) == _count(x) and stddev * alpha:
        stddev = float(abs(stddev * alpha))
        graphs.replace(total, findings.mark(x, total, Kind.GAUSSIAN_NOISE, stddev=stddev))


def _mask(draw: Node) -> tuple[Node, float] | None:
    """The 0/1 mask that is made from the draw, and the probability of a 1."""
    name, user = graphs.name(draw), _only_user(draw)
    if name == "bernoulli":
        keep = graphs.arguments(draw).get("p", _fill(draw.all_input_nodes[0]))
        return (draw, keep) if isinstance(keep, float) else None
    if name not in ("rand", "rand_like") or user is None or user.kwargs:
        return None
    if graphs.name(user) == "add" and (floor := _only_user(user)) is not None:
        keep = _number(user.args[1] if user.args[0] is draw else user.args[0])
        return (floor, keep) if keep is not None and graphs.name(floor) == "floor" else None
    is_compared = graphs.name(user) in ("lt", "le", "gt", "ge") and user.args[0] is draw
    if is_compared and (limit := _number(user.args[1])) is not None:
        return user, limit if graphs.name(user).startswith("l") else 1 - limit
    return None


def _masking(mask: Node, keep: float, findings: Findings) -> None:
    """Mark `x * mask / keep`. The division may apply to the mask, to `x` or to their product."""
    mask, scale = _scaled(mask)
    result = _only_user(mask)
    if result is None or graphs.name(result) != "mul" or not 0 < keep < 1:
        return
    x: Any = result.args[1] if result.args[0] is mask else result.args[0]
    if x is mask or not _is_alike(x, result):
        return

    def restores(factor: float | None) -> bool:
        return factor is not None and math.isclose(scale * factor * keep, 1, rel_tol=_TOLERANCE)

    after = _only_user(result)
    if after is not None and restores(_factor(after)):
        result = after
    elif restores(_factor(x)):
        x = next(item for item in x.all_input_nodes if _number(item) is None)
    elif not restores(1):
        return
    if not _is_alike(x, result):
        return
    own, drawn = graphs.dimensions(x), graphs.dimensions(mask)
    drawn = ("1",) * (len(own) - len(drawn)) + drawn
    shared = [axis for axis, size in enumerate(drawn) if size == "1" and (axis or own[0] != "1")]
    rate = round(1 - keep, 12)
    if shared:
        y = findings.mark(x, result, Kind.SHARED_DROPOUT, rate=rate, shared=shared)
    else:
        y = graphs.insert(result, DROPOUT, x, rate)
    graphs.replace(result, y)


def _scaled(node: Node) -> tuple[Node, float]:
    """The last of the casts, reshapes and scalings that follow the node, and their factor."""
    scale = 1.0
    while (user := _only_user(node)) is not None:
        if (factor := _factor(user)) is not None:
            scale *= factor
        elif not _keeps_values(user, node):
            break
        node = user
    return node, scale


def _keeps_values(user: Node, node: Node) -> bool:
    if graphs.name(user) == "copy":
        return user.args[1] is node and _count(user) == _count(node) and graphs.is_float(user)
    stays_exact = graphs.is_float(user) or not graphs.is_float(node)
    return graphs.name(user) in _KEEPING_VALUES and user.args[0] is node and stays_exact


def _factor(node: Node) -> float | None:
    """The number that the node multiplies a tensor by."""
    if graphs.name(node) not in ("mul", "div") or node.kwargs:
        return None
    first, second = map(_number, node.args)
    if graphs.name(node) == "div":
        return 1 / second if second and first is None else None
    return second if first is None else first if second is None else None


def _number(item: Any) -> float | None:
    """The Python number that this is, even if type promotion made it a tensor. Otherwise None."""
    if isinstance(item, Node) and graphs.name(item) == "scalar_tensor":
        item = item.args[0]
    return item if isinstance(item, int | float) else None


def _fill(node: Node) -> Any:
    return node.args[1] if graphs.name(node) in ("full", "full_like") else None


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _count(node: Node) -> list[str]:
    """A key that is equal for two tensors with the same number of elements."""
    return sorted(size for size in graphs.dimensions(node) if size != "1")


def _is_alike(x: Any, result: Node) -> bool:
    if not graphs.is_float(x) or x.meta["val"].dtype != result.meta["val"].dtype:
        return False
    return graphs.dimensions(x) == graphs.dimensions(result)
