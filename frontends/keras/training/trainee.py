"""Runs a training step of a Keras 2 or 3 model, which may be a source or a build."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from irconv.core import dtypes
from irconv.core.host.patching import replaced
from irconv.core.interfaces.trainee import Arrays, NoTraining, Plan, Recorder, Step, Trainee, Weight
from irconv.core.training import Dropped
from irconv.frontends.keras import internals, isolation, versions
from irconv.frontends.keras.graph import inputs, naming
from irconv.frontends.keras.graph.state import slots_of, starting_from
from irconv.frontends.keras.training import gradients
from irconv.frontends.keras.training.fixed_draws import FixedDraws
from irconv.frontends.keras.training.switches import Switches
from irconv.frontends.keras.versions import Keras

Forward = Callable[[list[Any]], list[Any]]  # in training mode

# A constraint is tried on the weights times a factor plus an offset, which take it past its bounds.
_PROBES = (30.0, -3.0), (0.01, 0.001)


class Ports(NamedTuple):
    """The ports of a build, in relation to those of the whole source model."""

    inputs: Sequence[str]  # the inputs that a plan feeds
    outputs: Sequence[str]  # the outputs that a step returns
    own_outputs: Sequence[str]  # the outputs of the whole model
    fixed: Mapping[str, np.ndarray]


def of_source(
    model: Any, stated: Sequence[str], ports: Ports, dropped: Sequence[Dropped]
) -> Trainee:
    """A trainee for a source model. `stated` holds the --input flags."""
    keras = Keras(versions.framework_of(model))
    given = inputs.of(keras, model, () if keras.graph_of(model) else stated)
    slots = slots_of(keras, model)
    is_whole = {*ports.inputs, *ports.fixed} - {slot.name for slot in slots} == set(given.names)
    if not is_whole or set(ports.outputs) - {*ports.own_outputs, *(x.output for x in slots)}:
        raise NoTraining("Keras cannot train a graph that is cut")

    def forward(tensors: list[Any]) -> list[Any]:
        named = {name: keras.to_tensor(array) for name, array in ports.fixed.items()}
        named |= zip(ports.inputs, tensors, strict=True)
        arguments = given.arguments([named[name] for name in given.names])
        with starting_from(keras, slots, named) as new_state:
            results = keras.tree.flatten(model(*arguments, training=True))
            found = new_state()
        if len(results) != len(ports.own_outputs):
            return results
        found |= zip(ports.own_outputs, results, strict=True)
        return [found[name] for name in ports.outputs]

    return KerasTrainee(model, naming.named_weights(model), forward, dropped)


class KerasTrainee(Trainee):
    """Runs training steps with fixed random numbers, and leaves the model unchanged."""

    def __init__(
        self,
        model: Any,
        variables: Mapping[str, Any],
        forward: Forward | None = None,
        dropped: Sequence[Dropped] = (),
    ) -> None:
        """`variables` maps names to the model's weights."""
        self.framework = versions.framework_of(model)
        self._model, self._forward = model, forward or self._call
        self._keras, self._named = Keras(self.framework), variables
        self._switches = Switches(self._keras, model, dropped)
        self._owners = {id(layer): path for path, layer in reversed(self._switches.layers)}
        firsts = {id(x): name for name, x in reversed(list(variables.items()))}
        self._variables = {name: x for name, x in variables.items() if firsts[id(x)] == name}
        trainable = set(map(id, model.trainable_weights))
        self._trained = {
            name: x
            for name, x in self._variables.items()
            if id(x) in trainable and dtypes.is_float(x.dtype)
        }
        own = set(map(id, model.weights)) - set(map(id, self._trained.values()))
        self._state = {name: x for name, x in self._variables.items() if id(x) in own}

    def _call(self, tensors: list[Any]) -> list[Any]:
        results = self._model(tensors[0] if len(tensors) == 1 else tensors, training=True)
        return self._keras.tree.flatten(results)

    def weights(self) -> dict[str, Weight]:
        found = {
            id(x): Weight(name, tuple(x.shape), name in self._trained)
            for name, x in self._variables.items()
        }
        return {name: found[id(x)] for name, x in self._named.items()}

    def unswitched(self) -> list[str]:
        return self._switches.still_active

    def step(self, plan: Plan) -> Step:
        with (
            isolation.process_unchanged(self.framework) as keras,
            isolation.model_unchanged(self._model),
            self._eager(),
            self._with_variance(plan),
        ):
            before = {name: np.array(keras.to_numpy(x)) for name, x in self._state.items()}
            with self._holding(plan) as weights:
                result, state = self._first(plan, weights)
                for feed in plan.feeds[1:]:
                    with self._running(plan, weights, state):
                        self._forward(list(map(keras.to_tensor, feed)))
                        state = self._current_state()
                after = dict(zip(self._state, map(keras.to_numpy, state), strict=True))
            result.updates = {
                name: (old, after[name])
                for name, old in before.items()
                if not np.array_equal(old, after[name])
            }
            if plan.backward:
                result.constrained = [self._constrained(*probe) for probe in _PROBES]
        return result

    def _first(self, plan: Plan, weights: list[Any]) -> tuple[Step, list[Any]]:
        keras, count = self._keras, len(weights)
        fed, result = list(map(keras.to_tensor, plan.inputs())), Step([], [])

        def run(tensors: list[Any]) -> tuple[list[Any], Any]:
            watched = dict(zip(plan.watched, tensors[count:], strict=True))
            with self._running(plan, tensors[:count], self._current_state()) as recorder:
                outputs = self._forward([watched.get(i, x) for i, x in enumerate(fed)])
                loss, state = self._sum(self._losses()), self._current_state()
            result.draws = recorder.draws
            weighted = [
                keras.cast(y, np.dtype("float32")) * keras.to_tensor(plan.cotangent(i, y.shape))
                for i, y in enumerate(outputs)
                if dtypes.is_float(y.dtype)
            ]
            return [self._sum(weighted), loss], (outputs, loss, state)

        at = [*weights, *(fed[index] for index in plan.watched)]
        if plan.backward:
            (of_outputs, of_loss), (outputs, loss, state) = gradients.of(keras.back_end(), run, at)
            result.gradients = self._arrays(self._trained, of_outputs)
            result.input_gradients = self._arrays(plan.watched, of_outputs[count:])
            result.loss_gradients = self._arrays(self._trained, of_loss)
        else:
            outputs, loss, state = run(at)[1]
        result.outputs = [np.asarray(keras.to_numpy(y)) for y in outputs]
        result.loss = 0.0 if loss is None else float(keras.to_numpy(loss))
        return result, state

    def _losses(self) -> list[Any]:
        """The losses of this step. Keras 2 also lists stale symbolic ones."""
        return [x for x in self._model.losses if not self._keras.is_2 or hasattr(x, "numpy")]

    def _arrays(self, keys: Any, tensors: list[Any]) -> dict[Any, np.ndarray]:
        pairs = zip(keys, tensors, strict=False)
        return {key: np.asarray(self._keras.to_numpy(x)) for key, x in pairs if x is not None}

    def _sum(self, tensors: Sequence[Any]) -> Any:
        keras = self._keras
        total = keras.ops.reduce_sum if keras.is_2 else keras.ops.sum
        terms = [total(keras.cast(x, np.dtype("float32"))) for x in tensors]
        return sum(terms[1:], terms[0]) if terms else None

    def _current_state(self) -> list[Any]:
        return [x.read_value() if self._keras.is_2 else x.value for x in self._state.values()]

    @contextlib.contextmanager
    def _holding(self, plan: Plan) -> Iterator[list[Any]]:
        """Yield the weights to differentiate. Keras 2 needs them in its own variables."""
        keras, variables = self._keras, list(self._trained.values())
        held = [x.read_value() if keras.is_2 else x.value for x in variables]
        moved = (plan.jittered(np.asarray(keras.to_numpy(x)), i) for i, x in enumerate(held))
        weights = list(map(keras.to_tensor, moved)) if plan.jitter else held
        if not keras.is_2:
            yield weights
            return
        with isolation.variables_unchanged(keras, self._model), contextlib.ExitStack() as stack:
            for variable, old, new in zip(variables, held, weights, strict=True):
                if new is not old:
                    stack.callback(variable.assign, old)
                    variable.assign(new)
            yield variables

    @contextlib.contextmanager
    def _running(self, plan: Plan, weights: list[Any], state: list[Any]) -> Iterator[Recorder]:
        keras = self._keras
        recorder = Recorder(self._owners, plan.levels)
        with contextlib.ExitStack() as stack:
            stack.enter_context(FixedDraws(keras, recorder).active())
            stack.enter_context(self._switches.off(recorder))
            if not keras.is_2:
                variables = [*self._trained.values(), *self._state.values()]
                held = list(zip(variables, [*weights, *state], strict=True))
                stack.enter_context(keras.module.StatelessScope(held, collect_losses=True))
            yield recorder

    def _constrained(self, factor: float, offset: float) -> Arrays:
        keras, moves = self._keras, {}
        with self._switches.off():
            for name, variable in self._trained.items():
                if variable.constraint is not None:
                    own = np.asarray(keras.to_numpy(variable))
                    probe = np.asarray(own * factor + offset, own.dtype)
                    moved = keras.to_numpy(variable.constraint(keras.to_tensor(probe)))
                    moves[name] = moved - probe
        return moves

    @contextlib.contextmanager
    def _eager(self) -> Iterator[None]:
        """Run eagerly, since a user's `tf.function` would cache the fixed random numbers."""
        with contextlib.ExitStack() as stack:
            if self._keras.back_end() == "tensorflow":
                config = sys.modules["tensorflow"].config
                stack.callback(config.run_functions_eagerly, config.functions_run_eagerly())
                config.run_functions_eagerly(True)
            yield

    @contextlib.contextmanager
    def _with_variance(self, plan: Plan) -> Iterator[None]:
        """Turn off Bessel's correction in Keras 2's fused BatchNorm, if asked."""
        with contextlib.ExitStack() as stack:
            for _, layer in self._switches.layers:
                if plan.biased_variance and internals.BESSEL_CORRECTION in vars(layer):
                    stack.enter_context(replaced(layer, internals.BESSEL_CORRECTION, False))
            yield
