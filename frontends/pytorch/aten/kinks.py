"""Marks the gradients that PyTorch takes at ties, bounds and zeros. See `core.kinks`."""

from __future__ import annotations

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from irconv.core import kinks
from irconv.core.kinks import Kink
from irconv.frontends.pytorch import graphs

_OPERATOR = "irconv.operator"  # in a node's custom metadata, which its decomposition inherits

# By ONNX operator, or by onnxscript's function, whose nodes inherit the mark.
_USUAL = {
    **dict.fromkeys(["Clip", "Max", "MaxPool", "Min", "Mod", "Pow", "TopK"], Kink.FIRST),
    **dict.fromkeys(["ReduceL2", "Relu", "aten_hardtanh"], Kink.FLAT),
}
_FIRST_EXTREME = dict.fromkeys(["ReduceMax", "ReduceMin", "aten_amax", "aten_amin"], Kink.FIRST)
_FLAT_ROOT = {"Sqrt": Kink.FLAT, "Pow": Kink.FLAT}

# By the ATen operator that a node is translated from, or that it is a part of.
_UNUSUAL = {
    "maximum": {"Max": Kink.SHARED},
    "minimum": {"Min": Kink.SHARED},
    "hardtanh": {"Clip": Kink.FLAT},
    "relu6": {"Clip": Kink.FLAT},
    "atan2": {"Where": Kink.FLAT},  # the last node of its formula
    **dict.fromkeys(["max.dim", "min.dim"], _FIRST_EXTREME),
    **dict.fromkeys([f"adaptive_max_pool{count}d" for count in (1, 2, 3)], _FIRST_EXTREME),
    **dict.fromkeys(["cdist", "_cdist_forward", "_euclidean_dist"], _FLAT_ROOT),
    **dict.fromkeys(["linalg_vector_norm", "std", "std_mean"], _FLAT_ROOT),
}


def annotate(program: ExportedProgram) -> None:
    """Annotate the nodes that have an unusual gradient, before the program is decomposed."""
    for node in graphs.calls(program.graph_module):
        if name := _listed(node):
            graphs.annotate(node, _OPERATOR, name)


def mark_onnx(model: ir.Model) -> None:
    """Mark the ONNX nodes that the decomposed program was translated to."""
    for node in graphs.translated_nodes(model):
        traced = node.meta["node"]
        whole = _UNUSUAL.get(graphs.annotation(traced, _OPERATOR), {})
        known = _USUAL | whole | _UNUSUAL.get(_listed(traced), {})
        if node.op_type in known:
            kinks.mark(node, known[node.op_type])


def _listed(node: torch.fx.Node) -> str:
    """The node's key in `_UNUSUAL`, or "". An in-place operator counts as its functional form."""
    name, _, overload = str(node.target).removeprefix("aten.").partition(".")
    keys = f"{name}.{overload}", name.removesuffix("_")
    return next((key for key in keys if key in _UNUSUAL), "")
