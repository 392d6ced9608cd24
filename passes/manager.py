"""Puts the passes in order and runs them.

To add a pass, declare it with `rule_pass` or `graph_pass` in a module of one of `_FOLDERS`, and
put its name in `DEFAULT_ORDER`.
"""

from __future__ import annotations

import difflib
import importlib
import pkgutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from irconv.core import work_limits
from irconv.core.errors import UsageError
from irconv.core.graph import walk
from irconv.core.shapes.inference import infer_model
from irconv.passes import clean, fuse, idioms, layout, legalise, precision, structure, training
from irconv.passes.registry import PASSES, Goal, Pass, Position

__all__ = ["DEFAULT_ORDER", "PASSES", "Goal", "Pass", "PassRecord", "plan", "run"]

_FOLDERS = clean, fuse, idioms, layout, precision, structure, training
for _folder in _FOLDERS:
    for _module in pkgutil.iter_modules(_folder.__path__, f"{_folder.__name__}."):
        importlib.import_module(_module.name)

DEFAULT_ORDER = (
    "keep-trainable",
    "raise-experts",
    "fold-constants",
    "simplify-shapes",
    "clean-up",
    "expand-composites",
    "move-ports",
    "raise-standardise",
    "raise-linear",
    "raise-reductions",
    "raise-group-norm",
    "raise-layer-norm",
    "raise-attention",
    "raise-pixel-shuffle",
    "raise-upsampling",
    "simplify-shapes",
    "clean-up",
    "raise-routing",
    "reshape-to-flatten",
    "layout",
    "raise-activations",
    "fold-batchnorm",
    "fuse-pad",
    "carry-biases",
    "narrow",
    "keep-gradients",
    "legalise",
    "channels-last",
    "layout",
    "clean-up",
    "pointwise-to-dense",
    "raise-functions",
    "raise-nearest",
    "raise-adaptive-pool",
    "raise-rotary",
    "raise-causal-mask",
    "raise-roll",
    "raise-assignments",
    "raise-rearranging",
    "raise-buckets",
    "raise-quantisers",
    "structure",
)
if _unknown := set(DEFAULT_ORDER) - set(PASSES):
    raise ValueError(f"DEFAULT_ORDER names {_unknown}, which no module of passes/ declares.")


@dataclass(frozen=True)
class PassRecord:
    """What one run of a pass did, for the report."""

    name: str
    nodes_before: int
    nodes_after: int
    changed: bool = True


def plan(
    goal: Goal,
    chosen: Sequence[str] | None = None,
    skipped: Sequence[str] = (),
    default: Sequence[str] = DEFAULT_ORDER,
) -> list[Pass]:
    """The passes to run: the default ones, or the chosen and the required, without the skipped."""
    for name in (*(chosen or ()), *skipped):
        if name not in PASSES:
            nearest = difflib.get_close_matches(name, PASSES, n=1)
            hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
            message = f"There is no pass {name!r}. {hint}`irconv passes` lists them."
            raise UsageError(message, option="skip_passes" if name in skipped else "passes")
    for name in skipped:
        if PASSES[name].required:
            message, flags = f"The pass {name!r} cannot be skipped: targets rely on it.", []
            if name == "move-ports":
                message += " Use --io-layout keep to leave the ports alone."
                flags = [("--io-layout", "keep")]
            raise UsageError(message, option="skip_passes", suggestions=flags)
    passes = [PASSES[name] for name in (default if chosen is None else chosen)]
    if chosen is not None:
        passes = _completed(passes)
    wanted = (item for item in passes if item.name not in skipped)
    return [item for item in wanted if item.runs_for(goal, item.name in (chosen or ()))]


def _completed(chosen: Sequence[Pass]) -> list[Pass]:
    """Add the required passes and keep the chosen order, as far as each `Position` allows."""
    legalising = PASSES[legalise.NAME]
    required = [PASSES[name] for name in DEFAULT_ORDER if PASSES[name].required]
    required.sort(key=lambda item: item.position)
    last = list(dict.fromkeys(item for item in chosen if item.position is Position.LAST))
    rest = [item for item in chosen if item not in last]
    # `legalise` follows the last pass that may make a node which the target lacks.
    ends = (i + 1 for i, item in enumerate(rest) if item.position < Position.ANYWHERE)
    cut = max(ends, default=len(rest))
    early, late = rest[:cut], rest[cut:]
    moved = [item for item in (*required, *early) if item.position is Position.AFTER_LEGALISE]
    early = [item for item in early if item not in moved]
    first = [item for item in required if item not in (legalising, *moved, *chosen)]
    if early[-1:] != [legalising]:
        early.append(legalising)
    return [*first, *early, *dict.fromkeys(x for x in moved if x not in late), *late, *last]


def run(model: ir.Model, passes: Sequence[Pass], goal: Goal) -> Iterator[PassRecord]:
    """Run the passes one by one, and yield a record after each, before the next one starts."""
    count, stored = len(list(walk(model.graph))), work_limits.stored_bytes(model)
    for index, item in enumerate(passes):
        try:
            changed = item.run(model, goal)
            if changed or index in (0, len(passes) - 1):
                infer_model(model)
        except Exception as error:
            earlier = ", ".join(done.name for done in passes[:index]) or "none"
            error.add_note(f"In the pass {item.name}. Passes before it: {earlier}.")
            raise
        if index == len(passes) - 1:
            work_limits.check_growth(model, stored)
        before, count = count, len(list(walk(model.graph)))
        yield PassRecord(item.name, before, count, changed)
