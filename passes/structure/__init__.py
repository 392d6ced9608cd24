"""Find the blocks that the model's author wrote. The graph stays flat; see `core.blocks`."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core.blocks import Block


def run(model: ir.Model) -> None:
    model.meta["blocks"] = find(model)


def find(model: ir.Model) -> Block:
    """The tree of blocks of a model whose shapes are inferred."""
    return Block("Model", (), list(model.graph))
