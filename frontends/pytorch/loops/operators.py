"""The markers that show a loop in a trace, and the loop that takes their place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from irconv.frontends.pytorch.aten.lowering import emit
from irconv.frontends.pytorch.aten.registry import Refusal, Value, op, translation


class IrregularLoop(Exception):
    """The iterations of a loop may differ. The message completes "it ..."."""


_library = torch.library.Library("irconv", "FRAGMENT")
# Stands before, between and after the two iterations, and gives the next one's index. `state` has
# the function's tensors, and `names` their paths.
_library.define("boundary(Tensor[] state, str names, SymInt count, Tensor anchor) -> Tensor")
# The items of all iterations, of which the trace has two: on a new first axis, or joined.
_library.define("stacked(Tensor first, Tensor second, Tensor boundary, SymInt count) -> Tensor")
_library.define(
    "joined(Tensor first, Tensor second, Tensor boundary, Tensor empty, int dim) -> Tensor"
)
BOUNDARY: Any = torch.fx.node.has_side_effect(torch.ops.irconv.boundary.default)
STACKED, JOINED = torch.ops.irconv.stacked.default, torch.ops.irconv.joined.default


@torch.library.register_fake(BOUNDARY, lib=_library)
def _boundary(state: list[Tensor], names: str, count: int, anchor: Tensor) -> Tensor:
    return anchor.new_empty((), dtype=torch.int64)


@torch.library.register_fake(STACKED, lib=_library)
def _stacked(first: Tensor, second: Tensor, boundary: Tensor, count: int) -> Tensor:
    return second.new_empty(count, *second.shape)


@torch.library.register_fake(JOINED, lib=_library)
def _joined(first: Tensor, second: Tensor, boundary: Tensor, empty: Tensor, dim: int) -> Tensor:
    shape: list[Any] = list(empty.shape)
    shape[dim] = torch.library.get_ctx().new_dynamic_size()
    return empty.new_empty(shape)


@translation(BOUNDARY, STACKED, JOINED)
def marker(*operands: Any) -> Value:
    raise Refusal("a loop that was not rolled up")


def repeat(
    body: Any, count: int, state: Sequence[Tensor], fixed: Sequence[Any], dtypes: Sequence[Any]
) -> list[Tensor]:
    """Run `body(index, *state, *fixed)`, which gives the next state and then items of `dtypes`.

    Returns the last state, and the stacked items.
    """
    lists: list[list[Tensor]] = [[] for _ in dtypes]
    for index in range(count):
        results = body(torch.tensor(index), *state, *fixed)
        state = results[: len(state)]
        for items, item in zip(lists, results[len(state) :], strict=True):
            items.append(item)
    pairs = zip(lists, dtypes, strict=True)
    return [*state, *(torch.stack(x) if x else torch.empty(0, dtype=dtype) for x, dtype in pairs)]


@translation(repeat)
def loop(
    body: ir.Function, count: Value, state: Sequence[Value], fixed: Sequence[Value], dtypes: Any
) -> Value:
    """An ONNX Loop whose body calls the function. The call is inlined later."""
    index = ir.val(f"{body.name}_index", ir.DataType.INT64, [])
    going = ir.val(f"{body.name}_going", ir.DataType.BOOL, [])
    carried = [ir.Value(name=f"{body.name}_state_{i}", type=x.type) for i, x in enumerate(state)]
    operands = [index, *carried, *fixed]
    call = ir.Node(body.domain, body.name, operands, num_outputs=len(body.outputs))
    nodes = [call, *(ir.node("Identity", [x]) for x in (going, *call.outputs))]
    for number, value in enumerate(value for node in nodes for value in node.outputs):
        value.name = f"{body.name}_result_{number}"
    results = [node.outputs[0] for node in nodes[1:]]
    for result, like in zip(results, (going, *body.outputs), strict=True):
        result.type = like.type
    graph = ir.Graph([index, going, *carried], results, nodes=nodes, name=body.name)
    count = op.Constant(value_int=count) if isinstance(count, int) else count
    always = op.Constant(value=ir.tensor(True))
    return emit("Loop", len(body.outputs), count, always, *state, body=graph)
