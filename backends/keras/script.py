"""What the functions of one `model.py` share: definitions, names and how weights are held."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from irconv.backends.keras import penalties, snippets, variables
from irconv.backends.keras.ties import Ties
from irconv.backends.printer.function import RESERVED
from irconv.backends.printer.literals import unless
from irconv.backends.printer.nesting import Routine
from irconv.core import provenance
from irconv.core.names import Namespace
from irconv.core.training import Training

# The weights for which stock layers take a regulariser and a constraint.
_PENALISED = "alpha beta bias depthwise embeddings gamma kernel pointwise recurrent"


class Script:
    def __init__(
        self, is_automatic: Callable[[str], bool], ties: Ties, training: Training | None
    ) -> None:
        """`is_automatic` tells the names that Keras may give to an operation of its own accord.

        `training` is None unless the model is meant to train as its source does.
        """
        self.ties, self.training = ties, training
        self.constants: set[ir.Value] = set()  # that `build` must fill in, since they never train
        self.helpers: dict[str, None] = {}
        self.classes: dict[str, str] = {}  # the source of each registered layer class, by name
        self.models: dict[str, Routine] = {}  # the functions that each build a model, by name
        self.definitions = Namespace([*RESERVED, "build", "load", "name"])
        self.is_eager = False
        self._is_automatic, self.layers = is_automatic, Namespace()
        self._computed: dict[str, str] = {}

    def name(self, wanted: str) -> str:
        """A name for a layer."""
        return self.layers.claim(f"{wanted}_layer" if self._is_automatic(wanted) else wanted)

    def is_free(self, name: str) -> bool:
        return self.layers.is_free(name) and not self._is_automatic(name)

    def computed_class(
        self, wanted: str, parameters: Sequence[str], code: str, is_random: bool
    ) -> str:
        """A layer class that computes one expression. Equal expressions share one."""
        method = f"def call(self, {', '.join(parameters)}):\n        return {code}"
        if method not in self._computed:
            self.helpers[snippets.COMPUTED] = None
            if is_random:
                self.helpers[snippets.RANDOM] = None
            name = self._computed[method] = self.definitions.claim(wanted).replace("_", "")
            base = "Random" if is_random else "Computed"
            self.classes[name] = f"{snippets.REGISTER}\nclass {name}({base}):\n    {method}"
        return self._computed[method]

    def layer_settings(
        self, held: Mapping[str, ir.Value], trains: bool | None = None, can_loosen: bool = True
    ) -> dict[str, object]:
        """A layer's arguments for its regularisers, its constraints and `trainable`."""
        if (training := self.training) is None:
            return {}
        settings: dict[str, object] = {}
        for role, weight in held.items():
            if not variables.is_parameter(weight) and not role.startswith("moving_"):
                self.constants.add(weight)
            for penalty in penalties.of(weight):
                code = (
                    penalties.code_on(weight, penalty, training)
                    if role in _PENALISED.split()
                    else None
                )
                if code is not None:
                    settings[f"{role}_{penalty.kind.value}"] = code
                elif can_loosen:
                    self.ties.loosen(weight)
                else:
                    penalties.give_up(weight, penalty, training)
        trains = variables.trains(next(iter(held.values()))) if trains is None else trains
        return settings | {"trainable": unless(trains, True)}

    def weight_settings(self, held: ir.Value, used: ir.Value) -> dict[str, object]:
        """The arguments of `weight()`, whose variable is `held`. The graph reads it as `used`."""
        if (training := self.training) is None:
            return {"trainable": unless(provenance.is_learned(used), True)}
        trains = provenance.is_learned(used) and variables.trains(used)
        start = variables.start(used) if trains else variables.only_value(used)
        if start is None and not trains:
            self.constants.add(held)
        settings = {"trainable": unless(trains, True), "start": unless(start, None)}
        for penalty in penalties.of(held):
            if (code := penalties.code_on(held, penalty, training)) is not None:
                settings[penalty.kind.value] = code
            elif self.ties.is_loose(held):
                penalties.give_up(held, penalty, training)
            else:
                self.ties.loosen(held)
        return settings
