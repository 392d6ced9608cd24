"""A PyTorch module that is to be given weights. All work is done on copies of it."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import safetensors.torch
import torch
from torch import nn
from torch.utils import _pytree as pytree

from irconv.core import dtypes
from irconv.core.errors import UsageError
from irconv.core.host import silence
from irconv.core.interfaces.receiver import (
    Arrays,
    DoesNotRun,
    Factory,
    Receiver,
    input_flags,
    pair_names,
)
from irconv.core.interfaces.source import Reading
from irconv.core.ports import Port
from irconv.core.wording import listed
from irconv.frontends.pytorch import calls
from irconv.frontends.pytorch.failures import cause, refusing
from irconv.frontends.pytorch.loading import modules
from irconv.frontends.pytorch.ports import nesting, trials
from irconv.frontends.pytorch.ports.outputs import Outputs
from irconv.frontends.pytorch.tensors import array, from_array
from irconv.frontends.pytorch.transfer import weight_norm

_SAFETENSORS = ".safetensors"
_STATISTICS = ("running_mean", "running_var")


class TorchReceiver(Receiver):
    """The module of `transfer --into`. Weight normalisation is removed while it is matched."""

    framework, channels_last = "torch", False

    def __init__(self, model: Any, make: Factory) -> None:
        self._given, self._make = model, make
        self._own = modules.private_copy(model).eval()
        self._module = self._own
        self._fix: dict[str, Any] = {}
        self._output_names: Sequence[str] = ()
        if normalised := [item.key for item in weight_norm.find(self._own)]:
            self._module = weight_norm.remove(modules.private_copy(self._own))
            self.notes = [
                "These have weight normalisation, so each is stored as its length and its "
                f"direction: {listed(normalised)}."
            ]

    def check_file(self, path: Path) -> None:
        if path.suffix.lower() in (".h5", ".hdf5", ".keras", ".onnx", ".py"):
            raise UsageError(
                f"--output {path}: a PyTorch module's weights go in a .pt or {_SAFETENSORS} file."
            )

    def expect_outputs(self, names: Sequence[str]) -> None:
        self._output_names = names

    def expect_fixed(self, fix: Mapping[str, Any]) -> None:
        takes = calls.signature_of(self._module).parameters
        self._fix = {name: x for name, x in fix.items() if name.partition(".")[0] in takes}

    def inputs(self, wanted: Sequence[Port]) -> list[Port]:
        parameters = calls.signature_of(self._module).parameters.values()
        own = [item for item in parameters if item.kind <= item.POSITIONAL_OR_KEYWORD]
        own = [item for item in own if item.name not in self._fix]
        names = [item.name for item in own]
        needed = [item.name for item in own if item.default is item.empty]
        if any(item.kind is inspect.Parameter.VAR_POSITIONAL for item in parameters):
            names += [f"input_{index}" for index in range(len(names), len(wanted))]
        paths = [port.name for port in wanted]
        is_nested = nesting.are_paths_into(paths, names, needed)
        if (paired := paths if is_nested else pair_names(wanted, names, needed)) is None:
            raise UsageError(
                f"forward({', '.join(names)}) cannot take the source's inputs: "
                f"{', '.join(port.name for port in wanted)}.\nGive forward one parameter for "
                "each, or choose the source's with --input and --fix."
            )
        return [
            dataclasses.replace(port, name=name, shape=None, dtype=self._dtype(port.dtype))
            for port, name in zip(wanted, paired, strict=True)
        ]

    def _dtype(self, given: str) -> str:
        if not dtypes.is_float(given):
            return "int64" if given == "int32" else given
        own = (item.dtype for item in self._module.parameters() if item.is_floating_point())
        return str(next(own, torch.float32)).removeprefix("torch.")

    def try_out(self, feed: Arrays) -> None:
        self._call = self._settled(Reading(inputs=input_flags(feed), fix=self._fix, data=feed))
        if isinstance(result := _run(self._module, self._call, feed), DoesNotRun):
            raise result

    def _settled(self, reading: Reading) -> calls.Call:
        """Outputs are taken by the source's names if the result has them all, else in order."""
        with silence.this_thread(), contextlib.suppress(UsageError):  # `_run` tells the cause
            named = dataclasses.replace(reading, output_tensors=self._output_names)
            call = trials.settle(self._module, named).call
            return dataclasses.replace(call, outputs=Outputs()) if call.outputs.keeps_all else call
        return calls.plan(self._module, reading)

    def weights(self) -> dict[str, np.ndarray]:
        return {name: array(item).copy() for name, item in _floats(self._module).items()}

    def parameters(self) -> set[str]:
        trained = dict(self._module.named_parameters(remove_duplicate=False))
        return {
            name for name in _floats(self._module) if name in trained or name.endswith(_STATISTICS)
        }

    def lower(self, weights: Arrays, feed: Arrays) -> ir.Model:
        module = _filled(modules.private_copy(self._module).float(), weights)
        wide = {n: x.astype(np.float32) if dtypes.is_float(x.dtype) else x for n, x in feed.items()}
        with silence.this_thread():
            from irconv.frontends.pytorch import importer

            paths = self._call.outputs.paths
            reading = Reading(
                inputs=input_flags(wide), output_tensors=paths, fix=self._fix, data=wide
            )
            return importer.import_model(module, reading).with_fixed_inputs()

    def save(self, weights: Arrays, path: Path) -> None:
        state = self._state(weights)
        if path.suffix.lower() != _SAFETENSORS:
            with path.open("wb") as file:  # given a name, PyTorch reports no OSError
                return torch.save(state, file)
        with refusing("The module's state cannot be stored as safetensors", "Write a .pt file."):
            # The format holds no shared tensors, and `load_state_dict` wants every key.
            own = {name: item.clone().contiguous() for name, item in state.items()}
            contents = safetensors.torch.save(own)
        path.write_bytes(contents)

    def _state(self, weights: Arrays) -> dict[str, Any]:
        """The state dict of the user's module, with these weights."""
        state = _filled(modules.private_copy(self._module), weights).state_dict()
        if self._own is self._module:
            return state
        return _normalised(modules.private_copy(self._own), state)

    def run_saved(self, path: Path, feeds: Sequence[Arrays]) -> list[list[np.ndarray] | DoesNotRun]:
        fresh = self._reloaded(path)
        return [_run(fresh, self._call, feed) for feed in feeds]

    def _reloaded(self, path: Path) -> nn.Module:
        fresh = modules.private_copy(self._make()).eval()  # type: ignore[arg-type]
        _load(fresh, path)
        return fresh

    def adopt(self, path: Path) -> None:
        _load(modules.unwrapped(self._given), path)

    def usage(self, path: Path) -> str:
        read = (
            "safetensors.torch.load_file" if path.suffix.lower() == _SAFETENSORS else "torch.load"
        )
        owner = "model.module" if isinstance(self._given, nn.DataParallel) else "model"
        return f"{owner}.load_state_dict({read}({str(path)!r}))"


