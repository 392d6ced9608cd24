"""The state that all the functions of one `model.py` share."""

from __future__ import annotations

import itertools
from collections.abc import Container, Mapping, Sequence

import onnx_ir as ir

from irconv.backends import parameters
from irconv.backends.keras import penalties, snippets, variables
from irconv.backends.keras.ties import Ties
from irconv.backends.printer.calls import unless
from irconv.backends.printer.classes import ClassSource, suite
from irconv.backends.printer.function import RESERVED
from irconv.backends.printer.nesting import Member, Routine
from irconv.core import provenance
from irconv.core.names import Namespace
from irconv.core.training import Training

# The weights for which stock layers take a regulariser and a constraint.
_PENALISED = "alpha beta bias depthwise embeddings gamma kernel pointwise recurrent"


class Script:
    """Collects the helpers, custom layers, models and layer names of one `model.py`."""

    def __init__(self, automatic: Container[str], ties: Ties, training: Training | None) -> None:
        """`automatic` has the names that Keras might generate itself, such as `add_1`.

        `training` is None unless the build is trainable.
        """
        self.ties, self.training = ties, training
        self.constants: set[ir.Value] = set()  # tensors that never train, so `build` must fill them
        self.helpers: dict[str, None] = {}
        self.classes: dict[str, str] = {}  # the source of each registered layer class, by name
        self.models: dict[str, Routine] = {}  # the functions that each build a model, by name
        self.definitions = Namespace([*RESERVED, *snippets.NAMES, "build", "load", "name"])
        self.outputs: set[Member] = set()  # layers that have the name of the port that they give
        self.is_eager = False
        self._automatic, self.layers = automatic, Namespace()
        self._computed: dict[str, str] = {}

    def name(self, wanted: str) -> str:
        """Reserve a unique name for a layer."""
        return self.layers.claim(f"{wanted}_layer" if wanted in self._automatic else wanted)

    def is_free(self, name: str) -> bool:
        """Whether a layer can have exactly this name."""
        return self.layers.is_free(name) and name not in self._automatic

    def computed_class(
        self, wanted: str, inputs: Sequence[str], lines: Sequence[str], is_random: bool
    ) -> str:
        """The name of a layer class that runs these lines. Equal code shares one class."""
        method = suite(f"def call(self, {', '.join(inputs)}):", lines)
        if method not in self._computed:
            self.helpers[snippets.COMPUTED] = None
            if is_random:
                self.helpers[snippets.RANDOM] = None
            names = itertools.chain([wanted], (f"{wanted}{n}" for n in itertools.count(2)))
            name = self.definitions.claim(next(filter(self.definitions.is_free, names)))
            self._computed[method] = name
            base = "Random" if is_random else "Computed"
            self.classes[name] = f"{snippets.REGISTER}\n{ClassSource(name, base, [method])}"
        return self._computed[method]

    def layer_classes(self) -> list[str]:
        """The classes that `computed_class` has made. Keras names their instances."""
        return list(self._computed.values())

    def layer_settings(
        self, held: Mapping[str, ir.Value], trains: bool | None = None, may_stand_alone: bool = True
    ) -> dict[str, object]:
        """A layer's arguments for its regularisers, its constraints and `trainable`."""
        if (training := self.training) is None:
            return {}
        settings: dict[str, object] = {}
        for role, weight in held.items():
            if not parameters.is_parameter(weight) and not role.startswith("moving_"):
                self.constants.add(weight)
            for penalty in penalties.of(weight):
                is_supported = role in _PENALISED.split()
                if is_supported and (code := penalties.code_on(weight, penalty, training)):
                    settings[f"{role}_{penalty.kind.value}"] = code
                elif may_stand_alone:
                    self.ties.make_standalone(weight)
                else:
                    penalties.drop_or_refuse(weight, penalty, training)
        trains = parameters.trains(next(iter(held.values()))) if trains is None else trains
        return settings | {"trainable": unless(trains, True)}

    def weight_settings(self, held: ir.Value, used: ir.Value) -> dict[str, object]:
        """The arguments of `weight()`. It stores `held`, which the graph reads as `used`."""
        if (training := self.training) is None:
            return {"trainable": unless(provenance.is_learned(used), True)}
        trains = provenance.is_learned(used) and parameters.trains(used)
        start = variables.initial_value(used) if trains else variables.fill_value(used)
        if start is None and not trains:
            self.constants.add(held)
        settings = {"trainable": unless(trains, True), "start": unless(start, None)}
        for penalty in penalties.of(held):
            if (code := penalties.code_on(held, penalty, training)) is not None:
                settings[penalty.kind.value] = code
            elif self.ties.is_standalone(held):
                penalties.drop_or_refuse(held, penalty, training)
            else:
                self.ties.make_standalone(held)
        return settings
