"""Whether a build of an earlier run still stands."""

from __future__ import annotations

import json
from pathlib import Path

from irconv.batching.jobs import Job
from irconv.driver.report import REPORT, sha256


def is_current(job: Job, folder: Path) -> bool:
    """Whether its output is all there, and was built from the files as they are now."""
    if ":" in str(job.keywords["source"]) and "weights" not in job.keywords:
        return False  # a factory loads its weights from files that no report lists
    output, named = folder / job.keywords["output"], [path for _, path in job.reads(folder)]
    files = [file for path in named for file in (path, *path.rglob("*")) if file.is_file()]
    try:
        report, written = json.loads((output / REPORT).read_bytes()), (output / REPORT).stat()
        return (
            report["target"] == job.keywords["target"]
            and all((output / name).is_file() for name in report["files"])
            and all(file.stat().st_mtime <= written.st_mtime for file in files)
            # A file that is moved in or checked out may keep an old time.
            and all(_is_as_read(x["name"], x["sha256"], named, files) for x in report["sources"])
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _is_as_read(name: str, digest: str, named: list[Path], files: list[Path]) -> bool:
    """A report has no folders, so the file is sought among the named ones and beside them."""
    found = [file for file in files if file.name == Path(name).name]
    found = found or [path.parent / name for path in named if (path.parent / name).is_file()]
    if not found:  # only an import would find the file of `package.module:factory`
        return name.endswith(".py") and any(":" in path.name for path in named)
    return any(sha256(file) == digest for file in found)
