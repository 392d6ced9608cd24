"""Captures a module as a `torch.export` program."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram, _patches
from torch.export.graph_signature import InputKind, TensorArgument

from irconv.frontends.pytorch import eager
from irconv.frontends.pytorch.aten.lowering import ExpansionMode
from irconv.frontends.pytorch.calls import Call, Sizes, Tensors
from irconv.frontends.pytorch.failures import refusing
from irconv.frontends.pytorch.tracing import upcasts


def capture(module: nn.Module, call: Call, examples: Tensors, pinned: Sizes) -> ExportedProgram:
    """Trace the module on these inputs, without changing it. Sizes in `pinned` are held fixed."""
    placed, named = call.arguments(examples)
    free: Any = torch.export.ShapesCollection()
    for name, shape in call.shapes.items():
        axes = (axis for axis, d in enumerate(shape) if isinstance(d, str) and d not in pinned)
        free[examples[name]] = dict.fromkeys(axes, Dim.AUTO)
    advice = (
        "torch.export must be able to trace forward. If it branches or loops on a tensor's values, "
        "save the model with torch.jit.script and give that file."
    )
    with (
        refusing("PyTorch cannot export the model", advice),
        # As torch.onnx.export has them: a free size may be 1, and a sequence's length stays free.
        torch.fx.experimental._config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        looping_recurrent_layers(),
        ExpansionMode(),
        upcasts.UpcastMode(),
    ):
        snapshot = eager.Snapshot(module)
        try:
            return torch.export.export(module, placed, named, dynamic_shapes=free, strict=False)
        finally:
            snapshot.restore()


@contextlib.contextmanager
def looping_recurrent_layers() -> Iterator[None]:
    """Keep LSTM and GRU from being unrolled, so that the sequence length stays free."""
    # PyTorch caches which kernel an operator has, and does not notice when that changes.
    operators = torch.ops.aten.lstm.input, torch.ops.aten.gru.input
    with (
        _patches.register_lstm_while_loop_decomposition(),
        _patches.register_gru_while_loop_decomposition(),
    ):
        for operator in operators:
            operator._dispatch_cache.clear()
        try:
            yield
        finally:
            for operator in operators:
                operator._dispatch_cache.clear()


def user_inputs(program: ExportedProgram) -> list[Any]:
    """The arguments of `forward`, flattened. Some may be Python constants."""
    return [s.arg for s in program.graph_signature.input_specs if s.kind is InputKind.USER_INPUT]


def inputs(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """The fake tensors that the program was traced on, by input name."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    names = (arg.name for arg in user_inputs(program) if isinstance(arg, TensorArgument))
    return {name: nodes[name].meta["val"] for name in names}
