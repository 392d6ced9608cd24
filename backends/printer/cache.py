"""Prints the cache of a decoder as two lists, so that the source does not grow with its layers."""

from __future__ import annotations

import ast
from collections.abc import Sequence

import onnx_ir as ir

from irconv.backends.printer import trees
from irconv.backends.printer.statements import Statement, variables
from irconv.core import decoding

PAST, PRESENT = "past", "present"


def ports(model: ir.Model) -> tuple[Sequence[ir.Value], Sequence[ir.Value]]:
    """The inputs and the outputs that hold the cache. Other models have none."""
    if not decoding.has_cache(model):
        return (), ()
    return model.graph.inputs[len(decoding.TEXT_INPUTS) :], model.graph.outputs[1:]


def collect(statements: list[Statement], codes: Sequence[str]) -> None:
    """Add each layer's keys and values to `PRESENT`, as soon as the statements have made them."""

    def insert(place: int, code: str) -> None:
        statements.insert(place, Statement(trees.parsed_statements(code)[0], may_inline=False))

    def place_after(code: str) -> int:
        needed = {name.id for name in variables(trees.parsed(code))}
        made = ({name.id for name in variables(item.tree, ast.Store)} for item in statements)
        return max((i + 1 for i, names in enumerate(made) if names & needed), default=0)

    pairs = [f"{keys}, {values}" for keys, values in zip(codes[::2], codes[1::2], strict=True)]
    place = max(place_after(pairs[0]) - 1, 0)
    insert(place, f"{PRESENT} = []")
    for pair in pairs:
        insert(place := max(place + 1, place_after(pair)), f"{PRESENT} += [{pair}]")
