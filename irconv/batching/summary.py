"""The result of a batch. docs/batch.md defines the format."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal

from irconv.core.errors import UsageError

SCHEMA = 1


@dataclass(frozen=True, kw_only=True)
class BuildResult:
    """One build of a batch. Paths are relative to the manifest's folder, or cut short."""

    source: str
    target: str
    output: str
    status: Literal["built", "failed", "pending"] = "pending"
    exit_code: int | None = None  # as for `irconv build`
    message: str = ""  # why it failed, without secrets and this machine's paths
    verification: str | None = None  # the status in its report
    max_error: float | None = None
    seconds: float | None = None
    reused: bool = False  # from the run before
    fingerprint: str  # of its options, without their secrets
    secret_hash: str | None = None  # salted, of the options with their secrets
    details: str = ""  # the message in full, with the log of `--debug`; never written to a file


@dataclass(frozen=True)
class BatchReport:
    """The builds in the manifest's order, and the file that lists them."""

    builds: list[BuildResult]
    file: Path

    @property
    def failed(self) -> list[BuildResult]:
        """The builds that failed."""
        return [build for build in self.builds if build.status == "failed"]

    @property
    def exit_code(self) -> int:
        """The highest of the builds' exit codes."""
        return max(build.exit_code or 0 for build in self.builds)

    def to_json(self) -> dict[str, Any]:
        """The contents of the summary file."""
        statuses = {build.status for build in self.builds}
        status = next(x for x in ("pending", "failed", "built") if x in statuses)
        builds = [{k: x for k, x in asdict(b).items() if k != "details"} for b in self.builds]
        return {"schema": SCHEMA, "status": status, "builds": builds}


def read(path: Path) -> list[BuildResult]:
    """The builds in a summary file. Keys that a later irconv has added are ignored."""
    known = {field.name for field in fields(BuildResult)}
    try:
        document = json.loads(path.read_bytes())
        if (schema := document["schema"]) != SCHEMA and "builds" in document:
            raise UsageError(
                f"{path} has schema {schema!r}, and this irconv reads {SCHEMA}.\n"
                "Upgrade irconv, or choose another file with --summary."
            )
        return [BuildResult(**{key: x[key] for key in known & {*x}}) for x in document["builds"]]
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{path} is not the summary of a batch.\n"
            "Move it, choose another with --summary, or lose it with --force."
        ) from error
