"""Rewrites the operators that have a training mode into their inference form, with a marker."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from irconv.core.training import Kind
from irconv.frontends.pytorch import graphs
from irconv.frontends.pytorch.aten.training_ops import DROPOUT
from irconv.frontends.pytorch.failures import refusing
from irconv.frontends.pytorch.tracing import programs
from irconv.frontends.pytorch.training import gradients, markers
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
    """Rewrites dropout, BatchNorm, recurrent layers and embeddings, and records how they train."""

    findings: Findings
    random_in_inference: Collection[tuple[str, str]] = ()  # sites that are left as they are
    cumulative: Collection[str] = ()  # the paths of BatchNorms with momentum=None
    is_mode_lost: Callable[[Node], bool] = lambda node: False  # if so, assume that the layer trains

    def run(self, program: ExportedProgram) -> None:
        """Rewrite a program from `graphs.editable`, in place."""
        module = program.graph_module
        for node in list(module.graph.nodes):
            name = graphs.name(node).removesuffix("_")
            if getattr(node.target, "namespace", "") not in ("aten", "irconv"):
                continue
            if name in _DROPOUTS:
                self._dropout(node, *_DROPOUTS[name])
            elif name == "batch_norm":
                self._batch_norm(node, program.graph_signature.inputs_to_buffers)
            elif name in ("gru", "lstm", "rnn_relu", "rnn_tanh"):
                self._recurrent(node)
            elif name.lstrip("_").startswith("embedding"):
                self._embedding(node)
            elif "fake_quant" in name:
                self.findings.unsupported(graphs.module_path(node), f"the gradient of {name}")

        for body in graphs.subgraphs(module):
            self._in_control_flow(body)

    def _in_control_flow(self, body: GraphModule) -> None:
        """Marks do not survive in a branch or a loop. So remove a dropout that must not train."""
        for node in list(body.graph.nodes):
            name = graphs.name(node).removesuffix("_")
            is_off = name == "dropout" and not graphs.arguments(node)["train"]
            if is_off and not self.is_mode_lost(node):
                graphs.replace(node, node.args[0])
            elif name == "embedding" and graphs.arguments(node)["padding_idx"] >= 0:
                self.findings.unsupported(
                    graphs.module_path(node), "padding_idx in a branch or a loop"
                )
        body.recompile()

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
            y = graphs.insert(node, DROPOUT, x, float(rate))
        _replace_result(node, y)

    def _batch_norm(self, node: Node, buffers: Mapping[str, str]) -> None:
        given = graphs.arguments(node)
        statistics = given["running_mean"], given["running_var"]
        if not all(x is not None and x.op == "placeholder" for x in statistics):
            return
        if given["training"] or self.is_mode_lost(node):
            graphs.set_argument(node, "training", False)
            holder = buffers.get(statistics[0].name, "").rpartition(".")[0]
            is_cumulative = holder in self.cumulative and not given["momentum"]
            kind = Kind.CUMULATIVE_STATISTICS if is_cumulative else Kind.BATCH_STATISTICS
            self.findings.annotate(node, kind)
            if _is_read_elsewhere(*statistics):
                detail = "running statistics that other code reads as they change"
                self.findings.unsupported(graphs.module_path(node), detail)
        else:
            self.findings.annotate(node, Kind.FIXED_STATISTICS)

    def _recurrent(self, node: Node) -> None:
        given = graphs.arguments(node)
        if given["train"] or self.is_mode_lost(node):
            graphs.set_argument(node, "train", False)
            if given["dropout"] < 1:
                graphs.annotate(node, markers.LAYER_DROPOUT, given["dropout"])
            elif given["num_layers"] > 1:
                self.findings.unsupported(
                    graphs.module_path(node), "dropout=1 between recurrent layers"
                )

    def _embedding(self, node: Node) -> None:
        """Record `padding_idx`. EmbeddingBag needs no mark, as its translation skips padding."""
        given, path = graphs.arguments(node), graphs.module_path(node)
        if given.get("scale_grad_by_freq"):
            self.findings.unsupported(path, "an embedding with scale_grad_by_freq")
        if graphs.name(node) == "embedding" and given["padding_idx"] >= 0:
            self.findings.annotate(node, Kind.PADDING_ROW, index=given["padding_idx"])


def with_markers(program: ExportedProgram, rewriter: Rewriter) -> ExportedProgram:
    """Insert the markers into a program from `graphs.editable`, and decompose it."""
    with refusing("PyTorch cannot export the model to ONNX"):
        rewriter.run(program)
        gradients.mark_stops(program, rewriter.findings)
    return programs.decompose(program)


def dropping_sites(graph: Graph) -> set[tuple[str, str]]:
    """The sites of the dropouts that are active in this trace."""
    dropouts = (x for x in graph.nodes if graphs.name(x).removesuffix("_") in _DROPOUTS)
    return {graphs.site(node) for node in dropouts if graphs.arguments(node)["train"]}


def _is_read_elsewhere(mean: Node, variance: Node) -> bool:
    counter = mean.name.removesuffix("running_mean") + "num_batches_tracked"
    counters = (x for x in mean.graph.find_nodes(op="placeholder") if x.name == counter)
    held = mean, variance, *counters
    return any(graphs.name(user) != "batch_norm" for node in held for user in node.users)


def _replace_result(node: Node, y: Node) -> None:
    """Replace the node by `y`. An in-place operator must still write to an operand with views."""
    x: Any = node.args[0]
    if graphs.name(node).endswith("_") and gradients.has_views(x):
        y = graphs.insert(node, aten.copy_.default, x, y)
    graphs.replace(node, y)
