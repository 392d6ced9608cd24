"""What is known about a model's free sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir
import sympy


@dataclass(frozen=True)
class Condition:
    """A relation between the named free sizes of the inputs."""

    relation: sympy.Basic
    text: str  # as `--assume` takes it, which is also a Python expression of the sizes' names

    @property
    def names(self) -> set[str]:
        return {str(symbol) for symbol in self.relation.free_symbols}

    def holds(self, sizes: Mapping[str, int]) -> bool:
        """Whether it is true at these sizes, which include all of its `names`."""
        values = {symbol: sizes[str(symbol)] for symbol in self.relation.free_symbols}
        return bool(self.relation.subs(values))


@dataclass
class Constraints:
    """Front ends and `--assume` fill them. Passes, verification and printers read them."""

    # The result may rely on these. Verification stays inside them, and generated code checks them.
    required: list[Condition] = field(default_factory=list)
    # The source branches on these and the graph claims both sides, so verification runs both.
    branches: list[Condition] = field(default_factory=list)

    @staticmethod
    def of(model: ir.Model) -> Constraints:
        return model.meta.setdefault("constraints", Constraints())

    def allow(self, sizes: Mapping[str, int]) -> bool:
        """Whether the build claims to be right at these sizes."""
        return all(item.holds(sizes) for item in self.required if item.names <= set(sizes))
