"""The `torchscript` target: the `torch` target's module, scripted."""

from __future__ import annotations

import dataclasses
import importlib.util
import shutil
import sys
import tempfile
import uuid
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from irconv.backends.runners import model_file
from irconv.backends.runners.pytorch import runner
from irconv.backends.torch.target import WEIGHTS, TorchTarget
from irconv.core.errors import UnsupportedError
from irconv.core.host import silence
from irconv.core.interfaces.target import Emitted, Place, RunMode, Runner

FILE = "model.pt"


class TorchScriptTarget(TorchTarget):
    """Writes the `torch` target's files to a scratch folder, and scripts the module."""

    name = "torchscript"
    build_modules = ("torch",)
    lists_cache = False  # a script takes a fixed number of arguments

    def emit(self, model: ir.Model, folder: Path, title: str) -> Emitted:
        """Script the module, or refuse. Tracing instead could freeze a size or a branch."""
        import torch

        with tempfile.TemporaryDirectory(dir=folder) as name:
            scratch = Path(name)
            emitted = super().emit(model, scratch, title)
            with silence.this_thread():
                scripted = _script(scratch / model_file.FILE)
                # Given a name, PyTorch reports no OSError.
                with (scratch / FILE).open("wb") as file:
                    torch.jit.save(scripted, file)
            (scratch / WEIGHTS).unlink()  # to make room for the copy
            _copy_without_debug_records(scratch / FILE, folder / FILE)
        return dataclasses.replace(emitted, tensors={})

    def load(
        self,
        folder: Path,
        inputs: Sequence[str],
        outputs: Sequence[str],
        inner: Mapping[str, Place],
    ) -> Runner:
        import torch

        with silence.this_thread():
            return runner(torch.jit.load(folder / FILE), {})

    def run_modes(self) -> Sequence[RunMode]:
        return ()

    def generation(self) -> RunMode | None:
        return None  # only forward is scripted

    def load_to_train(self, folder: Path) -> tuple[Any, dict[str, Any]]:
        import torch

        with silence.this_thread():
            return torch.jit.load(folder / FILE), {}

    def usage(self, folder: Path, emitted: Emitted) -> str:
        return f"net = torch.jit.load({str(folder / FILE)!r})"


def _script(path: Path) -> Any:
    """Load `model.py` with its weights, and compile it."""
    import torch

    # The compiler reads the source through the module, and caches classes by their names.
    name = f"model_{uuid.uuid4().hex[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        with torch.device("cpu"), _plain_tensors():
            net = module.load()
        try:
            return torch.jit.script(net)
        except (RuntimeError, torch.jit.frontend.FrontendError) as error:
            cause = str(error).strip().splitlines()[0]
            raise UnsupportedError(
                f"TorchScript cannot compile the model: {cause}\nThe torch target takes it."
            ) from error
    finally:
        del sys.modules[name]


def _plain_tensors() -> Any:
    """A thread-local mode in which new layers are float32 and draw no random numbers."""
    import torch

    init = torch.nn.init
    draws = {init.kaiming_uniform_, init.normal_, init.uniform_}
    factories = {torch.empty, torch.ones, torch.tensor, torch.zeros}

    class PlainTensors(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            if function in draws:
                return args[0] if args else kwargs["tensor"]
            function = torch.zeros if function is torch.randn else function
            result = function(*args, **kwargs)
            # The source leaves float32 unsaid, and the caller may have set another default.
            if function in factories and not kwargs.get("dtype") and result.is_floating_point():
                return function(*args, **kwargs | {"dtype": torch.float32})
            return result

    return PlainTensors()


def _copy_without_debug_records(source: Path, destination: Path) -> None:
    """Debug records leak the path and the text of every Python file that was compiled."""
    with zipfile.ZipFile(source) as archive, zipfile.ZipFile(destination, "w") as copy:
        for entry in archive.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                kept = zipfile.ZipInfo(entry.filename)
                kept.compress_type, kept.file_size = entry.compress_type, entry.file_size
                with archive.open(entry) as reader, copy.open(kept, "w") as writer:
                    shutil.copyfileobj(reader, writer)


TARGET = TorchScriptTarget()
