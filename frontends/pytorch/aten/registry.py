"""The table of irconv's own translations of ATen operators.

An entry takes the operator's arguments in the order of its ATen schema, and has one of three forms:

- A `@decomposition` is PyTorch code. It is traced, and the operators that it calls are translated
  in turn. It must not write to a tensor, or branch on a size that may be free.
- A `@translation` gets ONNX values, and emits nodes through `op`.
- An `@expansion` is PyTorch code too, but takes the place of a Python function, with that one's
  arguments, while the model is captured. It is for those that `torch.export` cannot trace.

An entry that returns `NotImplemented` leaves that call to PyTorch's decomposition or onnxscript's
translation. One that raises `Refusal` stops the build.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnxscript
import torch

Entry = Callable[..., Any]
Value = Any  # an ONNX value, or a Python number in its place

aten, prims = torch.ops.aten, torch.ops.prims
op: Any = onnxscript.opset18

DECOMPOSITIONS: dict[Any, Entry] = {}
TRANSLATIONS: dict[Any, Entry] = {}
EXPANSIONS: dict[Any, Entry] = {}
TAKE_COMPLEX: set[Entry] = set()  # all other entries are passed over for complex tensors


class Refusal(Exception):
    """This use of the operator has no exact translation. The message completes "it has ..."."""


def decomposition(*operators: Any) -> Callable[[Entry], Entry]:
    """Register PyTorch code that computes these operators from others."""
    return _registering(DECOMPOSITIONS, operators)


def translation(*operators: Any) -> Callable[[Entry], Entry]:
    """Register a function that emits the ONNX nodes for these operators."""
    return _registering(TRANSLATIONS, operators)


def expansion(*functions: Any) -> Callable[[Entry], Entry]:
    """Register PyTorch code that is traced instead of these functions, or of `library::name`."""
    return _registering(EXPANSIONS, functions)


def _registering(table: dict[Any, Entry], operators: Sequence[Any]) -> Callable[[Entry], Entry]:
    def register(entry: Entry) -> Entry:
        for operator in operators:
            is_packet = isinstance(operator, torch._ops.OpOverloadPacket)
            overload = operator.default if is_packet else operator
            assert overload not in table, f"{overload} has two entries"
            table[overload] = entry
        return entry

    return register
