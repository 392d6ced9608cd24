"""Which gradient the source takes where an operator has no derivative.

Real data does hit such points: a padded row is all zeros, and so is a new bias. PyTorch's `clamp`
and `hardtanh` are one Clip in ONNX, but only the first passes a gradient on at its bounds. So a
front end marks the nodes, and the marks count in a build that trains.
"""

from __future__ import annotations

import enum

import onnx_ir as ir

KEY = "irconv.kink"  # in a node's metadata, until `provenance.record` takes it over


class Kink(enum.Enum):
    # Max, Min, Clip: the first operand gets it. A reduction, a pool, TopK: the first equal element.
    # Mod and Pow: the first operand has its usual slope at 0 too.
    FIRST = "first"
    # Max, Min: each operand gets half. Attention: each key of a row whose mask absorbs its scores.
    SHARED = "shared"
    # There is none, whatever comes from later nodes. Clip: at the bounds. Others: at 0.
    FLAT = "flat"
    FLAT_BELOW = "flat below"  # Clip: none at the lower bound, which is 0


def mark(node: ir.Node | None, kink: Kink) -> None:
    """For a front end. The first mark stands. None stands for a node that was folded."""
    if node is not None:
        node.metadata_props.setdefault(KEY, kink.value)


def marked(node: ir.Node) -> Kink | None:
    """As the front end left it. After entry, ask `provenance.kink`."""
    return Kink(node.metadata_props[KEY]) if KEY in node.metadata_props else None
