"""A `transformers` model that is to be given weights, live or as a folder."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from irconv.core.host import silence
from irconv.core.interfaces.receiver import Arrays, Factory
from irconv.core.interfaces.source import Reading
from irconv.frontends.pytorch.huggingface import folders, loading, outputs
from irconv.frontends.pytorch.loading.checkpoints import are_equal
from irconv.frontends.pytorch.ports.outputs import find, leaves
from irconv.frontends.pytorch.transfer.receiver import TorchReceiver

_STATE_FILES = (".bin", ".pt", ".pth", ".safetensors")
_SETTINGS_FILES = (".jinja", ".json", ".model", ".py", ".tiktoken", ".txt")


class HubReceiver(TorchReceiver):
    """Runs the model without its cache, for only those outputs that the source has."""

    def expect_outputs(self, names: Sequence[str]) -> None:
        super().expect_outputs(names)
        self._prepare(self._module)

    def _prepare(self, module: nn.Module) -> None:
        names = self._output_names
        loading.use_plain_attention(module)
        outputs.drop_caches(module, names)

        def first_unless_named(module: nn.Module, inputs: Any, result: Any) -> Any:
            if all(torch.is_tensor(find(result, name)) for name in names):
                return result
            return tuple(x for _, x in leaves(result) if torch.is_tensor(x))[: len(names)]

        module.register_forward_hook(first_unless_named)

    def _reloaded(self, path: Path) -> nn.Module:
        self._prepare(module := self._read(path))
        return module

    def _read(self, path: Path) -> nn.Module:
        return super()._reloaded(path)


class FolderReceiver(HubReceiver):
    """Writes a new folder like the given one, unless the output has the name of a state dict."""

    def __init__(self, folder: folders.Folder, reading: Reading) -> None:
        self._folder, self._reading = folder, reading
        self.files = folder.files()
        loaded = _load(folder, reading)
        self._missing = loaded.missing
        self.files += loading.code_files(folder, loaded.model)
        make: Factory = lambda: _load(folder, reading).model  # noqa: E731
        super().__init__(loaded.model, make)

    def writes_folder(self, path: Path) -> bool:
        return path.suffix.lower() not in _STATE_FILES

    def save(self, weights: Arrays, path: Path) -> None:
        if not self.writes_folder(path):
            return super().save(weights, path)
        model: Any = self._make()
        model.load_state_dict(self._state(weights))
        # What neither the folder nor the source has is still random, so it stays missing.
        state, before = model.state_dict(), self._own.state_dict()
        unset = [
            key for key in self._missing if key in state and are_equal(state[key], before[key])
        ]
        with silence.this_thread():
            model.save_pretrained(
                path, state_dict={k: x for k, x in state.items() if k not in unset}
            )
        self._copy_settings(path)

    def _copy_settings(self, path: Path) -> None:
        """Copy the tokenizer, the processors and the modules of sentence-transformers."""
        for item in self._folder.path.iterdir():
            is_setting = item.suffix in _SETTINGS_FILES and not item.name.endswith(".index.json")
            if is_setting and item.is_file() and not (path / item.name).exists():
                shutil.copyfile(item, path / item.name)
        for module in self._folder.later_modules().values():
            for item in filter(Path.is_file, module.glob("*")):
                copy = path / item.relative_to(self._folder.path)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(item, copy)

    def _read(self, path: Path) -> nn.Module:
        if (written := folders.find(path)) is None:
            return super()._read(path)
        return _load(written, self._reading).model

    def usage(self, path: Path) -> str:
        if not self.writes_folder(path):
            return super().usage(path)
        return f"{type(self._given).__name__}.from_pretrained({str(path)!r})"


def _load(folder: folders.Folder, reading: Reading) -> loading.Loaded:
    with silence.this_thread():
        return loading.load(folder, reading)
