"""Runs one training step of a PyTorch module, which may be a source or a built one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from irconv.core.host import silence
from irconv.core.interfaces.trainee import NoTraining, Plan, Recorder, Step, Trainee, Weight
from irconv.core.training import Dropped
from irconv.frontends.pytorch import eager
from irconv.frontends.pytorch.calls import class_name
from irconv.frontends.pytorch.loading import modules
from irconv.frontends.pytorch.tensors import array, from_array
from irconv.frontends.pytorch.verification.fixed_draws import FixedDraws
from irconv.frontends.pytorch.verification.switches import Switches

if TYPE_CHECKING:
    from irconv.frontends.pytorch.importer import ImportedModel

Forward = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


def of_source(
    runnable: modules.Runnable,
    imported: ImportedModel,
    ports: tuple[Sequence[str], Sequence[str]],
    dropped: Sequence[Dropped],
) -> Trainee:
    """A trainee for a copy of the source. `ports` names the inputs and the outputs to use."""
    if imported.modes is None or not isinstance(runnable, nn.Module):
        raise NoTraining("the source was captured in one mode, and does not say how it trains")
    with torch.inference_mode(False):
        module = modules.private_copy(runnable)
    call, inputs = imported.call, ports[0]
    assert call is not None
    places, count = imported.output_indices(ports[1])

    def forward(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        fixed = {name: x.clone() for name, x in call.fixed.items()}
        placed, named = call.arguments(fixed | dict(zip(inputs, tensors, strict=True)))
        results = eager.output_tensors(call.outputs.select(module(*placed, **named)), count)
        return [results[place] for place in places] if len(results) == count else results

    return TorchTrainee(module, forward, Switches(module, imported.modes, dropped))


class TorchTrainee(Trainee):
    """Runs forward and backward with fixed random numbers, and then restores the module."""

    framework = "torch"

    def __init__(
        self, module: nn.Module, forward: Forward | None = None, switches: Switches | None = None
    ) -> None:
        """The module is put in training mode, so it must be a private copy."""
        self._module, self._forward = module, forward or self._call
        self._switches = switches or Switches(module, None, ())
        self._owners = {id(part): path for path, part in module.named_modules()}
        self._owners[id(module)] = class_name(module)

    def _call(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        results = self._module(*inputs)
        return results if isinstance(results, tuple) else [results]

    def weights(self) -> dict[str, Weight]:
        found: dict[int, Weight] = {}
        named = {}
        for tensors, may_train in (
            (self._module.named_parameters(remove_duplicate=False), True),
            (self._module.named_buffers(remove_duplicate=False), False),
        ):
            for name, x in tensors:
                weight = Weight(name, tuple(x.shape), may_train and x.requires_grad)
                named[name] = found.setdefault(id(x), weight)
        return named

    def padding_ids(self) -> list[int]:
        ids = (getattr(part, "padding_idx", None) for part in self._module.modules())
        return sorted({index for index in ids if isinstance(index, int)})

    def unswitched(self) -> list[str]:
        return self._switches.doubtful

    def step(self, plan: Plan) -> Step:
        trained = {name: x for name, x in self._module.named_parameters() if x.requires_grad}
        with (
            silence.this_thread(),
            eager.restoring_all_rngs(),
            torch.inference_mode(False),
            self._restored(trained),
        ):
            for index, weight in enumerate(trained.values() if plan.jitter else ()):
                weight.data = from_array(plan.jittered(array(weight), index))
            before = {name: array(x).copy() for name, x in self._module.named_buffers()}
            result = self._first(plan, trained)
            for feed in plan.feeds[1:]:
                with self._fixed(plan), torch.no_grad():
                    self._forward([from_array(x) for x in feed])
            for name, buffer in self._module.named_buffers():
                if name in before and not np.array_equal(before[name], now := array(buffer)):
                    result.updates[name] = before[name], now.copy()
        return result

    def _first(self, plan: Plan, trained: dict[str, nn.Parameter]) -> Step:
        inputs = list(map(from_array, plan.inputs()))
        watched = {index: inputs[index].requires_grad_() for index in plan.watched}
        for weight in trained.values():
            weight.retain_grad()  # a copied script's weights are not leaves
        with self._fixed(plan) as recorder:
            outputs = self._forward([x.clone() for x in inputs])  # it may write to them
        result = Step([array(y).copy() for y in outputs], recorder.draws)
        ends = {i: y for i, y in enumerate(outputs) if y.requires_grad and y.is_floating_point()}
        if plan.backward and ends:
            seeds = [from_array(plan.cotangent(i, y.shape)).to(y.dtype) for i, y in ends.items()]
            with self._fixed(plan):  # a checkpoint runs its part again
                torch.autograd.backward(list(ends.values()), seeds)
            result.gradients = {k: _dense(x.grad) for k, x in trained.items() if x.grad is not None}
            result.input_gradients = {
                i: _dense(x.grad) for i, x in watched.items() if x.grad is not None
            }
        return result

    @contextlib.contextmanager
    def _fixed(self, plan: Plan) -> Iterator[Recorder]:
        recorder = Recorder(self._owners, plan.levels)
        with (
            eager.without_fast_path(),
            torch.set_grad_enabled(plan.backward),
            torch.jit.optimized_execution(False),
            self._switches.off(recorder),
            FixedDraws(recorder, plan.biased_variance),
        ):
            yield recorder

    @contextlib.contextmanager
    def _restored(self, trained: dict[str, nn.Parameter]) -> Iterator[None]:
        snapshot, held = eager.Snapshot(self._module), [(x, x.data) for x in trained.values()]
        try:
            yield
        finally:
            snapshot.restore()
            for weight, contents in held:
                weight.data, weight.grad = contents, None


def _dense(gradient: torch.Tensor) -> np.ndarray:
    return array(gradient.to_dense())
