"""The `torchscript` target: the `torch` target's module, scripted."""

from __future__ import annotations

import dataclasses
import importlib.util
import sys
import tempfile
import uuid
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from irconv.backends.printer import source_file
from irconv.backends.torch.target import TorchTarget, runner
from irconv.core.errors import UnsupportedError
from irconv.core.target import Emitted, Place, Runner

FILE = "model.pt"


class TorchScriptTarget(TorchTarget):
    name = "torchscript"
    runs_on_gpu = False
    build_modules = ("torch",)

    def emit(self, model: ir.Model, folder: Path, title: str) -> Emitted:
        """A trace could freeze a size or a branch, so what does not script is refused."""
        import torch

        with (
            tempfile.TemporaryDirectory(dir=folder) as scratch,
            warnings.catch_warnings(action="ignore"),
        ):
            emitted = super().emit(model, Path(scratch), title)
            # The compiler reads the source through the module, and caches classes by their names.
            name = f"model_{uuid.uuid4().hex[:8]}"
            spec = importlib.util.spec_from_file_location(name, Path(scratch, source_file.FILE))
            assert spec is not None and spec.loader is not None
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(module)
                net = module.load()
                try:
                    scripted = torch.jit.script(net)
                except (RuntimeError, torch.jit.frontend.FrontendError) as error:
                    cause = str(error).strip().splitlines()[0]
                    raise UnsupportedError(
                        f"TorchScript cannot compile the model: {cause}\nThe torch target takes it."
                    ) from error
            finally:
                del sys.modules[name]
            with (folder / FILE).open("wb") as file:  # given a name, PyTorch reports no OSError
                torch.jit.save(scripted, file)
        return dataclasses.replace(emitted, tensors={})

    def load(
        self,
        folder: Path,
        inputs: Sequence[str],
        outputs: Sequence[str],
        inner: Mapping[str, Place],
    ) -> Runner:
        import torch

        with warnings.catch_warnings(action="ignore"):
            return runner(torch.jit.load(folder / FILE), {})

    def usage(self, folder: Path, emitted: Emitted) -> str:
        return f"net = torch.jit.load({str(folder / FILE)!r})"


TARGET = TorchScriptTarget()
