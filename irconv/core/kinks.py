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
    """Which operand gets the gradient at a tie or a bound."""

    # Max, Min, Clip: the first operand. Reductions, pools, TopK: the first of equal elements.
    # Mod and Pow: the first operand has its usual slope at 0 too.
    FIRST = "first"
    # Max, Min: each operand gets half. Attention: each key of a row whose mask absorbs its scores.
    SHARED = "shared"
    # The gradient is 0, even if later nodes give NaN: for Clip at its bounds, for others at 0.
    FLAT = "flat"
    FLAT_BELOW = "flat below"  # Clip: none at the lower bound, which is 0


def mark(node: ir.Node | None, kink: Kink) -> None:
    """Mark a node, in a front end. The first mark wins. A folded node is None, and is skipped."""
    if node is not None:
        node.metadata_props.setdefault(KEY, kink.value)


def marked(node: ir.Node) -> Kink | None:
    """The front end's mark. After the entry passes, use `provenance.kink`."""
    return Kink(node.metadata_props[KEY]) if KEY in node.metadata_props else None