def _floats(module: nn.Module) -> dict[str, torch.Tensor]:
    firsts: dict[object, tuple[str, torch.Tensor]] = {}
    for name, item in module.state_dict(keep_vars=True).items():
        is_made = torch.is_tensor(item) and not nn.parameter.is_lazy(item)
        if is_made and item.is_floating_point() and item.numel():
            firsts.setdefault(id(item), (name, item))
    return dict(firsts.values())


def _filled(module: nn.Module, weights: Arrays) -> nn.Module:
    with torch.no_grad():
        for name, item in _floats(module).items():
            item.copy_(from_array(weights[name]))
    return module


def _normalised(module: nn.Module, plain: dict[str, Any]) -> dict[str, Any]:
    """Convert the state dict `plain` to that of `module`, which has weight normalisation."""
    module.load_state_dict(plain, strict=False)
    with torch.no_grad():
        for item in weight_norm.find(module):
            item.assign(plain[item.key])
    return module.state_dict()


def _load(module: nn.Module, path: Path) -> None:
    with refusing("The written file does not load into a fresh instance of the model"):
        if path.suffix.lower() == _SAFETENSORS:
            module.load_state_dict(safetensors.torch.load_file(path))
        else:
            module.load_state_dict(torch.load(path, weights_only=True))


def _run(module: nn.Module, call: calls.Call, feed: Arrays) -> list[np.ndarray] | DoesNotRun:
    try:
        with silence.this_thread():
            results = call.apply(
                module, call.fixed | {name: from_array(x) for name, x in feed.items()}
            )
    except Exception as error:
        return DoesNotRun(_place(module, error) + cause(error))
    return [array(item) for item in pytree.tree_leaves(results) if torch.is_tensor(item)]


def _place(module: nn.Module, error: Exception) -> str:
    """Name the innermost submodule that was running, as the start of a message."""
    names = {id(part): name for name, part in module.named_modules()}
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    found = [name for owner in owners if (name := names.get(id(owner)))]
    return f"in {found[-1]}, " if found else ""
