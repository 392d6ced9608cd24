"""The sizes of a program's inputs: which are free, and what the user assumes of them."""

from __future__ import annotations

import re
from collections.abc import Mapping

import sympy
import torch
from torch.export import ExportedProgram

from irconv.core.constraints import Constraints, assumed
from irconv.core.errors import UsageError
from irconv.core.interfaces.source import Reading
from irconv.core.names import Namespace
from irconv.frontends.pytorch.calls import Shape, free_names
from irconv.frontends.pytorch.tracing import capture


def own_shapes(program: ExportedProgram) -> dict[str, Shape]:
    """The program's input shapes, with names such as `N` for PyTorch's symbols such as `s77`."""
    names = Namespace()
    words: dict[sympy.Expr, str] = {}

    def shown(axis: int, size: int | torch.SymInt) -> int | str:
        if (formula := formula_of(size)).is_Integer:
            return int(formula)
        if formula not in words:
            words[formula] = names.claim(f"d{axis}" if axis else "N")
        return words[formula]

    return {
        name: [shown(*pair) for pair in enumerate(tensor.shape)]
        for name, tensor in capture.inputs(program).items()
    }


def formula_of(size: int | torch.SymInt) -> sympy.Expr:
    """A size of a traced tensor, in PyTorch's symbols."""
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def check_free(name: str, wanted: Shape, own: Shape, constraints: Constraints, advice: str) -> None:
    """Raise a `UsageError` if the export holds an axis at a size that the user did not ask for."""
    pinned = constraints.pinned()
    for axis, (size, held) in enumerate(zip(wanted, own, strict=False)):
        if isinstance(held, int) and pinned.get(str(size), size) != held:
            raise UsageError(
                f"--input {name}: PyTorch's export of this model holds axis {axis} at {held}, so "
                f"it cannot be {size if isinstance(size, int) else 'left free'}.\n{advice}"
            )


def assumptions(reading: Reading, shapes: Mapping[str, Shape]) -> Constraints:
    """The conditions of `--assume` on these shapes. Those on sizes freed later are left out."""
    own = free_names(shapes)
    given = (text.partition(":")[2] for text in reading.inputs)
    parts = (part for text in given for part in re.split("[:,]" if "," in text else "[:x]", text))
    words = [part for part in parts if part.isidentifier()]
    constraints = Constraints()
    conditions = assumed(reading.assume, [*own, *words])
    constraints.require(item for item in conditions if item.names <= set(own))
    return constraints
