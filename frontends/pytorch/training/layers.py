"""Rewrites the operators that have a training mode into their inference form, with a marker."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from irconv.core.training import Kind
from irconv.frontends.pytorch.training import gradients, graphs, markers
from irconv.frontends.pytorch.training.markers import Findings

aten = torch.ops.aten

_DROPOUTS = {  # whether it is alpha dropout, and whether it drops whole channels
    "dropout": (False, False),
    "feature_dropout": (False, True),
    "alpha_dropout": (True, False),
    "feature_alpha_dropout": (True, True),
}


@dataclass
class Rewriter:
    findings: Findings
    random_in_inference: Collection[tuple[str, str]] = ()  # sites that are left as they are
    cumulative: Collection[str] = ()  # the paths of BatchNorms with momentum=None
    is_mode_lost: Callable[[Node], bool] = lambda node: False  # then an idle layer trains

    def run(self, module: GraphModule) -> None:
        for node in list(module.graph.nodes):
            name = graphs.name(node).removesuffix("_")
            if getattr(node.target, "namespace", "") != "aten":
                continue
            if name in _DROPOUTS:
                self._dropout(node, *_DROPOUTS[name])
            elif name == "batch_norm":
                self._batch_norm(node)
            elif name in ("gru", "lstm", "rnn_relu", "rnn_tanh"):
                self._recurrent(node)
            elif name.lstrip("_").startswith("embedding"):
                self._embedding(node)
            elif name == "rrelu":
                self._rrelu(node)
            elif "fake_quant" in name:
                self._fake_quantize(node)

    def _dropout(self, node: Node, is_alpha: bool, by_channel: bool) -> None:
        x, rate, is_on = graphs.arguments(node).values()
        if is_on and graphs.site(node) in self.random_in_inference:
            return
        if not (is_on or self.is_mode_lost(node)) or rate == 0:
            graphs.replace(node, x)
            return
        if not isinstance(rate, float | int) or rate == 1 or not graphs.is_float(x):
            return
        shared = list(range(2, len(graphs.dimensions(x)))) if by_channel else []
        if is_alpha or shared:
            kind = Kind.ALPHA_DROPOUT if is_alpha else Kind.SHARED_DROPOUT
            settings: dict[str, Any] = {"shared": shared} if shared else {}
            y = self.findings.mark(x, node, kind, rate=float(rate), **settings)
        else:
            y = graphs.insert(node, markers.DROPOUT, x, float(rate))
        _replace_result(node, y)

    def _batch_norm(self, node: Node) -> None:
        given = graphs.arguments(node)
        statistics = given["running_mean"], given["running_var"]
        if not all(x is not None and x.op == "placeholder" for x in statistics):
            return
        if given["training"] or self.is_mode_lost(node):
            graphs.set_argument(node, "training", False)
            is_cumulative = graphs.module_path(node) in self.cumulative
            kind = Kind.CUMULATIVE_STATISTICS if is_cumulative else Kind.BATCH_STATISTICS
            self.findings.note(node, kind)
        else:
            self.findings.note(node, Kind.FIXED_STATISTICS)

    def _recurrent(self, node: Node) -> None:
        given = graphs.arguments(node)
        if given["train"] or self.is_mode_lost(node):
            graphs.set_argument(node, "train", False)
            if given["dropout"] < 1:
                graphs.annotate(node, markers.LAYER_DROPOUT, given["dropout"])
            elif given["num_layers"] > 1:
                self.findings.other(graphs.module_path(node), "dropout=1 between recurrent layers")

    def _embedding(self, node: Node) -> None:
        """A bag's translation already leaves its padding out."""
        given, path = graphs.arguments(node), graphs.module_path(node)
        if given.get("scale_grad_by_freq"):
            self.findings.other(path, "an embedding with scale_grad_by_freq")
        if graphs.name(node) == "embedding" and given["padding_idx"] >= 0:
            self.findings.note(node, Kind.PADDING_ROW, index=given["padding_idx"])

    def _rrelu(self, node: Node) -> None:
        x, lower, upper, is_on, _ = graphs.arguments(node).values()
        if is_on and graphs.site(node) not in self.random_in_inference:
            _replace_result(node, graphs.insert(node, _random_leaky_relu, x, lower, upper))

    def _fake_quantize(self, node: Node) -> None:
        """The gradient goes straight through, wherever the number is in range."""
        given = graphs.arguments(node)
        if graphs.name(node) not in _FAKE_QUANTIZERS:
            self.findings.other(graphs.module_path(node), f"the gradient of {graphs.name(node)}")
            return
        x = given["self"]
        limits = [given[key] for key in ("scale", "zero_point", "quant_min", "quant_max")]
        passing = graphs.insert(node, _in_range, x, *limits, given.get("axis"))
        held = graphs.insert(node, aten.detach.default, passing)
        zero = graphs.insert(node, aten.sub.Tensor, passing, held)
        value = graphs.insert(
            node, aten.detach.default, graphs.insert(node, node.target, *node.args)
        )
        graphs.replace(node, graphs.insert(node, markers.PLUS_ZERO, value, zero))


_FAKE_QUANTIZERS = "fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"


def is_dropping(node: Node) -> bool:
    """Whether the node is a dropout or an RReLU that is switched on."""
    if graphs.name(node).removesuffix("_") not in (*_DROPOUTS, "rrelu"):
        return False
    given = graphs.arguments(node)
    return bool(given.get("train") or given.get("training"))


def _replace_result(node: Node, y: Node) -> None:
    """An operator in place must still write to its operand if that has views."""
    x: Any = node.args[0]
    if graphs.name(node).endswith("_") and gradients.has_views(x):
        y = graphs.insert(node, aten.copy_.default, x, y)
    graphs.replace(node, y)


def _random_leaky_relu(x: Tensor, lower: float, upper: float) -> Tensor:
    return torch.where(x > 0, x, x * (torch.rand_like(x) * (upper - lower) + lower))


def _in_range(x: Tensor, scale: Any, zero: Any, low: int, high: int, axis: int | None) -> Tensor:
    """`x` where its integer is not clipped, and 0 elsewhere."""
    if axis is not None:
        shape = [-1 if index == axis % x.ndim else 1 for index in range(x.ndim)]
        scale, zero = scale.reshape(shape), zero.reshape(shape)
    integers = torch.round(x * (1 / scale)) + zero
    return torch.where((integers >= low) & (integers <= high), x, x.new_zeros(()))
