"""A PyTorch model behind the interface of a front end. PyTorch is imported on first use."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from irconv.core.errors import InapplicableOption, SourceError
from irconv.core.host import silence, user_code
from irconv.core.interfaces.source import Reading, Source
from irconv.core.interfaces.trainee import Trainee
from irconv.core.training import Dropped
from irconv.frontends.pytorch.loading import shards
from irconv.frontends.pytorch.loading.formats import Format

if TYPE_CHECKING:
    from irconv.frontends.pytorch.importer import ImportedModel
    from irconv.frontends.pytorch.loading.modules import Runnable


class TorchSource(Source):
    """What the forms of a PyTorch model share. Each of them says how it is loaded."""

    framework = "torch"

    def __init__(self, title: str, files: list[Path], reading: Reading) -> None:
        self.weight_files = shards.files(reading.weights) if reading.weights else []
        self.title, self.files, self._reading = title, files, reading

    @abc.abstractmethod
    def _load(self) -> Runnable:
        """Return a private copy of the model, on the CPU."""

    @functools.cached_property
    def _runnable(self) -> Runnable:
        made = self._load()
        if self._reading.precision is not None:
            from irconv.frontends.pytorch.loading import widening

            widening.widen(made, self._reading.precision)
        return made

    def lower(self) -> ir.Model:
        with silence.this_thread(), self._autograd():
            self._imported = self._import()
        from irconv.frontends.pytorch.loading import saved_files

        self.notes = [*self._imported.notes, *saved_files.notes_of(self._runnable)]
        return self._imported.model

    def _import(self) -> ImportedModel:
        runnable = self._runnable  # first, as the exporter takes seconds to import
        from irconv.frontends.pytorch import importer

        return importer.import_model(runnable, self._reading)

    def float_dtype(self) -> str | None:
        with silence.this_thread(), self._autograd():
            runnable = self._runnable
        from irconv.frontends.pytorch.loading import widening

        return widening.main_dtype(runnable)

    def _autograd(self) -> contextlib.AbstractContextManager[None]:
        """Leave inference mode for a trainable build, as gradients cannot be traced in it."""
        import torch

        return torch.inference_mode(False) if self._reading.training else contextlib.nullcontext()

    def run(
        self, feed: Mapping[str, np.ndarray], outputs: Sequence[str]
    ) -> list[np.ndarray] | None:
        with silence.this_thread():
            return self._imported.run(feed, outputs)

    def trainee(
        self, inputs: Sequence[str], outputs: Sequence[str], dropped: Sequence[Dropped]
    ) -> Trainee:
        from irconv.frontends.pytorch.verification import trainee

        with silence.this_thread():
            ports = inputs, outputs
            return trainee.of_source(self._runnable, self._imported, ports, dropped)

    def weights(self) -> dict[str, np.ndarray]:
        from irconv.frontends.pytorch.loading import saved_files

        with silence.this_thread():
            return saved_files.arrays(saved_files.all_tensors(self._runnable, Path(self.title)))


class TorchClass(TorchSource):
    """A class or a factory, given as `net.py:Net` or `package.module:factory`."""

    def __init__(self, place: Path | str, name: str, reading: Reading) -> None:
        super().__init__(name.rpartition(".")[2], [], reading)
        self._place, self._name = place, name
        if isinstance(place, Path):
            self.title, self.files = place.name, [place]

    def _load(self) -> Runnable:
        from irconv.frontends.pytorch.loading import modules

        return modules.construct(self._code, self._name, self._reading)

    def _code(self) -> ModuleType:
        if isinstance(self._place, Path):
            return user_code.import_file(self._place)
        code = user_code.import_module(self._place)
        self.files += [Path(code.__file__)] if code.__file__ else []
        return code


class TorchObject(TorchSource):
    """A live module or exported program."""

    def __init__(self, live: Any, reading: Reading) -> None:
        super().__init__(type(live).__name__, [], reading)
        self._live = live

    def _load(self) -> Runnable:
        import torch

        from irconv.frontends.pytorch.loading import modules

        if isinstance(made := self._live, torch.nn.Module):
            made = modules.private_copy(made, self._reading.training)
        return _with_weights(made, self._reading)


class TorchFile(TorchSource):
    """A file with TorchScript, an exported program, a pickled module or only weights."""

    def __init__(self, path: Path, form: Format, reading: Reading) -> None:
        super().__init__(path.name, [path], reading)
        self._path, self._form = path, form

    @functools.cached_property
    def _saved(self) -> Any:
        from irconv.frontends.pytorch.loading import saved_files

        return saved_files.load(self._path, self._form, self._reading.trust)

    def _load(self) -> Runnable:
        from irconv.frontends.pytorch.loading import saved_files

        if self._form is Format.PROGRAM:
            return _with_weights(self._saved, self._reading)
        if (module := saved_files.find_module(self._saved)) is not None:
            return _with_weights(module, self._reading)
        saved_files.all_tensors(self._saved, self._path)
        if self._path.with_name("config.json").is_file():
            raise SourceError(
                f"{self._path} holds weights, but no model. If it is from Hugging Face, give its "
                f"folder, {self._path.parent}. Otherwise give net.py:Net with --weights."
            )
        raise SourceError(
            f"{self._path} holds weights, but no model. Give the class that they belong to:\n"
            f"  irconv build net.py:Net --weights {self._path} --input NAME:SHAPE"
        )

    def weights(self) -> dict[str, np.ndarray]:
        from irconv.frontends.pytorch.loading import saved_files

        if self._reading.weights is not None:
            return super().weights()
        with silence.this_thread():
            return saved_files.arrays(saved_files.all_tensors(self._saved, self._path))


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
