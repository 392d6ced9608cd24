"""Grouped matrix products, by which a mixture of experts gives each expert its own rows."""

from __future__ import annotations

import onnx_ir as ir
import torch
from torch import Tensor

from irconv.frontends.pytorch.aten.helpers import constant
from irconv.frontends.pytorch.aten.lowering import emit
from irconv.frontends.pytorch.aten.registry import (
    Refusal,
    Value,
    aten,
    decomposition,
    expansion,
    op,
    translation,
)


@torch.library.custom_op("irconv::grouped_product", mutates_args=())
def _grouped_product(x: Tensor, matrices: Tensor, sizes: Tensor) -> Tensor:
    """The first `sizes[0]` rows of `x` times the first matrix, the next times the second, ..."""
    pairs = zip(x.split(sizes.tolist()), matrices, strict=True)
    return torch.cat([rows @ matrix for rows, matrix in pairs])


_grouped_product.register_fake(lambda x, matrices, _: x.new_empty(x.shape[0], matrices.shape[2]))


@expansion(torch._grouped_mm, "transformers::grouped_mm_fallback")
@decomposition(aten._grouped_mm)
def grouped_mm(
    x: Tensor,
    matrices: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """PyTorch traces this only in bfloat16. `offs` has the row at which each group ends.

    The result is undefined for rows after the last group, so they join that group.
    """
    if bias is not None or matrices.ndim != 3 or x.ndim != (3 if offs is None else 2):
        raise Refusal("a bias, or groups that are not rows")
    if offs is None:
        return torch.bmm(x, matrices).to(out_dtype or x.dtype)
    cuts = offs[:-1].long()
    sizes = torch.diff(cuts, prepend=cuts.new_zeros(1), append=cuts.new_full([1], x.shape[0]))
    return _grouped_product(x, matrices, sizes).to(out_dtype or x.dtype)


@translation(torch.ops.irconv.grouped_product)
def grouped_product(x: Value, matrices: Value, sizes: Value) -> Value:
    """One product for each group, in the form that the `raise-experts` pass recognises."""
    if not isinstance(count := matrices.shape[0], int):
        raise Refusal("a free number of groups")
    parts = emit("Split", count, x, sizes, axis=0)
    picked = (op.Gather(matrices, constant(i, ir.DataType.INT64)) for i in range(count))
    return op.Concat(*map(op.MatMul, parts, picked), axis=0)
