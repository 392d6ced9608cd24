"""Aliases of operators. onnxscript translates them separately, and without type promotion."""

from __future__ import annotations

from typing import Any

import torch

from irconv.frontends.pytorch.aten.registry import Entry, aten, decomposition

_WITH_TENSOR_OR_NUMBER: dict[Any, Entry] = {
    aten.divide: torch.div,
    aten.true_divide: torch.div,
    aten.multiply: torch.mul,
    aten.subtract: aten.sub,
    aten.greater: torch.gt,
    aten.greater_equal: torch.ge,
    aten.less: torch.lt,
    aten.less_equal: torch.le,
    aten.not_equal: torch.ne,
}

for _alias, _function in _WITH_TENSOR_OR_NUMBER.items():
    decomposition(_alias.Tensor, _alias.Scalar)(_function)
decomposition(aten.divide.Tensor_mode, aten.divide.Scalar_mode)(torch.div)
decomposition(aten.concat, aten.concatenate)(torch.cat)
decomposition(aten.max.other)(torch.maximum)
decomposition(aten.min.other)(torch.minimum)
