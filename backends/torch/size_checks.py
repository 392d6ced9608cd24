"""Prints the checks of a model's conditions on its sizes."""

from __future__ import annotations

import ast
from collections.abc import Sequence

import onnx_ir as ir

from irconv.backends import conditions
from irconv.backends.conditions import Check
from irconv.backends.printer.calls import tuple_of
from irconv.backends.torch.printer import Printer
from irconv.core.graph import dims


def print_checks(p: Printer, checks: Sequence[Check], compares_tuples: bool) -> None:
    """Compare whole shapes where that is shorter. TorchScript compares none with a tuple."""

    def size(value: ir.Value, axis: int) -> str:
        return p.axis_size(p[value], axis)

    for group in conditions.by_shapes(checks):
        defined = [check.defined for check in group if check.defined]
        if pair := conditions.alike_inputs(group):
            test = f"{p[pair[0]]}.shape != {p[pair[1]]}.shape"
        elif compares_tuples and defined[1:]:
            x, needed = defined[0][0], {axis: own.code(size) for _, axis, own in defined}
            sizes = (ast.unparse(needed[i]) if i in needed else n for i, n in enumerate(dims(x)))
            test = f"{p[x]}.shape != {tuple_of(sizes)}"
        else:
            p.body.add("\n".join(check.statement(size) for check in group))
            continue
        message = f"This model needs {conditions.text_of(group)}"
        p.body.add(f"if {test}: raise ValueError({message!a})")
