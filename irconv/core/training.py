"""What a model does in training that its inference graph does not show.

A front end imports the inference graph, of standard operators, and marks nodes and weights with
behaviours. `settle` refuses or drops those that the target cannot express. The `keep-trainable`
pass then turns each marked Identity into an operator of its own, which other passes leave alone.
"""

from __future__ import annotations

import difflib
import enum
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from irconv.core.errors import UnsupportedError, UsageError
from irconv.core.graph import walk

KEY = "training"  # in the `meta` of a node, a weight or a model


class Kind(enum.StrEnum):
    """A sort of behaviour. The comments name its settings and what carries the mark."""

    # On an Identity, which becomes the operator of this name with the settings as attributes.
    STOP_GRADIENT = "irconv.StopGradient"
    SHARED_DROPOUT = "irconv.SharedDropout"  # rate; shared: the axes that one draw covers
    ALPHA_DROPOUT = "irconv.AlphaDropout"  # rate; shared, if there are any
    GAUSSIAN_DROPOUT = "irconv.GaussianDropout"  # rate
    GAUSSIAN_NOISE = "irconv.GaussianNoise"  # stddev
    KERAS_LAYER = "irconv.KerasLayer"  # layer: a stock class that is idle in inference; config
    MODE = "irconv.IsTraining"  # on an Identity of False, which is the condition of an If

    # On a standard node, in whose `NodeOrigin` it stays.
    BATCH_STATISTICS = "batch statistics"  # BatchNormalization, which updates its running ones
    CUMULATIVE_STATISTICS = "cumulative statistics"  # the same, as PyTorch's momentum=None
    FIXED_STATISTICS = "fixed statistics"  # BatchNormalization, as in inference
    PADDING_ROW = "padding row"  # Gather; index: the row that gets no gradient
    STEP_DROPOUT = "step dropout"  # LSTM, GRU, RNN; rate: of the inputs, one mask for all steps
    RECURRENT_DROPOUT = "recurrent dropout"  # the same; rate: of the state

    # On a weight. A config is JSON text, as Keras serialises the object.
    FROZEN = "frozen"
    REGULARIZER = "regularizer"  # config
    CONSTRAINT = "constraint"  # config

    # On any node, any weight or the model. No target expresses it.
    OTHER = "other"


OPERATORS = frozenset(kind for kind in Kind if kind.startswith("irconv."))
NOISE = frozenset(
    {Kind.SHARED_DROPOUT, Kind.ALPHA_DROPOUT, Kind.GAUSSIAN_DROPOUT, Kind.GAUSSIAN_NOISE}
)

_DESCRIPTIONS = {
    Kind.STOP_GRADIENT: "a stopped gradient",
    Kind.SHARED_DROPOUT: "dropout of whole channels or samples",
    Kind.ALPHA_DROPOUT: "alpha dropout",
    Kind.GAUSSIAN_DROPOUT: "Gaussian dropout",
    Kind.GAUSSIAN_NOISE: "Gaussian noise",
    Kind.MODE: "code that runs only in training",
    Kind.BATCH_STATISTICS: "normalisation by the batch's statistics",
    Kind.CUMULATIVE_STATISTICS: "BatchNorm with momentum=None",
    Kind.FIXED_STATISTICS: "BatchNorm that keeps its statistics in training",
    Kind.PADDING_ROW: "an embedding row that gets no gradient",
    Kind.STEP_DROPOUT: "dropout of a recurrent layer's inputs",
    Kind.RECURRENT_DROPOUT: "dropout of a recurrent layer's state",
    Kind.FROZEN: "a frozen weight",
    Kind.REGULARIZER: "a regulariser",
    Kind.CONSTRAINT: "a constraint on a weight",
}


@dataclass(frozen=True, eq=False)
class Behaviour:
    """One thing that the source does in training."""

    kind: Kind
    owner: str  # the source's layer or module, as `--drop-training` takes it
    settings: Mapping[str, Any] = field(default_factory=dict)
    detail: str = ""  # a noun phrase for messages; required for KERAS_LAYER and OTHER
    is_dormant: bool = False  # it acts only once a frozen weight is unfrozen, so it needs no flag

    @property
    def description(self) -> str:
        """A noun phrase for messages, such as "a frozen weight"."""
        return self.detail or _DESCRIPTIONS[self.kind]


@dataclass(frozen=True)
class Dropped:
    """A behaviour that the result lacks, with the user's consent."""

    owner: str
    kind: str
    description: str


