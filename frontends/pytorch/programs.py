"""Turns a `torch.export` program into ONNX."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from torch import nn
from torch.export import ExportedProgram

from irconv.core.errors import SourceError
from irconv.core.graph import OPSET
from irconv.frontends.pytorch import recurrent, repairs
from irconv.frontends.pytorch.failures import refusing

aten = torch.ops.aten
_DROPOUTS = (aten.dropout.default, aten.dropout_.default)
_MAX_POOLS: dict[object, int] = {
    aten.adaptive_max_pool1d.default: 1,
    aten.adaptive_max_pool2d.default: 2,
    aten.adaptive_max_pool3d.default: 3,
}


@torch.library.custom_op("irconv::idle_dropout", mutates_args=())
def _idle_dropout(x: torch.Tensor, rate: float) -> torch.Tensor:
    """Dropout in eval mode, as an operator that the exporter cannot see through and drop."""
    return x.clone()


_idle_dropout.register_fake(lambda x, rate: torch.empty_like(x))


def _dropout_node(x: Any, rate: float) -> Any:
    op: Any = onnxscript.opset18
    return op.Dropout(x, op.Constant(value_float=rate))[0]


def to_onnx(program: ExportedProgram) -> ir.Model:
    """The program is left as it was, to be the reference."""
    with refusing("PyTorch cannot export the model to ONNX"):
        exported = torch.onnx.export(
            _prepared(program),
            dynamo=True,
            optimize=False,  # which would fold BatchNorm, and merge and rename weights
            verbose=False,
            opset_version=OPSET,
            custom_translation_table={
                torch.ops.irconv.idle_dropout.default: _dropout_node,
                **recurrent.TRANSLATIONS,
            },
        )
    assert exported is not None and exported.exported_program is not None
    signature = exported.exported_program.graph_signature
    if changed := list(signature.buffers_to_mutate.values()):
        raise SourceError(
            f"forward writes to {', '.join(changed[:5])}, and a converted model keeps no state.\n"
            "Export the model in eval mode, and pass any state in and out as tensors."
        )
    repairs.simplify(exported.model)
    return exported.model


def _prepared(program: ExportedProgram) -> ExportedProgram:
    root = torch.fx.GraphModule(program.graph_module, copy.deepcopy(program.graph))
    root.meta.update(program.graph_module.meta)
    for node in list(root.graph.nodes):
        if node.target in _DROPOUTS and not node.args[2] and 0 < node.args[1] < 1:
            node.target, node.args = torch.ops.irconv.idle_dropout.default, node.args[:2]
        elif node.target in _MAX_POOLS:
            _pool_globally(node)
        elif node.target is aten.scaled_dot_product_attention.default:
            _fix_strides(node)
    root.recompile()
    prepared = copy.copy(program)
    prepared._graph_module = root
    return prepared


def _fix_strides(attention: torch.fx.Node) -> None:
    """The exporter plans views for one kernel's strides, then fails on another's."""
    with attention.graph.inserting_after(attention):
        plain: dict[str, Any] = {"memory_format": torch.contiguous_format}
        copied = attention.graph.call_function(aten.clone.default, (attention,), plain)
    copied.meta = dict(attention.meta)
    attention.replace_all_uses_with(copied, lambda user: user is not copied)


def _pool_globally(pool: torch.fx.Node) -> None:
    """The exporter makes a window of the example's size, which fails on a free one."""
    x, sizes = pool.args
    used = [item for item in pool.users if item.users]
    if set(sizes) != {1} or any(item.args[1:] != (0,) for item in used):  # type: ignore[arg-type]
        return
    axes = list(range(-_MAX_POOLS[pool.target], 0))
    for item in list(pool.users):
        if item in used:
            item.target, item.args = aten.amax.default, (x, axes, True)
        else:
            pool.graph.erase_node(item)
    pool.graph.erase_node(pool)


def untrained_dropouts(module: nn.Module) -> Iterator[str]:
    """The modules whose dropout ONNX's operator cannot hold."""
    others = (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
    for name, part in module.named_modules():
        is_inside = isinstance(part, nn.RNNBase | nn.MultiheadAttention) and part.dropout
        if is_inside or (isinstance(part, others) and part.p):
            yield f"{name} ({type(part).__name__})".strip()
