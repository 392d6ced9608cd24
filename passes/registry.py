"""How a module declares a pass, and the table of all passes that are declared."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from irconv.core.interfaces.target import Target
from irconv.core.rewriting import Rules


@dataclass(frozen=True)
class Goal:
    """What the passes build for."""

    target: Target
    native_ports: bool = True  # whether feature-map ports take the target's layout
    trainable: bool = False
    precision: str | None = None  # the value of `--precision`


class Position(enum.IntEnum):
    """What a pass needs of the order. `manager.plan` completes the list of `--passes` from it."""

    FIRST = enum.auto()  # it protects something from the other passes
    BEFORE_LEGALISE = enum.auto()  # it may make a node that the target lacks
    ANYWHERE = enum.auto()  # a graph that the target takes stays one
    AFTER_LEGALISE = enum.auto()  # it needs a graph that the target takes
    LAST = enum.auto()  # any later pass would make its result stale


# Changes the model in place, and returns whether it changed anything.
Run = Callable[[ir.Model, Goal], bool]


@dataclass(frozen=True)
class Pass:
    """A change to the graph that keeps what it computes, and the conditions for running it."""

    name: str
    summary: str  # for `irconv passes`
    run: Run
    required: bool = False  # it cannot be skipped, and `--passes` adds it
    applies: Callable[[Goal], bool] = lambda goal: True
    opt_in: bool = False  # it runs only if `--passes` or the target's `extra_passes` lists it
    position: Position = Position.BEFORE_LEGALISE

    def runs_for(self, goal: Goal, is_chosen: bool = False) -> bool:
        """Whether the user or the target wants the pass, and the pass applies to the build."""
        is_wanted = is_chosen or not self.opt_in or self.name in goal.target.extra_passes
        return is_wanted and self.applies(goal)


PASSES: dict[str, Pass] = {}


def graph_pass(name: str, summary: str, **conditions: Any) -> Callable[[Run], Run]:
    """Declare the decorated function as a pass. `conditions` are further fields of `Pass`."""

    def register(run: Run) -> Run:
        if name in PASSES:
            raise ValueError(f"Two modules declare the pass {name!r}.")
        PASSES[name] = Pass(name, summary, run, **conditions)
        return run

    return register


def target_has(operator: str) -> Callable[[Goal], bool]:
    """The condition of a pass that builds an operator only for the targets that print it."""
    return lambda goal: operator in goal.target.table.entries


def rule_pass(name: str, summary: str, **conditions: Any) -> Rules:
    """Declare a pass that only applies rules, and return the set to register them in."""
    rules = Rules()
    graph_pass(name, summary, **conditions)(lambda model, goal: rules.apply(model))
    return rules
