"""Recognises Keras's files by content, and loads each with the version that wrote it."""

from __future__ import annotations

import contextlib
import copy
import json
import re
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from irconv.core.errors import SourceError
from irconv.core.interfaces.source import Reading
from irconv.frontends.keras import internals, isolation
from irconv.frontends.keras.files import trust, weight_checks
from irconv.frontends.keras.versions import (
    KERAS_2,
    KERAS_3,
    derives_from,
    is_stock,
    load_module,
    stock_name,
)

_FIRST_MEMBER = re.compile(rb"(?s)PK\x03\x04.{26}(metadata\.json|config\.json|model\.weights\.)")
_UNKNOWN_OBJECT = re.compile(
    r"(?:Unknown [a-z ]+|Could not (?:locate|interpret)[a-z ]*):? '?([\w>.]*\w)"
)
_ARCHITECTURE = re.compile(rb'(?s)(\xef\xbb\xbf)?\s*\{\s*(?=").*"class_name"')
_DAMAGE = (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class Header:
    """The facts about a file that can be read without importing Keras."""

    framework: str
    config: dict[str, Any]
    reads_other_files: bool = False

    @property
    def has_averaged_weights(self) -> bool:
        """Whether the saved optimiser keeps a moving average of the weights."""
        return '"use_ema": true' in json.dumps(self.config.get("compile_config"))


def detect_suffix(path: Path) -> str | None:
    """The suffix that fits the file's content: `.keras`, `.h5`, `.json`, or None."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            start = file.read(4096)
        if start.startswith(b"\x89HDF"):
            return ".h5"
        if _ARCHITECTURE.match(start):
            return ".json"
        if _FIRST_MEMBER.match(start):  # this also matches a truncated archive
            return ".keras"
        if not start.startswith(b"PK"):
            return None
        with zipfile.ZipFile(path) as archive:
            return ".keras" if {"config.json", "metadata.json"} <= set(archive.namelist()) else None
    except _DAMAGE:
        return None


def read_header(path: Path, suffix: str) -> Header:
    """Read a file's version and config, and refuse a damaged file."""
    with refusing_damage(path):
        readers = {".keras": _archive_header, ".h5": _hdf5_header, ".json": _json_header}
        header = readers[suffix](path)
        if not isinstance(header.config, dict):
            raise ValueError("it describes no model")
    return header


@contextlib.contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    """Turn the errors of reading a damaged file into a `SourceError`."""
    try:
        yield
    except (*_DAMAGE, AttributeError, SystemError, TypeError) as error:  # h5py raises them all
        raise SourceError(
            f"{path} is truncated or corrupt ({error}). Save or download it again."
        ) from error


def _framework(version: str | bytes) -> str:
    text = version.decode() if isinstance(version, bytes) else str(version)
    return KERAS_2 if text.startswith(("1.", "2.")) else KERAS_3


def _archive_header(path: Path) -> Header:
    with zipfile.ZipFile(path) as archive:
        version = json.loads(archive.read("metadata.json")).get("keras_version", "3")
        framework, config = _framework(version), json.loads(archive.read("config.json"))
    if framework == KERAS_3:  # Keras 3 itself refuses links to other files
        return Header(framework, config)
    with weight_checks.opened(path) as file:
        is_linked = file is not None and weight_checks.reads_other_files(file)
    return Header(framework, config, is_linked)


def _json_header(path: Path) -> Header:
    """Keras 3 states no version, and neither does the config from a Keras 2 archive."""
    config = json.loads(contents := path.read_bytes())
    if not isinstance(config.get("config"), dict | list):
        raise ValueError("it describes no model")
    guess = "2." if b'"batch_input_shape"' in contents else "3."
    return Header(_framework(config.get("keras_version", guess)), config | {"compile_config": None})


def _hdf5_header(path: Path) -> Header:
    h5py = load_module("h5py")
    with h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise SourceError(
                f"{path} holds weights only, or other data, and no model.\n"
                f"If you have its architecture in JSON, give that, with --weights {path}.\n"
                "Or build the model with the code that defines it and call load_weights(...). "
                "Then save it with model.save(...), or pass it to irconv.build."
            )
        framework = _framework(file.attrs.get("keras_version", "2."))
        config = json.loads(file.attrs["model_config"])
        return Header(framework, config, weight_checks.reads_other_files(file))


def load(path: Path, suffix: str, header: Header, reading: Reading) -> Any:
    """Load the model. Without --trust, the config is first checked for code."""
    supplied = _registered_objects(header.framework) | dict(reading.custom_objects)
    if not reading.trust:
        trust.check(path, header.config, supplied, header.reads_other_files)
    with isolation.process_unchanged(header.framework) as keras:
        supplied = _application_layers(keras.module) | supplied
        stored = reading.weights if suffix == ".json" else path
        limit = stored and weight_checks.limited_to_file_size(keras, stored)
        with limit or contextlib.nullcontext():
            model = _load(keras.module, path, suffix, header, reading, supplied)
        layers = internals.all_layers(model) if derives_from(model, "Model") else []
        # For HDF5, Keras compares the counts itself.
        if suffix == ".keras" and not all(map(stock_name, layers)):
            advice = "Pass the same custom classes that it was saved with."
            weight_checks.refuse_leftovers(path, model, advice)
        return model


def _load(
    keras: Any, path: Path, suffix: str, header: Header, reading: Reading, supplied: dict[str, Any]
) -> Any:
    try:
        if reading.trust:
            supplied = trust.import_named(header.config, supplied) | supplied
        if suffix == ".json":
            return _from_config(keras, header, supplied, reading.trust)
        with named_for_keras(path, suffix) as alias:
            return keras.models.load_model(
                str(alias), custom_objects=supplied, compile=False, safe_mode=not reading.trust
            )
    except MemoryError:
        raise
    except Exception as error:  # a layer's own code may raise anything
        raise SourceError(f"{path} {_why_not_loaded(error, header.framework)}") from error


def _from_config(keras: Any, header: Header, supplied: dict[str, Any], is_trusted: bool) -> Any:
    if header.framework == KERAS_2:
        with internals.safe_mode_of_keras_2(not is_trusted):
            return keras.models.model_from_json(json.dumps(header.config), supplied)
    config = copy.deepcopy(header.config)  # Keras takes it apart
    return keras.saving.deserialize_keras_object(config, supplied, safe_mode=not is_trusted)


def _registered_objects(framework: str) -> dict[str, Any]:
    keras = sys.modules.get(framework)  # nothing can have been registered before its import
    return dict(keras.utils.get_custom_objects()) if keras else {}


def _application_layers(keras: Any) -> dict[str, Any]:
    """Keras cannot find the layers of its own `applications` by the names in an HDF5 file."""
    kinds = filter(is_stock, keras.layers.Layer.__subclasses__())
    return {kind.__name__: kind for kind in kinds if ".applications." in kind.__module__}


@contextlib.contextmanager
def named_for_keras(path: Path, suffix: str) -> Iterator[Path]:
    """A path to the file with the right suffix, since Keras picks its reader by that."""
    if "".join(path.suffixes) == suffix:
        yield path.absolute()
        return
    with tempfile.TemporaryDirectory() as folder:
        alias = Path(folder, f"model{suffix}")
        alias.symlink_to(path.absolute())
        yield alias


def _why_not_loaded(error: BaseException, framework: str) -> str:
    if unknown := _UNKNOWN_OBJECT.search(str(error)):
        name = unknown[1].rpartition(">")[2]
        return f"uses {name!r}, which Keras does not define.\n{trust.how_to_supply(name)}"
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    cause = next((line for line in lines[::-1] if "Exception encountered:" in line), lines[0])
    return f"does not load in {framework}: {cause[:300]}\nIf it is damaged, save it again."
