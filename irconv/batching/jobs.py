"""One build of a batch, and the check that no two get in each other's way."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from irconv.core.errors import UsageError
from irconv.core.host import privacy

# The keywords that name files.
READ = ("source", "weights", "custom_objects", "data", "edit", "plugins")
WRITTEN = ("output", "dump_passes", "html")


@dataclass(frozen=True)
class Job:
    """One source built for one target."""

    number: int  # of its [[build]], from 1
    keywords: dict[str, Any]  # for `irconv.build`, run in the manifest's folder

    def __str__(self) -> str:
        return f"build {self.number} ({self.keywords['source']} to {self.keywords['target']})"

    @property
    def secrets(self) -> frozenset[str]:
        """The values that must not appear in a summary."""
        return privacy.secrets_in(self.keywords.get("arguments"), self.keywords.get("fix"))

    @property
    def fingerprint(self) -> str:
        """A hash of its options, without their secrets."""
        given = {key: self.keywords[key] for key in ("arguments", "fix") if key in self.keywords}
        return hashlib.sha256(_encoded(self.keywords | privacy.withhold(given))).hexdigest()[:16]

    def secret_hash(self, like: str | None = None) -> str | None:
        """A salted, slow hash of all its options, as for a password. None if it has no secret.

        `like` is an earlier result, whose salt is used again so that the two can be compared.
        """
        if not self.secrets:
            return None
        salt = str(like).partition(":")[0] if like else os.urandom(16).hex()
        digest = hashlib.scrypt(_encoded(self.keywords), salt=salt.encode(), n=2**14, r=8, p=5)
        return f"{salt}:{digest[:16].hex()}"

    def reads(self, folder: Path) -> Iterator[tuple[str, Path]]:
        """The files that the build reads, each with its keyword."""
        for key in READ:
            item = self.keywords.get(key, [])
            for text in [item] if isinstance(item, str) else item:
                place = text.rpartition(":")[0]
                yield key, folder / (place if place.endswith(".py") else text)

    def writes(self, folder: Path) -> Iterator[tuple[str, Path]]:
        """The paths that the build may replace, each with its keyword."""
        yield from ((key, folder / self.keywords[key]) for key in WRITTEN if key in self.keywords)
        yield "folder for a failure", folder / f"{Path(self.keywords['output'])}.failed"


def check_apart(jobs: Sequence[Job], manifest: Path, summaries: Mapping[str, Path]) -> None:
    """Builds run in any order, so none may replace what another reads or writes."""
    folder = manifest.parent
    written = [(f"the {key} of {job}", path) for job in jobs for key, path in job.writes(folder)]
    owners: dict[Path, str] = {}
    for role, path in [*written, *summaries.items()]:
        if (real := _real(path)) in owners:
            raise UsageError(
                f"{path} is {owners[real]}, and also {role}.\n"
                'Give each its own, as with output = "built/{stem}_{target}".'
            )
        owners[real] = role
    # Dumps replace single files, and leave the rest of their folder alone.
    dumps = {_real(folder / j.keywords["dump_passes"]) for j in jobs if "dump_passes" in j.keywords}
    read = [(f"the {key} of {job}", path) for job in jobs for key, path in job.reads(folder)]
    for role, path in [*written, *summaries.items(), *read, ("the manifest", manifest)]:
        real = _real(path)
        for outer in (real, *real.parents):
            if owners.get(outer, role) != role and outer not in dumps:
                raise UsageError(
                    f"{path} is {role}, and would be replaced by {owners[outer]}.\n"
                    "Keep them apart. A build that reads another's output needs a later batch."
                )


def _encoded(keywords: Mapping[str, Any]) -> bytes:
    return json.dumps(keywords, sort_keys=True).encode()


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises on a loop of links
