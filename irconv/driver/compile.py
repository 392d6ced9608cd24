"""Runs the passes. Every command that needs them goes through `compile`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import onnx_ir as ir

from irconv import plugins
from irconv.core.interfaces.target import Target
from irconv.driver import plugin_operators
from irconv.passes import manager
from irconv.passes.manager import Goal, Pass, PassRecord

# Gets the graph before the first pass, with None, and after each. True ends the run there.
Observer = Callable[[ir.Model, PassRecord | None], bool | None]


@dataclass(frozen=True)
class Plan:
    """Which passes run, and for what target."""

    goal: Goal
    passes: Sequence[Pass]

    @staticmethod
    def of(
        target: Target,
        io_layout: Literal["native", "keep"] | str = "native",
        trainable: bool = False,
        chosen: Sequence[str] | None = None,
        skipped: Sequence[str] = (),
        precision: str | None = None,
    ) -> Plan:
        """The default passes and those of plugins, or else the chosen and the required ones."""
        goal = Goal(target, io_layout == "native", trainable, precision)
        return Plan(goal, plugins.plan(goal, chosen, skipped))

    def without(self, *names: str) -> Plan:
        """The plan less these passes, even if they are required."""
        return replace(self, passes=[item for item in self.passes if item.name not in names])

    def split_before(self, name: str) -> tuple[Plan, Plan]:
        """The passes before the first of this name, and the rest."""
        index = [item.name for item in self.passes].index(name)
        return replace(self, passes=self.passes[:index]), replace(self, passes=self.passes[index:])


def compile(model: ir.Model, plan: Plan, observe: Observer | None = None) -> list[PassRecord]:
    """Change a lifted model in place, and give a record of each pass that ran."""
    plugin_operators.expand(model, plan.goal.target)
    records: list[PassRecord] = []
    if observe is not None and observe(model, None):
        return records
    for record in manager.run(model, plan.passes, plan.goal):
        records.append(record)
        if observe is not None and observe(model, record):
            break
    return records
