"""A PyTorch model behind the interface of a front end. PyTorch is imported on first use."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from irconv.core.errors import InapplicableOption, SourceError
from irconv.core.host import user_code
from irconv.core.interfaces.source import Reading, Source
from irconv.core.interfaces.trainee import Trainee
from irconv.core.training import Dropped
from irconv.frontends.pytorch.failures import quietly
from irconv.frontends.pytorch.loading.formats import Form

if TYPE_CHECKING:
    from irconv.frontends.pytorch.loading.modules import Runnable


class _TorchSource(Source):
    framework = "torch"

    def __init__(self, title: str, files: list[Path], reading: Reading) -> None:
        self.title, self.files, self._reading = title, files, reading

    @abc.abstractmethod
    def _load(self) -> Runnable:
        """A model on the CPU that nobody else holds."""

    @functools.cached_property
    def _runnable(self) -> Runnable:
        return self._load()

    def lower(self) -> ir.Model:
        with quietly(), self._autograd():
            runnable = self._runnable  # first, as the exporter takes seconds to import
            from irconv.frontends.pytorch import importer
            from irconv.frontends.pytorch.loading import saved_files

            self._exported = importer.import_model(runnable, self._reading)
        self.notes = [*self._exported.notes, *saved_files.notes_of(runnable)]
        return self._exported.model

    def _autograd(self) -> contextlib.AbstractContextManager[None]:
        """Gradients cannot be traced in inference mode, which the caller may be in."""
        import torch

        return torch.inference_mode(False) if self._reading.training else contextlib.nullcontext()

    def run(
        self, feed: Mapping[str, np.ndarray], outputs: Sequence[str]
    ) -> list[np.ndarray] | None:
        with quietly():
            return self._exported.run(feed, outputs)

    def trainee(
        self, inputs: Sequence[str], outputs: Sequence[str], dropped: Sequence[Dropped]
    ) -> Trainee:
        from irconv.frontends.pytorch.verification import trainee

        with quietly():
            ports = inputs, outputs
            return trainee.of_source(self._runnable, self._exported, self._reading, ports, dropped)

    def weights(self) -> dict[str, np.ndarray]:
        from irconv.frontends.pytorch.loading import saved_files

        with quietly():
            return saved_files.arrays(saved_files.state_in(self._runnable, Path(self.title)))


class TorchClass(_TorchSource):
    def __init__(self, place: Path | str, name: str, reading: Reading) -> None:
        super().__init__(name.rpartition(".")[2], [], reading)
        self._place, self._name = place, name
        if isinstance(place, Path):
            self.title, self.files = place.name, [place]

    def _load(self) -> Runnable:
        from irconv.frontends.pytorch.loading import modules

        if isinstance(self._place, Path):
            code = user_code.import_file(self._place)
        else:
            code = user_code.import_module(self._place)
            self.files += [Path(code.__file__)] if code.__file__ else []
        return modules.construct(code, self._name, self._reading)


class TorchObject(_TorchSource):
    def __init__(self, live: Any, reading: Reading) -> None:
        super().__init__(type(live).__name__, [], reading)
        self._live = live

    def _load(self) -> Runnable:
        import torch

        from irconv.frontends.pytorch.loading import modules

        is_module = isinstance(self._live, torch.nn.Module)
        return _with_weights(
            modules.private_copy(self._live, self._reading.training) if is_module else self._live,
            self._reading,
        )


class TorchFile(_TorchSource):
    def __init__(self, path: Path, form: Form, reading: Reading) -> None:
        super().__init__(path.name, [path], reading)
        self._path, self._form = path, form

    @functools.cached_property
    def _saved(self) -> Any:
        from irconv.frontends.pytorch.loading import saved_files

        return saved_files.load(self._path, self._form, self._reading.trust)

    def _load(self) -> Runnable:
        from irconv.frontends.pytorch.loading import modules, saved_files

        if self._form is Form.PROGRAM:
            return _with_weights(self._saved, self._reading)
        if (module := saved_files.module_in(self._saved)) is not None:
            return _with_weights(modules.unwrapped(module), self._reading)
        saved_files.state_in(self._saved, self._path)
        raise SourceError(
            f"{self._path} holds weights, but no model. Give the class that they belong to:\n"
            f"  irconv build net.py:Net --weights {self._path} --input NAME:SHAPE"
        )

    def weights(self) -> dict[str, np.ndarray]:
        from irconv.frontends.pytorch.loading import saved_files

        if self._reading.weights is not None:
            return super().weights()
        with quietly():
            return saved_files.arrays(saved_files.state_in(self._saved, self._path))


def _with_weights(made: Runnable, reading: Reading) -> Runnable:
    import torch

    from irconv.frontends.pytorch.loading import saved_files

    if reading.arguments:
        raise InapplicableOption(
            "--argument is for a class or a factory, given as net.py:Net.", option="arguments"
        )
    if reading.weights is not None:
        if not isinstance(made, torch.nn.Module):
            raise InapplicableOption(
                "--weights: a torch.export program keeps its own weights.", option="weights"
            )
        saved_files.fill(made, reading.weights, reading.trust)
    return made
