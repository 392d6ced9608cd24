"""Checks that agreement is evidence. A wrong model could give the same NaNs or zeros."""

from __future__ import annotations

from collections.abc import Sequence

from irconv.core.ops import families
from irconv.core.wording import listed
from irconv.verification.analysis import Output
from irconv.verification.context import Context
from irconv.verification.dataflow import Dataflow
from irconv.verification.inputs.trials import (
    Trial,
    are_informative,
    has_numbers,
    is_empty,
    is_informative,
)
from irconv.verification.result import ASK_FOR_DATA, Inconclusive

_SELECTING = {"Compress", "NonMaxSuppression", "NonZero"}
# These operators can block the inputs that were tried, and still let others through.
_GATES = families.COMPARISONS | _SELECTING
_GATES |= {
    *("ArgMax", "ArgMin", "Cast", "Ceil", "Clip", "DynamicQuantizeLinear", "Floor", "HardSigmoid"),
    *("HardSwish", "Max", "Min", "QuantizeLinear", "Relu", "Round", "Shrink", "Sigmoid", "Sign"),
    *("Tanh", "ThresholdedRelu"),
}


def outputs_are_informative(context: Context) -> None:
    """Raise `Inconclusive` if an output is NaN or constant on every trial."""
    trials, is_given = list(context.outputs), context.reference.data is not None
    where = "the inputs of --data" if is_given else "every input tried"
    advice = "Give --data on which it shows more." if is_given else ASK_FOR_DATA
    varying = [output for output in context.comparator.analysis.outputs if output.varies]
    ordinary = [trial.expected for trial in trials if not trial.is_hard]
    void = [o.name for o in varying if not any(has_numbers(run[o.name]) for run in ordinary)]
    flat = [output for output in varying if not is_informative(trials, output.name)]
    if names := void or (_unseen(context, trials, flat) if flat else []):
        what = "only NaN or infinity" if void else "one constant value, or none,"
        raise Inconclusive(
            f"The source gives {what} for {listed(names)} on {where}, "
            f"so the comparison shows nothing.\n{advice}"
        )


def _unseen(context: Context, trials: Sequence[Trial], flat: Sequence[Output]) -> list[str]:
    """The names of the constant or empty outputs that other inputs could make vary."""
    reference = context.reference
    flow, first = Dataflow(reference.graph()), trials[0]
    fed = zip(reference.inputs, first.feed, strict=True)
    unfed = {item.name for item, x in fed if is_empty(x) and 0 not in (item.shape or ())}
    upstream = {output.name: flow.upstream([output.name]) & flow.varying for output in flat}
    steps = {name for found in upstream.values() for name in found if name in flow.steps}
    gates = sorted(name for name in steps if flow.steps[name].origin.operator in _GATES)
    read = sorted({x for name in gates for x in flow.operands(name) if x in steps})
    runs = reference.tensors_of_each([x.feed for x in trials], [*gates, *read]) if gates else []

    def tells(name: str) -> bool:
        return name not in steps or are_informative([run[name] for run in runs])

    def is_closed(name: str) -> bool:
        """Something comes to the gate, and nothing gets through."""
        operands = [x for x in flow.operands(name) if x in flow.varying]
        if flow.steps[name].origin.operator in ("ArgMax", "ArgMin"):
            size = runs[0][name].size
            operands = [x for x in operands if x not in steps or runs[0][x].size > size]
        return not tells(name) and any(map(tells, operands))

    closed = set(filter(is_closed, gates))
    selections = (name for name in gates if flow.steps[name].origin.operator in _SELECTING)
    unchosen = {name for name in selections if all(is_empty(run[name]) for run in runs)}

    def is_unseen(output: Output) -> bool:
        own = closed & upstream[output.name]
        if upstream[output.name] & (unfed | unchosen):
            return True
        if reference.data is not None:  # a real sample may well give class 0, or no mask
            return False
        is_probed = any(x in context.compared and is_informative(trials, x) for x in output.probes)
        return bool(own) and not (output.is_shallow or is_probed)

    return [output.name for output in flat if is_unseen(output)]
