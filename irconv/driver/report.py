"""Writes `report.json` and `provenance.json`, and tells irconv's own files from a user's."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from irconv.core.host import privacy

if TYPE_CHECKING:
    from irconv.core.interfaces.quantising import Quantisation
    from irconv.core.interfaces.target import Emitted
    from irconv.core.ports import Port
    from irconv.driver.recipe import Recipe
    from irconv.passes.manager import PassRecord
    from irconv.verification import Verification

REPORT, PROVENANCE = "report.json", "provenance.json"
SCHEMA = 1
_CHUNK = 2**23  # bytes at most; after each, a thread waits for its turn in the interpreter


@dataclass(frozen=True, kw_only=True)
class Report:
    """The fields of `report.json`, with the folder that holds it and how to load the model."""

    irconv_version: str
    target: str
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)  # on the free sizes
    custom_layers: list[str] = field(default_factory=list)
    delegates: dict[str, Any] = field(default_factory=dict)  # what each would leave to the CPU
    quantisation: Quantisation | None = None
    passes: list[PassRecord] = field(default_factory=list)
    verification: Verification
    sources: list[dict[str, Any]]  # the `role`, `name` and `sha256` of each file that was read
    options: dict[str, Any]  # by the keywords of `build`
    libraries: dict[str, str]  # their versions
    files: dict[str, str]  # SHA-256 by path within the folder
    folder: Path
    usage: str
    _secrets: frozenset[str] = field(default_factory=privacy.current_secrets, repr=False)

    def to_json(self) -> dict[str, Any]:
        """The contents of `report.json`, whose messages hold no secret and no machine's path."""
        fields = {
            "schema": SCHEMA,
            "irconv_version": self.irconv_version,
            "target": self.target,
            "inputs": [asdict(port) for port in self.inputs],
            "outputs": [asdict(port) for port in self.outputs],
            "conditions": self.conditions,
            "custom_layers": self.custom_layers,
            "passes": [asdict(record) for record in self.passes],
            "verification": privacy.Scrubber(self._secrets).prose(self.verification.to_json()),
            "sources": self.sources,
            "options": self.options,
            "libraries": self.libraries,
            "files": self.files,
        }
        if self.delegates:
            fields["delegates"] = self.delegates
        if self.quantisation is not None:
            fields["quantisation"] = self.quantisation.to_json()
        plain = json.loads(json.dumps(fields))
        return plain | {"checksum": _checksum(plain)}


def write_report(report: Report, folder: Path) -> None:
    """Write `report.json`."""
    (folder / REPORT).write_text(json.dumps(report.to_json(), indent=2) + "\n")


def write_provenance(emitted: Emitted, recipe: Recipe, folder: Path) -> None:
    """Write where each tensor and weight ended up, and the recipe."""
    fields = {
        "schema": SCHEMA,
        "tensors": {name: asdict(location) for name, location in emitted.tensors.items()},
        "weights": {name: asdict(origin) for name, origin in emitted.weights.items()},
        "dropped": [asdict(item) for item in emitted.dropped],
        "recipe": asdict(recipe),
    }
    text = json.dumps(fields, sort_keys=True, default=lambda item: item.tolist())  # numpy's ints
    (folder / PROVENANCE).write_text(text + "\n")


def user_files(folder: Path) -> list[str]:
    """The files in a folder that no build wrote as they are now."""
    written = _recorded_hashes(folder)

    def is_ours(name: str) -> bool:
        path = folder / name
        if written is None or path.is_symlink() or not path.is_file():
            return False
        return name == REPORT or (name in written and written[name] == sha256(path))

    return [name for name in file_names(folder) if not is_ours(name)]


def _recorded_hashes(folder: Path) -> dict[str, str] | None:
    """None unless the folder has a report that is as a build left it."""
    try:
        fields = json.loads((folder / REPORT).read_bytes())
        return fields["files"] if fields.pop("checksum") == _checksum(fields) else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def file_names(folder: Path, prefix: str = "") -> Iterator[str]:
    for path in sorted(folder.iterdir()):
        if path.is_symlink() or not path.is_dir():
            yield prefix + path.name
        elif path.name != "__pycache__":
            yield from file_names(path, f"{prefix}{path.name}/")


def sha256(path: Path, is_cancelled: Callable[[], bool] = lambda: False) -> str:
    """The file's digest. A cancelled one is incomplete."""
    digest = hashlib.sha256()
    buffer = memoryview(bytearray(min(_CHUNK, path.stat().st_size // 16 + 2**12)))
    with path.open("rb", buffering=0) as file:
        while not is_cancelled() and (count := file.readinto(buffer)):
            digest.update(buffer[:count])
    return digest.hexdigest()


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
