"""Rules that apply to an operator up to the opset that changed it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Generic, TypeVar

import onnx_ir as ir

from irconv.core.graph import kind

Rule = TypeVar("Rule")


class Changes(Generic[Rule]):
    def __init__(self) -> None:
        self._rules: dict[str, list[tuple[float, Rule]]] = {}

    def on(self, *operators: str, before: float = math.inf) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            for operator in operators:
                self._rules.setdefault(operator, []).append((before, rule))
            return rule

        return register

    def due(self, node: ir.Node, opset: int) -> list[Rule]:
        return [rule for before, rule in self._rules.get(kind(node), ()) if opset < before]
