"""The built files as they train in the child, seen in the source's layout."""

from __future__ import annotations

from dataclasses import replace

from irconv.core.interfaces.trainee import Plan, Step, Trainee, Weight
from irconv.verification.built import BuiltFiles, to_built_layout, to_source_layout


class BuiltTrainee(Trainee):
    def __init__(self, files: BuiltFiles, framework: str, weights: dict[str, Weight]) -> None:
        self._files, self.framework, self._weights = files, framework, weights
        self._emitted = files.emitted

    def weights(self) -> dict[str, Weight]:
        return self._weights

    def step(self, plan: Plan) -> Step:
        own, perms = self._arranged(plan), [port.perm for port in self._emitted.outputs]
        step: Step = self._files.train("step", own)
        if len(step.outputs) == len(perms):
            step.outputs = list(map(to_source_layout, step.outputs, perms))
        step.input_gradients = {
            index: to_source_layout(array, self._emitted.inputs[index].perm)
            for index, array in step.input_gradients.items()
        }
        return step

    def not_finite(self, plan: Plan) -> tuple[bool, list[str]]:
        """Whether an output is, and the weights whose gradient is. Those stay in the child."""
        return self._files.train("not_finite", self._arranged(plan))

    def _arranged(self, plan: Plan) -> Plan:
        perms = [port.perm for port in self._emitted.inputs]
        feeds = [list(map(to_built_layout, feed, perms)) for feed in plan.feeds]
        return replace(plan, feeds=feeds, perms=[port.perm for port in self._emitted.outputs])
