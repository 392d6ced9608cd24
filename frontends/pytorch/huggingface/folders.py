"""Recognises a Hugging Face folder and lists its files, without importing a framework."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from irconv.core.errors import SourceError
from irconv.core.wording import listed
from irconv.frontends import signatures
from irconv.frontends.pytorch.loading.formats import Format, format_of

CONFIG = "config.json"
_PREPROCESSOR, _PROCESSOR = "preprocessor_config.json", "processor_config.json"
# In the order in which transformers looks for them.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TOKENIZERS = ("tokenizer.json", "tokenizer_config.json", "vocab.txt")
_OTHER_SETTINGS = (_PREPROCESSOR, _PROCESSOR, "generation_config.json", "modules.json")


@dataclass(frozen=True)
class Processors:
    """What a folder tells about the inputs that its model is given."""

    settings: dict[str, Any] = field(default_factory=dict)  # of its image or audio processor
    has_tokenizer: bool = False


@dataclass(frozen=True)
class Folder:
    """A folder as `save_pretrained` writes it. Its files may be links, as in the hub's cache."""

    path: Path
    config: dict[str, Any]

    @property
    def title(self) -> str:
        """The folder's name. A snapshot in the hub's cache has the name of its repository."""
        path = Path(os.path.normpath(self.path.absolute()))
        if path.parent.name == "snapshots" and path.parents[1].name.startswith("models--"):
            return path.parents[1].name.rpartition("--")[2]
        return path.name

    def files(self) -> list[Path]:
        """The files that the model is made from. A folder that lacks any is refused."""
        listing = self._weights_file()
        index = [listing] if listing.suffix == ".json" else []
        others = [self.path / name for name in _OTHER_SETTINGS if (self.path / name).is_file()]
        return [self.path / CONFIG, *index, *self.weight_files(), *others]

    def weight_files(self) -> list[Path]:
        """The one file of weights, or its shards."""
        listing = self._weights_file()
        files = self._shards(listing) if listing.suffix == ".json" else [listing]
        if missing := [path.name for path in files if not path.is_file()]:
            raise SourceError(f"{self.path} lacks {listed(missing)}. Fetch the model again.")
        for path in files:
            if format_of(path) not in (Format.SAFETENSORS, Format.PICKLE):
                signatures.refuse_known_others(path, signatures.head(path))
                raise SourceError(f"{path} is no whole file of weights. Fetch it again.")
        return files

    def processors(self) -> Processors:
        """Read the processors' settings. A processor with several parts keeps them in one file."""
        whole = self._settings(_PROCESSOR)
        parts = whole if isinstance(whole, dict) else {}
        found = (
            self._settings(_PREPROCESSOR),
            *map(parts.get, ("image_processor", "feature_extractor")),
        )
        has_tokenizer = any((self.path / name).is_file() for name in _TOKENIZERS)
        return Processors(next((x for x in found if isinstance(x, dict)), {}), has_tokenizer)

    def later_modules(self) -> dict[str, Path]:
        """The folders of what sentence-transformers runs after the model, such as `1_Pooling`."""
        modules = self._settings("modules.json")
        entries = [x for x in modules if isinstance(x, dict)] if isinstance(modules, list) else []
        names = filter(None, (entry.get("path") for entry in entries))
        return {str(name): self._inside(name, "modules.json") for name in names}

    def _settings(self, name: str) -> Any:
        return _read_json(self.path / name) if (self.path / name).is_file() else None

    def _weights_file(self) -> Path:
        if (named := self.config.get("transformers_weights")) is not None:
            return self._inside(named, CONFIG)
        for name in _WEIGHTS:
            if os.path.lexists(self.path / name):
                return self.path / name
        others = [path.name for path in self.path.iterdir() if path.suffix in (".onnx", ".tflite")]
        advice = f"Did you mean {self.path / min(others)}?" if others else "Fetch them too."
        raise SourceError(
            f"{self.path} has no weights for PyTorch: neither {_WEIGHTS[0]} nor {_WEIGHTS[2]}, "
            f"nor an index of shards.\n{advice}"
        )

    def _shards(self, index: Path) -> list[Path]:
        contents = _read_json(index)
        places = contents.get("weight_map") if isinstance(contents, dict) else None
        if not isinstance(places, dict) or not places:
            raise SourceError(f"{index} lists no shards under 'weight_map'.")
        return sorted({self._inside(name, index.name) for name in places.values()})

    def _inside(self, name: object, named_by: str) -> Path:
        path = PurePosixPath(str(name))
        if not isinstance(name, str) or path.is_absolute() or ".." in path.parts:
            raise SourceError(f"{self.path / named_by} names {name!r}, which is not in its folder.")
        return self.path / path


def find(given: Path) -> Folder | None:
    """The folder that `given` is, or whose `config.json` it is. None if it is anything else."""
    path = given.parent if given.name == CONFIG else given
    if not os.path.lexists(path / CONFIG):
        if os.path.lexists(path / "adapter_config.json"):
            raise adapter_error(path)
        return None
    has_weights = any(os.path.lexists(path / name) for name in _WEIGHTS)
    try:
        config = _read_json(path / CONFIG)
    except SourceError:
        if has_weights:
            raise
        return None
    if isinstance(config, dict) and config.keys() & {"model_type", "architectures", "auto_map"}:
        return Folder(path, config)
    if has_weights:
        raise SourceError(
            f"{path / CONFIG} names no class of transformers. Give the model's class:\n"
            f"  irconv build net.py:Net --weights {path} --input NAME:SHAPE"
        )
    return None


def adapter_error(path: Path) -> SourceError:
    """The refusal of a folder with a PEFT adapter, which would otherwise be left out."""
    return SourceError(
        f"{path} holds a PEFT adapter, which irconv does not apply.\n"
        "Merge it into its base model with merge_and_unload(), and save the result."
    )


def _read_json(path: Path) -> Any:
    try:
        signatures.refuse_stream(path)
        return json.loads(path.read_bytes())
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{path} is not valid JSON: {error}.") from error
