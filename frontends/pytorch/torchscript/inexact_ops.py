"""The TorchScript operators that PyTorch's older ONNX exporter translates inexactly."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch

from irconv.core.graph import made_by, walk
from irconv.frontends.pytorch.torchscript.interpreter import nodes_in

_COMPUTED = object()  # stands for an argument that is no constant
_ALWAYS = """
    as_strided atan2 binary_cross_entropy_with_logits cosine_similarity diagonal hann_window
    index_add log1p log_sigmoid logdet multinomial
"""


def _is_whole(factors: Any) -> bool:
    listed = factors if isinstance(factors, list) else [factors]
    return all(isinstance(factor, float) and factor.is_integer() for factor in listed)


def _resizes_otherwise(given: dict[str, Any], is_nearest: bool) -> bool:
    factors = given.get("scale_factor", given.get("scale_factors"))
    return is_nearest if factors is None else not _is_whole(factors)


_WITH_ARGUMENTS: dict[str, Callable[[dict[str, Any]], bool]] = {
    **dict.fromkeys(_ALWAYS.split(), lambda given: True),
    **dict.fromkeys(
        ("avg_pool2d", "avg_pool3d"), lambda given: given["divisor_override"] is not None
    ),
    **dict.fromkeys(
        ("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"),
        lambda given: _resizes_otherwise(given, is_nearest=True),
    ),
    **dict.fromkeys(
        ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
        lambda given: _resizes_otherwise(given, is_nearest=False),
    ),
    "__interpolate": lambda given: (
        given["mode"] == "area"
        or given.get("antialias", False) is not False
        or _resizes_otherwise(given, "linear" not in str(given["mode"]))
    ),
    "softplus": lambda given: given["threshold"] is _COMPUTED or given["threshold"] < 20,
}


def inexact_operators(script: torch.jit.ScriptModule, exported: ir.Model) -> list[str]:
    """The script's inexact operators. A script has no dtypes, so some show only in `exported`."""
    floors_quotient = any(
        node.op_type == "Floor" and made_by(node.inputs[0], "Div") for node in walk(exported.graph)
    )
    guards_softmax = any(node.op_type == "IsNaN" for node in walk(exported.graph))
    tests = _WITH_ARGUMENTS | {
        **dict.fromkeys(("floor_divide", "remainder"), lambda given: floors_quotient),
        "div": lambda given: floors_quotient and given.get("rounding_mode") is not None,
        "scaled_dot_product_attention": lambda given: (
            given["attn_mask"] is not None and not guards_softmax
        ),
    }
    graph = script.inlined_graph.copy()
    torch._C._jit_pass_constant_propagation_immutable_types(graph)  # type: ignore[attr-defined]
    found = set()
    for node in nodes_in(graph):
        test = tests.get(node.kind().removeprefix("aten::").removesuffix("_"))
        if test and str(next(node.outputs()).type()) not in ("int", "float") and test(_given(node)):
            found.add(node.kind())
    return sorted(found)


def _given(node: Any) -> dict[str, Any]:
    names = (parameter.name for parameter in torch._C.parse_schema(node.schema()).arguments)
    return {name: _constant(value) for name, value in zip(names, node.inputs(), strict=False)}


def _constant(value: Any) -> Any:
    if value.node().kind() == "prim::ListConstruct":
        return [_constant(item) for item in value.node().inputs()]
    return value.toIValue() if value.node().kind() == "prim::Constant" else _COMPUTED