@dataclass(frozen=True)
class SourceWeight:
    """A trained weight as the source has it, before any pass."""

    shape: tuple[int, ...]
    marks: tuple[Behaviour, ...]


@dataclass
class Training:
    """What is known of a model's training as a whole."""

    is_declared: bool = False  # whether the front end has marked every weight of the source
    drop: Sequence[str] = ()  # the names given to `--drop-training`
    dropped: list[Dropped] = field(default_factory=list)
    behaviours: list[Behaviour] = field(default_factory=list)  # that belong to no node
    weights: dict[str, SourceWeight] = field(default_factory=dict)  # by name; `keep-trainable`'s

    @staticmethod
    def of(model: ir.Model) -> Training:
        """The model's record, created on first use."""
        return model.meta.setdefault(KEY, Training())

    def lets_go(self, behaviour: Behaviour) -> bool:
        """Whether the behaviour may be dropped without an error."""
        return behaviour.is_dormant or any(_covers(name, behaviour.owner) for name in self.drop)

    def drop_or_refuse(self, behaviours: Iterable[Behaviour], target: str) -> None:
        """Record these as dropped. Raises an `UnsupportedError` for those not named by the user."""
        refused = []
        for item in behaviours:
            if not self.lets_go(item):
                refused.append(item)
            elif (dropped := Dropped(item.owner, item.kind, item.description)) not in self.dropped:
                self.dropped.append(dropped)
        if refused:
            raise _refusal(target, refused)


def _refusal(target: str, behaviours: Sequence[Behaviour]) -> UnsupportedError:
    owners: dict[str, dict[str, None]] = {}  # by description
    for item in behaviours:
        owners.setdefault(item.description, {})[item.owner] = None
    names = dict.fromkeys(item.owner for item in behaviours)
    lines = [f"The {target} target cannot train as the source does. It cannot express:"]
    lines += [f"  {text}: {', '.join(map(repr, of))}" for text, of in owners.items()]
    lines += ["To train without them, add these flags. A name also covers the layers inside."]
    return UnsupportedError(
        "\n".join([*lines, f"  {' '.join(map(drop_flag, names))}"]),
        problems={text: list(of) for text, of in owners.items()},
        suggestions=[("--drop-training", name) for name in names],
    )


def drop_flag(owner: str) -> str:
    """The `--drop-training` flag for this layer, quoted for a shell."""
    return f"--drop-training{'=' if owner.startswith('-') else ' '}{shlex.quote(owner)}"


def mark(holder: ir.Node | ir.Value, *behaviours: Behaviour) -> None:
    """Add behaviours to a node or a weight, in a front end."""
    holder.meta[KEY] = (*marks(holder), *behaviours)


def marks(holder: ir.Node | ir.Value) -> tuple[Behaviour, ...]:
    """The front end's marks. After the entry passes, use `provenance.behaviour` for a node."""
    return holder.meta.get(KEY, ())


def settle(
    model: ir.Model, target: str, expresses: Callable[[Behaviour], bool], drop: Sequence[str]
) -> None:
    """Remove the marks that the user has let go, and refuse the others that the target lacks.

    Code that runs only in training goes whenever it is named, since it may need any operator.
    """
    training = Training.of(model)
    training.drop = drop
    found = [*training.behaviours, *(item for holder in _holders(model) for item in marks(holder))]
    _check_names(drop, [item.owner for item in found])
    lost = [
        item
        for item in found
        if not expresses(item) or (item.kind is Kind.MODE and training.lets_go(item))
    ]
    training.drop_or_refuse(lost, target)
    gone = set(lost)
    for holder in _holders(model):
        if KEY in holder.meta:
            holder.meta[KEY] = tuple(item for item in marks(holder) if item not in gone)


def _holders(model: ir.Model) -> Iterator[ir.Node | ir.Value]:
    yield from walk(model.graph)
    yield from model.graph.initializers.values()


def _covers(name: str, owner: str) -> bool:
    return owner == name or owner.startswith((f"{name}.", f"{name}/"))


def _check_names(names: Sequence[str], owners: Sequence[str]) -> None:
    for name in names:
        if not any(_covers(name, owner) for owner in owners):
            nearest = difflib.get_close_matches(name, list(dict.fromkeys(owners)), n=3)
            hint = f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
            raise UsageError(
                f"--drop-training: no layer or module {name!r} does anything special in "
                f"training.{hint}"
            )
