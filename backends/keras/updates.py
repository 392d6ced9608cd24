"""Keeps the calls of a shared BatchNormalization in the source's order.

Keras runs a model's operations by their distance from the outputs. The running statistics weigh the
last batch most, so the towers of a Siamese network would leave other ones than in the source.
"""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import weights
from irconv.core.graph import kind, present


class UpdateOrder:
    """Orders the updates of running statistics within one function."""

    def __init__(self) -> None:
        self._latest: dict[object, ir.Node] = {}  # by the running mean; the very latest is last
        self._awaited: dict[ir.Node, ir.Node] = {}

    def add(self, node: ir.Node, mean: ir.Value) -> ir.Value | None:
        """Record an update, and return the tensor that the node must wait for, if any."""
        key, latest = weights.identity(mean), next(reversed(self._latest.values()), None)
        earlier = self._latest.pop(key, None)
        self._latest[key] = node
        if earlier is None or latest is None or self._follows(node, earlier):
            return None
        # Waiting for the end of the other tower serves the later layers of this one too.
        self._awaited[node] = latest if self._follows(latest, earlier) else earlier
        return self._awaited[node].outputs[0]

    def _follows(self, node: ir.Node, earlier: ir.Node) -> bool:
        seen, pending = set(), [node]
        while pending:
            item = pending.pop()
            if item is earlier:
                return True
            # A size is no dependency, since the printer may read it from another tensor.
            if item not in seen and kind(item) not in ("Shape", "Size"):
                seen.add(item)
                pending += filter(None, (value.producer() for value in present(item)))
                pending += filter(None, [self._awaited.get(item)])
        return False
