"""Recognises the framework of the model that `transfer` fills with weights."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from irconv.core.errors import UsageError
from irconv.core.host import user_code
from irconv.core.interfaces.receiver import Factory, Receiver
from irconv.core.interfaces.source import Reading
from irconv.frontends.keras.files import loading
from irconv.frontends.keras.versions import derives_from
from irconv.frontends.pytorch.failures import refusing
from irconv.frontends.pytorch.huggingface import folders
from irconv.frontends.pytorch.huggingface.source import is_transformers_model
from irconv.frontends.pytorch.loading.formats import class_spec

_FLAG = "--into-argument"


def is_saved(given: object) -> bool:
    """Whether it is the path of a Keras model, or of its architecture."""
    return isinstance(given, str | os.PathLike) and loading.detect_suffix(Path(given)) is not None


def identify(
    given: object, arguments: Mapping[str, Any], reading: Reading
) -> tuple[Receiver, list[Path]]:
    """Wrap a live model, a `net.py:Net` or a Keras file, and return the paths that define it."""
    if isinstance(given, str | os.PathLike) and (folder := folders.find(Path(given))):
        from irconv.frontends.pytorch.huggingface.receiver import FolderReceiver

        own = FolderReceiver(folder, Reading(arguments=arguments, trust=reading.trust))
        return own, own.files
    if isinstance(given, str | os.PathLike) and not is_saved(given):
        make, files = _factory(Path(given), arguments)
    elif arguments:
        raise UsageError(f"{_FLAG} is for a class or a factory, given as net.py:Net.")
    elif isinstance(given, str | os.PathLike):
        make, files = _loader(Path(given), reading), [Path(given)]
    else:
        make, files = lambda: given, []
    model = make()
    if derives_from(model, "Model"):  # first, as on its torch back end it is a Module too
        from irconv.frontends.keras.receiver import KerasReceiver

        return KerasReceiver(model, make if files else None), files
    if is_transformers_model(model):
        from irconv.frontends.pytorch.huggingface.receiver import HubReceiver

        return HubReceiver(model, make), files
    if _is_module(model):
        from irconv.frontends.pytorch.transfer.receiver import TorchReceiver

        return TorchReceiver(model, make), files
    raise UsageError(
        f"--into takes a torch.nn.Module or a keras.Model, not {type(model).__name__}."
    )


def _is_module(item: object) -> bool:
    torch = sys.modules.get("torch")  # whoever holds a module has imported it
    return torch is not None and isinstance(item, torch.nn.Module)


def _loader(path: Path, reading: Reading) -> Factory:
    suffix = str(loading.detect_suffix(path))
    own = Reading(custom_objects=reading.custom_objects, trust=reading.trust)
    return functools.partial(loading.load, path, suffix, loading.read_header(path, suffix), own)


def _factory(text: Path, arguments: Mapping[str, Any]) -> tuple[Factory, list[Path]]:
    if (spec := class_spec(text)) is None:
        raise UsageError(
            "--into names a class or a function that makes the model, as in net.py:Net or "
            f"package.module:factory, a saved Keras model or a Hugging Face folder, not "
            f"{str(text)!r}."
        )
    place, name = spec
    if isinstance(place, Path) and not place.is_file():
        raise UsageError(f"--into: there is no file {place}.")
    is_file = isinstance(place, Path)
    code = user_code.import_file(Path(place)) if is_file else user_code.import_module(str(place))
    found, path = user_code.find(code, name), Path(code.__file__ or ".")
    if _is_module(found) or derives_from(found, "Model"):
        if arguments:
            raise UsageError(f"{_FLAG}: {name} is a model that is already made.")
        return lambda: found, [path]
    user_code.check_arguments(found, name, arguments, _FLAG)

    def make() -> object:
        with refusing(f"Calling {name} failed"), user_code.searching(path.parent):
            return found(**arguments)

    return make, [path]
