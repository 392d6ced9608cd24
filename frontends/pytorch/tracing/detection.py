"""Makes torchvision's operators for detectors traceable. They count boxes in Python."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from irconv.core.host.patching import redirected, replaced
from irconv.frontends.pytorch.aten.helpers import constant, is_traced
from irconv.frontends.pytorch.aten.registry import Value, op, translation


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Inside, the number of boxes may depend on the data. Without torchvision it does nothing."""
    if (ops := sys.modules.get("torchvision.ops")) is None:
        yield
        return
    with redirected(ops.batched_nms, _batched_nms), replaced(ops.poolers, "len", _length):
        yield


def _length(items: Any) -> Any:
    """`len` has to give a Python integer, which a free size is not."""
    return items.shape[0] if torch.is_tensor(items) else len(items)


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Any:
    """Each class is suppressed by itself. Shifting the classes apart would round their boxes."""
    if not is_traced(boxes):
        return NotImplemented
    labels = torch.cat([idxs.long(), idxs.new_zeros(1, dtype=torch.int64)])  # it may be empty
    count: Any = (labels.max() - labels.min() + 1).item()
    torch._check(count >= 1)
    classes = torch.arange(count).unsqueeze(1) + labels.min()
    by_class = torch.where(classes == idxs, scores.float(), -math.inf)
    kept = _suppress(boxes.float(), by_class, iou_threshold).sort().values
    return kept[scores[kept].sort(descending=True, stable=True).indices]


@torch.library.custom_op("irconv::suppress", mutates_args=())
def _suppress(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """The boxes that any row of scores keeps. A score of minus infinity leaves a box out."""
    members = [(row > -math.inf).nonzero()[:, 0] for row in scores]
    pairs = zip(members, scores, strict=True)
    return torch.cat(
        [i[torch.ops.torchvision.nms(boxes[i], row[i], threshold)] for i, row in pairs]
    )


@_suppress.register_fake
def _(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@translation(torch.ops.irconv.suppress)
def _non_max_suppression(boxes: Value, scores: Value, threshold: float) -> Value:
    limits = (constant([number], ir.DataType.FLOAT) for number in (threshold, -math.inf))
    most = op.Shape(boxes, end=1)
    found = op.NonMaxSuppression(op.Unsqueeze(boxes, [0]), op.Unsqueeze(scores, [0]), most, *limits)
    return op.Gather(found, 2, axis=1)
