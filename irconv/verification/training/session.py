"""The source and the built files, each after the same two steps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from irconv.core.interfaces.trainee import Plan, Step, Trainee
from irconv.verification.training.weights import WeightMap


@dataclass
class Side:
    trainee: Trainee
    plan: Plan
    step: Step  # what the plan gave

    def run(self, levels: Mapping[int, float] = {}, **changes: Any) -> Step:
        """The plan again, with these changes."""
        levels = {**self.plan.levels, **levels}
        return self.trainee.step(replace(self.plan, levels=levels, **changes))

    def at(self, levels: Mapping[int, float], **changes: Any) -> Side:
        plan = replace(self.plan, levels={**self.plan.levels, **levels}, **changes)
        return Side(self.trainee, plan, self.trainee.step(plan))


@dataclass
class Session:
    source: Side
    built: Side
    weights: WeightMap
    inputs: list[str]  # as messages name them
    outputs: list[str]
    tolerance: float
    is_half: bool
