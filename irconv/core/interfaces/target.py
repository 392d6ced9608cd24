"""The interface of a back end."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from irconv.core import provenance
from irconv.core.axes import Perm
from irconv.core.constraints import Constraints
from irconv.core.errors import UnsupportedError
from irconv.core.graph import is_used, present
from irconv.core.interfaces.quantising import Quantisation, Request
from irconv.core.ops.limits import PRIMITIVE_DTYPES
from irconv.core.ops.support import Limit, Table
from irconv.core.ports import Port
from irconv.core.provenance import WeightOrigin
from irconv.core.training import Behaviour, Dropped, Kind

Layout = Literal["first", "last"]
Place = Any  # where a tensor is in the written files: plain JSON that only its target reads

# Takes the inputs in order. Gives the outputs in order, and the inner tensors asked for by key.
Runner = Callable[[Sequence[np.ndarray]], tuple[list[np.ndarray], dict[str, np.ndarray]]]

BFLOAT16 = frozenset([ir.DataType.BFLOAT16])  # for a target to add to its `dtypes`


@dataclass(frozen=True)
class Location:
    """Where a source tensor ended up: `tensor at place == source.transpose(perm)`."""

    place: Place
    perm: Perm | None


@dataclass
class Emitted:
    """What a target reports about the files that it wrote."""

    inputs: list[Port]  # under the names that the files use
    outputs: list[Port]
    tensors: dict[str, Location] = field(default_factory=dict)  # by the source's name
    weights: dict[str, WeightOrigin] = field(default_factory=dict)  # by the stored name
    custom_layers: list[str] = field(default_factory=list)
    is_trainable: bool = False  # whether the files are meant to train as the source does
    dropped: list[Dropped] = field(default_factory=list)  # what they lack of it
    delegates: dict[str, Any] = field(default_factory=dict)  # as in report.json

    def locate(self, value: ir.Value, place: Place) -> None:
        """Record where the written files hold the source tensors that `value` stands for."""
        for name, perm in provenance.sources(value).items():
            self.tensors.setdefault(name, Location(place, perm))

    def store(self, key: str, weight: ir.Value) -> None:
        """Record which source weight was stored under `key`."""
        if origin := provenance.weight_origin(weight):
            self.weights[key] = origin


@dataclass(frozen=True)
class RunMode:
    """Another way in which users run a target's files. Verification checks each one."""

    name: str  # completes "built files ...", as "in predict" does
    load: Callable[[Path, Mapping[str, Place]], Runner]  # is pickled, and called in a child process
    if_wrong: str  # the advice where only this mode gives wrong results
    if_broken: str  # the note where only this mode raises an error
    needs_gpu: bool = False
    has_inner_tensors: bool = True  # without them, only outputs at ordinary sizes are compared


class Target(abc.ABC):
    """An output format: which nodes it takes, how to write its files and how to run them."""

    name: str
    layout: Layout | None  # of feature maps; None leaves the ports as they are
    table = Table()  # what it prints natively
    dtypes: frozenset[ir.DataType] = frozenset(
        ir.DataType.from_numpy(np.dtype(name)) for name in PRIMITIVE_DTYPES
    )
    extra: str | None = None  # the pip extra that brings `build_modules` and `run_modules`
    build_modules: tuple[str, ...] = ()  # what `emit` imports
    run_modules: tuple[str, ...] = ()  # what `load` imports
    extra_passes: frozenset[str] = frozenset()  # the names of the opt-in passes that it wants
    has_blocks = False  # internal: whether `emit` prints `blocks.of(model)`
    checks_conditions = False  # whether its files raise an error outside the model's conditions
    trains: frozenset[Kind] = frozenset()  # what it expresses; empty if it has no training mode
    keeps_state_dict = False  # internal: whether a trainable build has a PyTorch source's keys
    quantises_to: frozenset[str] = frozenset()  # internal: the precisions that `quantise` takes

    def objection(self, node: ir.Node) -> Limit | None:
        """Why the target cannot take the node as it is, in either layout."""
        if objection := self.table.objection(node):
            return objection
        values = (*present(node), *filter(is_used, node.outputs))
        foreign = {
            value.dtype.name.lower()
            for value in values
            if value.dtype not in self.dtypes and value.dtype
        }
        return Limit(f"{min(foreign)} data") if foreign else None

    def expresses(self, behaviour: Behaviour) -> bool:
        """Whether the written files can reproduce this training behaviour."""
        if behaviour.kind is Kind.PADDING_ROW and Kind.STOP_GRADIENT in self.trains:
            return True  # `keep-trainable` spells it out
        return behaviour.kind in self.trains

    def check_machine(self, verify: bool) -> None:  # noqa: B027  (most need only their modules)
        """Raise a `SetupError` before the work starts, if something else is missing."""

    def check_size(self, model: ir.Model) -> None:  # noqa: B027  (most formats have no limit)
        """Raise an `UnsupportedError` before the passes, if the files cannot hold the weights."""

    def refuse_unchecked_conditions(self, model: ir.Model) -> None:
        """The passes rely on the conditions, so files that ignored them could be wrong."""
        if (required := Constraints.of(model).required) and not self.checks_conditions:
            texts = ", ".join(repr(condition.text) for condition in required)
            raise UnsupportedError(
                f"The {self.name} target cannot check a condition on sizes: {texts}.\n"
                "Give those sizes as numbers in --input."
            )

    @abc.abstractmethod
    def emit(self, model: ir.Model, folder: Path, title: str) -> Emitted:
        """Write a legalised model into the empty `folder`.

        `title` is the source's name, and may be any text.
        """

    @abc.abstractmethod
    def load(
        self,
        folder: Path,
        inputs: Sequence[str],
        outputs: Sequence[str],
        inner: Mapping[str, Place],
    ) -> Runner:
        """Load the files as a user would, given the names of their ports."""

    def quantise(self, model: ir.Model, folder: Path, request: Request) -> Quantisation:
        """Internal: replace the float files that `emit` wrote from this model."""
        raise NotImplementedError

    def run_modes(self) -> Sequence[RunMode]:
        """Internal: the ways to run the files besides `load`, such as on a GPU."""
        return ()

    def generation(self) -> RunMode | None:
        """Internal: runs a decoder's `generate` on prompts, their mask and a number of tokens."""
        return None

    def load_to_train(self, folder: Path) -> tuple[Any, dict[str, Any]] | None:
        """Internal: the PyTorch module, or the Keras model with its variables by stored name."""
        return None

    @abc.abstractmethod
    def usage(self, folder: Path, emitted: Emitted) -> str:
        """How to load the result, in a line or two of Python."""
