"""The ports of a decoder that was imported with `--kv-cache`."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core.constraints import Condition
from irconv.core.ports import Labels

TEXT_INPUTS = ("input_ids", "attention_mask", "position_ids")
BATCH, NEW, PAST, TOTAL = "N", "L", "P", "T"  # of all free sizes, only PAST may be 0
LENGTHS = Condition.parse(f"{TOTAL} == {PAST} + {NEW}")  # the mask covers the cache too
_MARK = "irconv.kv_cache"


def input_names(layers: int) -> list[str]:
    """The inputs of a decoder whose cache has so many layers."""
    return [*TEXT_INPUTS, *_cache_names("past_key_values", layers)]


def output_names(layers: int) -> list[str]:
    """The outputs of a decoder whose cache has so many layers."""
    return ["logits", *_cache_names("present", layers)]


def _cache_names(prefix: str, layers: int) -> list[str]:
    return [f"{prefix}.{index}.{part}" for index in range(layers) for part in ("key", "value")]


def mark(model: ir.Model) -> None:
    """Record that the model is such a decoder. An ONNX file keeps the mark."""
    model.metadata_props[_MARK] = "1"


def has_cache(model: ir.Model) -> bool:
    """Whether the model is marked, and still has all of its ports."""
    if _MARK not in model.metadata_props:
        return False
    labels = Labels.of(model)
    found = [[label.source_name for label in side] for side in (labels.inputs, labels.outputs)]
    layers = len(labels.outputs) // 2
    return found == [input_names(layers), output_names(layers)]
