"""A folder that a build left, read back."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from irconv import backends, plugins
from irconv.core.errors import SourceError, UsageError
from irconv.core.fidelity import Signal
from irconv.core.files.paths import SOURCE_FILE, usable
from irconv.core.host import user_code
from irconv.core.interfaces.target import Location
from irconv.core.ports import Labels, Port
from irconv.core.provenance import WeightOrigin
from irconv.core.training import Dropped
from irconv.driver import report
from irconv.driver.recipe import REMEMBERED, Recipe
from irconv.options import CheckOptions, SourceOptions
from irconv.passes.manager import PassRecord

_MODELS = {
    "keras": SOURCE_FILE,
    "onnx": "model.onnx",
    "savedmodel": "saved_model",
    "tf": "model.pb",
    "tflite": "model.tflite",
    "torch": SOURCE_FILE,
    "torchscript": "model.pt",
}


def is_built(other: object) -> bool:
    """Whether this is a built folder. A model such as a SavedModel is a folder too."""
    if not isinstance(other, str | Path):
        return False
    path = usable(other, SourceError)
    return any((path / name).is_file() for name in (report.PROVENANCE, SOURCE_FILE))


class Folder:
    """What `report.json` and `provenance.json` say. Any release's files can be read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            told, kept = (
                json.loads((path / name).read_bytes())
                for name in (report.REPORT, report.PROVENANCE)
            )
            self.target: str = told["target"]
            self.inputs, self.outputs = (list(map(_port, told[x])) for x in ("inputs", "outputs"))
            self.passes = [
                PassRecord(
                    item["name"],
                    item["nodes_before"],
                    item["nodes_after"],
                    item.get("changed", True),
                )
                for item in told["passes"]
            ]
            self.conditions: list[str] = told.get("conditions", [])
            # None unless the files are quantised.
            self.signals = None
            if "quantisation" in told:
                self.signals = [Signal.read(x["signal"]) for x in told["quantisation"]["signals"]]
            self.hashes: dict[str, str] = dict(told["files"])
            self.recipe = Recipe.read(kept.get("recipe", {}))
            self.weights: dict[str, str] = {x: item["name"] for x, item in kept["weights"].items()}
            self.origins = {x: WeightOrigin.read(item) for x, item in kept["weights"].items()}
            # None in a folder from before training was carried over.
            self.dropped = [Dropped(**x) for x in kept["dropped"]] if "dropped" in kept else None
            self.tensors = {
                name: Location(item["place"], item["perm"] and tuple(item["perm"]))
                for name, item in kept["tensors"].items()
            }
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise SourceError(
                f"{path} needs its {report.REPORT} and {report.PROVENANCE} as the build wrote "
                f"them: {type(error).__name__}: {error}.\nRestore them, or name a model file."
            ) from error

    def has_changed(self, name: str) -> bool:
        """Whether the file differs from the one that the build wrote."""
        if name not in self.hashes or not (self.path / name).is_file():
            return False
        return report.sha256(self.path / name) != self.hashes[name]


def _port(fields: dict[str, Any]) -> Port:
    shape, perm = (None if fields[x] is None else tuple(fields[x]) for x in ("shape", "perm"))
    return Port(fields["name"], fields["source_name"], fields["dtype"], shape, perm)


def as_built(options: CheckOptions, folder: Folder) -> CheckOptions:
    """With the build's own options where none are given."""
    recipe, built = folder.recipe, f"{folder.path} was built"
    if recipe.edit and not options.edit:
        raise UsageError(f"{built} from an edited graph. Give --edit FILE.py:{recipe.edit} again.")
    lacking = [name for name in recipe.defined if name not in plugins.current().references]
    if folder.target not in backends.names():
        lacking.append(folder.target)
    if lacking:
        raise UsageError(f"{built} with a plugin for {lacking[0]}. Give --plugin FILE.py again.")
    remembered = {name: getattr(options, name) or getattr(recipe, name) for name in REMEMBERED}
    min_snr = recipe.min_snr if options.min_snr is None else options.min_snr
    return replace(options, trainable=recipe.trainable, min_snr=min_snr, **remembered)


def as_source(given: object, options: SourceOptions) -> tuple[object, SourceOptions]:
    """The model in a built folder, and the options that import it again.

    Like `verify`, this runs the folder's `model.py` where loading the model needs it.
    """
    folder = Folder(Path(str(given)))
    if folder.target not in _MODELS:
        raise SourceError(f"{given} is a {folder.target} build, which irconv cannot read back.")
    source: object = folder.path / _MODELS[folder.target]
    if folder.target in ("torch", "torchscript"):  # neither states its shapes
        inputs = options.inputs or [_as_input(port) for port in folder.inputs]
        options = replace(options, inputs=inputs, trust=True)
    elif folder.target == "tf":
        outputs = options.output_tensors or [port.name for port in folder.outputs]
        options = replace(options, output_tensors=outputs)
    if folder.target in ("torch", "keras"):
        with plugins.blamed(f"Loading {source}"):
            source = user_code.import_file(folder.path / SOURCE_FILE).load()
    return source, replace(options, assume=options.assume or folder.conditions)


def _as_input(port: Port) -> str:
    shape = ",".join("?" if size is None else str(size) for size in port.shape or ())
    return f"{port.name}:{shape + ',' if shape else 'scalar'}:{port.dtype}"


def is_its_source(model: ir.Model, folder: Folder) -> bool:
    """Whether the folder was built from this very export, so that tensors' names match."""
    labels, names = Labels.of(model), []
    for side, own, built in (
        ("inputs", labels.inputs, folder.inputs),
        ("outputs", labels.outputs, folder.outputs),
    ):
        if len(own) != len(built):
            raise UsageError(
                f"The source has {len(own)} {side}, and {folder.path} has {len(built)}.\n"
                "Give the source that it was built from."
            )
        names += [a.source_name == b.source_name for a, b in zip(own, built, strict=True)]
    for value, port in zip(model.graph.inputs, folder.inputs, strict=True):
        if port.perm and len(port.perm) != len(value.shape or ()):
            raise UsageError(
                f"The source's input {value.name!r} has the shape {value.shape}, and that of "
                f"{folder.path} has {len(port.perm)} axes.\nGive the source that it was built from."
            )
    return all(names)
