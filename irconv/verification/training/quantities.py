"""The two sides of a training check, and the tensors in which they have to agree."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from irconv.core import dtypes
from irconv.core.interfaces.trainee import Arrays, Plan, Step, Trainee
from irconv.verification.training.weights import WeightMap

Category = Literal["output", "statistic", "loss", "constraint", "gradient", "input gradient"]
Getter = Callable[[Step], np.ndarray]

_ULPS = 4  # the rounding error of each update of a statistic


@dataclass
class Side:
    trainee: Trainee
    plan: Plan
    step: Step  # what the plan gave

    def run(self, levels: Mapping[int, float] = {}, **changes: Any) -> Step:
        """Run the plan again with these changes."""
        levels = {**self.plan.levels, **levels}
        return self.trainee.step(replace(self.plan, levels=levels, **changes))

    def at(self, levels: Mapping[int, float], **changes: Any) -> Side:
        plan = replace(self.plan, levels={**self.plan.levels, **levels}, **changes)
        return Side(self.trainee, plan, self.trainee.step(plan))


@dataclass
class Session:
    """The source and the built files, each after the same two steps."""

    source: Side
    built: Side
    weights: WeightMap
    inputs: list[str]  # as messages name them
    outputs: list[str]
    tolerance: float
    is_half: bool
    is_bfloat16: bool = False


@dataclass(frozen=True)
class Quantity:
    category: Category
    subject: str  # a noun phrase
    name: str
    of_source: Getter
    of_built: Getter
    layer: str = ""  # groups the quantities of one layer
    slack: float = 0.0
    hint: str = ""

    def pair(self, want: Step, got: Step) -> tuple[np.ndarray, np.ndarray]:
        """The source's value and the built one, in at least float32."""
        return wide(self.of_source(want)), wide(self.of_built(got))


def wide(array: np.ndarray) -> np.ndarray:
    return np.asarray(array, dtypes.widened(array.dtype))


def of(session: Session) -> list[Quantity]:
    """Every quantity, in the order in which a fault spreads."""
    return [*outputs(session), *_statistics(session), *_keras_terms(session), *gradients(session)]


def outputs(session: Session) -> Iterator[Quantity]:
    for index, name in enumerate(session.outputs):
        getter = functools.partial(_output, index)
        yield Quantity("output", f"the output {name!r}", name, getter, getter)


def _output(index: int, step: Step) -> np.ndarray:
    return step.outputs[index]


def gradients(session: Session) -> Iterator[Quantity]:
    """The gradients, from the last weight back, which starts nearest to a fault."""
    want, got = session.source.step, session.built.step
    for key in reversed(_holders(session, want.gradients, got.gradients)):
        yield _of_weight(session, key, "gradient", "the gradient of", lambda x: x.gradients)
    for index in session.source.plan.watched:
        name, shape = session.inputs[index], session.source.plan.feeds[0][index].shape
        getter = functools.partial(_or_zeros, lambda x: x.input_gradients, index, shape)
        subject = f"the gradient of the input {name!r}"
        yield Quantity("input gradient", subject, name, getter, getter, layer=f"input {name}")


def _statistics(session: Session) -> Iterator[Quantity]:
    """The change in each statistic, since a moving average hardly moves in two steps."""
    want, got = session.source.step, session.built.step
    for key in _holders(session, want.updates, got.updates):
        name = session.weights.names(key)[0]
        ends = got.updates.get(key) or want.updates[name]
        if dtypes.is_integral(ends[0].dtype) and key not in got.updates:
            continue  # a counter that the build holds only for the sake of checkpoints
        last_bit = 2.0 ** -(8 if ends[0].itemsize == 2 else 23)
        slack = _ULPS * last_bit * max(float(np.abs(wide(x)).max()) for x in ends)
        details = {"slack": slack, "hint": "The layer's momentum or mode may differ."}
        yield _of_weight(session, key, "statistic", "the change in two steps of", _changes, details)


def _changes(step: Step) -> Arrays:
    return {name: wide(new) - wide(old) for name, (old, new) in step.updates.items()}


def _keras_terms(session: Session) -> Iterator[Quantity]:
    """Regularisers and constraints, which are too small to show in the total gradient."""
    want, got = session.source.step, session.built.step
    details = {"hint": "A regulariser may differ."}
    for key in _holders(session, want.loss_gradients, got.loss_gradients):
        what = "the gradient of model.losses by"
        yield _of_weight(session, key, "loss", what, lambda x: x.loss_gradients, details)
    if _has_same_terms(session) and (want.loss or got.loss):
        yield Quantity("loss", "the sum of model.losses", "model.losses", _loss, _loss)
    for probe in range(max(len(want.constrained), len(got.constrained))):
        moves = functools.partial(_constrained, probe)
        for key in _holders(session, moves(want), moves(got)):
            yield _of_weight(session, key, "constraint", "the effect of the constraint on", moves)


def _has_same_terms(session: Session) -> bool:
    """Keras 2 also counts the regularisers of frozen weights, and a cut leaves some weights out."""
    source, held = session.source, session.weights
    kept = {name for key in held.origins for name in held.names(key)}
    is_whole = kept >= source.step.loss_gradients.keys()
    return is_whole and source.trainee.framework == session.built.trainee.framework


def _loss(step: Step) -> np.ndarray:
    return np.array([step.loss], np.float32)


def _constrained(probe: int, step: Step) -> Arrays:
    return step.constrained[probe] if step.constrained else {}


def _holders(session: Session, want: Any, got: Any) -> list[str]:
    """The built weights that either side has an entry for, in the source's order."""
    held, places = session.weights, {x: i for i, x in enumerate(session.weights.source)}
    keys = [key for key in held.origins if key in got or any(x in want for x in held.names(key))]
    return sorted(keys, key=lambda key: places[held.names(key)[0]])


def _of_weight(
    session: Session,
    key: str,
    category: Category,
    what: str,
    arrays: Callable[[Step], Arrays],
    details: dict[str, Any] = {},  # noqa: B006
) -> Quantity:
    held = session.weights
    name, shape = held.names(key)[0], held.built[key].shape
    return Quantity(
        category,
        f"{what} {held.label(key)}",
        name,
        lambda step: held.moved(key, arrays(step)),
        functools.partial(_or_zeros, arrays, key, shape),
        name[: max(name.rfind("."), name.rfind("/"), 0)],
        **details,
    )


def _or_zeros(arrays: Callable[[Step], Any], key: Any, shape: Any, step: Step) -> np.ndarray:
    found = arrays(step).get(key)
    return np.zeros(shape, np.float32) if found is None else found
