"""The public function. It imports its machinery when called, so `import irconv` is quick."""

from __future__ import annotations

from pathlib import Path

from irconv.batching.summary import BatchReport
from irconv.core.paths import usable


def batch(
    manifest: str | Path,
    *,
    jobs: int | None = None,
    rerun_failed: bool = False,
    summary: str | Path | None = None,
    junit: str | Path | None = None,
    scheduler: str | None = None,
    force: bool = False,
    check: bool = True,
) -> BatchReport:
    """Run the builds of a manifest, each in its own process. One that fails stops no other.

    Args:
        manifest: A TOML file with a `[[build]]` table of `irconv.build`'s keywords for each.
        jobs: How many builds run at once. By default one, or as many as the cluster takes.
        rerun_failed: Leave out those that the summary lists as built, unless they have changed.
        summary: The JSON summary. By default `<manifest stem>.summary.json`, beside the manifest.
        junit: A file for a summary in JUnit XML.
        scheduler: The address of a Dask scheduler, whose workers see the same files.
        force: Let the summaries replace files of another kind. Each build has its own `force`.
        check: Whether to raise, once all builds have ended, if any failed.

    Raises:
        UsageError: The manifest is wrong. No build has started.
        IrconvError: With `check`, the subclass for the highest exit code among the builds, or a
            `RuntimeError` if one crashed. The message gives every failure.
    """
    from irconv.batching import running

    request = running.Request(
        manifest=usable(manifest),
        jobs=jobs,
        rerun_failed=rerun_failed,
        summary=None if summary is None else usable(summary),
        junit=None if junit is None else usable(junit),
        scheduler=scheduler,
        force=force,
    )
    report = running.run(request)
    if check:
        running.require_success(report)
    return report
