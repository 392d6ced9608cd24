"""A batch from end to end: read the manifest, run the builds, keep the summaries current."""

from __future__ import annotations

import concurrent.futures
import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from irconv.batching import freshness, junit, manifest, pools, process, summary
from irconv.batching.jobs import Job, check_apart
from irconv.batching.summary import BatchReport, BuildResult
from irconv.core.errors import IrconvError, SetupError, UsageError, VerificationError
from irconv.core.files import output_file
from irconv.core.host import privacy

Progress = Callable[[BatchReport, BuildResult | None], object]


@dataclass(frozen=True, kw_only=True)
class Request:
    """`irconv.batch` describes each field."""

    manifest: Path
    jobs: int | None = None
    rerun_failed: bool = False
    summary: Path | None = None
    junit: Path | None = None
    scheduler: str | None = None
    force: bool = False
    debug: bool = False


def run(request: Request, progress: Progress = lambda report, finished: None) -> BatchReport:
    """`progress` is called before the first build, and then with each that ends."""
    if request.jobs is not None and request.jobs < 1:
        raise UsageError(f"--jobs takes a number from 1 up, not {request.jobs}.")
    if request.scheduler == "":  # to Dask, that can mean a new cluster
        raise UsageError("--scheduler is empty. It takes an address such as tcp://HOST:8786.")
    jobs = manifest.read(request.manifest)
    with _writing():
        report = _plan(request, jobs)
    waiting = [index for index, build in enumerate(report.builds) if build.status == "pending"]
    # Paths with links resolved are the likeliest to be the same on every machine.
    path = request.manifest.parent.resolve() / request.manifest.name
    width = request.jobs or (len(jobs) if request.scheduler else 1)
    with pools.cluster(request.scheduler) if request.scheduler else pools.local(width) as submit:
        _save(report, request)
        progress(report, None)
        running: dict[concurrent.futures.Future[process.Outcome], int] = {}
        while waiting or running:
            while waiting and len(running) < width:
                index = waiting.pop(0)
                running[submit(jobs[index].keywords, path, request.debug)] = index
            # With a limit, since a signal that another thread receives does not end the wait.
            for future in concurrent.futures.wait(running, 1, "FIRST_COMPLETED").done:
                index = running.pop(future)
                outcome = _scrubbed(pools.outcome(future), jobs[index])
                report.builds[index] = replace(report.builds[index], **outcome)
                _save(report, request)
                progress(report, report.builds[index])
    return report


def failures(report: BatchReport) -> str:
    """A message that lists every failed build with its cause."""
    lines = [f"{len(report.failed)} of {len(report.builds)} builds failed."]
    for build in report.failed:
        lines.append(f"{build.source} to {build.target}, exit {build.exit_code}:")
        lines += [f"  {line}" for line in (build.details or build.message).splitlines()]
    return "\n".join([*lines, "To run only these again, add --rerun-failed."])


def require_success(report: BatchReport) -> None:
    """Raise the exception that stands for the batch's exit code."""
    if report.exit_code == VerificationError.exit_code:
        raise VerificationError(failures(report), report)
    if report.failed:
        kinds = {kind.exit_code: kind for kind in IrconvError.__subclasses__()}
        raise kinds.get(report.exit_code, RuntimeError)(failures(report))


def _plan(request: Request, jobs: Sequence[Job]) -> BatchReport:
    file = request.summary or request.manifest.with_suffix(".summary.json")
    files = {"the summary": file} | ({"the JUnit summary": request.junit} if request.junit else {})
    check_apart(jobs, request.manifest, files)
    for role, path in files.items():
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is no plain file, so it cannot be {role}.")
    if request.junit:
        output_file.check_kind(request.junit, "JUnit file", _is_junit, request.force)
    earlier = _earlier_builds(file, request.force)
    built = {x.fingerprint: x for x in earlier if x.status == "built" and request.rerun_failed}
    builds, folder = [], request.manifest.parent
    for job in jobs:
        before = built.get(job.fingerprint)
        secret_hash = job.secret_hash(before.secret_hash if before else None)
        names = {key: _portable(job.keywords[key], folder) for key in ("source", "output")}
        build = BuildResult(
            source=names["source"],
            target=job.keywords["target"],
            output=names["output"],
            fingerprint=job.fingerprint,
            secret_hash=secret_hash,
        )
        if before and before.secret_hash == secret_hash and freshness.is_current(job, folder):
            build = replace(before, source=build.source, output=build.output, reused=True)
        builds.append(build)
    return BatchReport(builds, file)


def _earlier_builds(file: Path, force: bool) -> list[BuildResult]:
    try:
        return summary.read(file) if file.exists() and file.stat().st_size else []
    except UsageError:
        if force:
            return []
        raise


def _is_junit(path: Path) -> bool:
    return b"<testsuite" in output_file.head(path)[:1000]


def _portable(text: str, folder: Path) -> str:
    """An absolute path as seen from the manifest's folder or from home, or else its last name."""
    path = Path(text)
    if not path.is_absolute():
        return text
    for base, prefix in ((folder.absolute(), ""), (folder.resolve(), ""), (Path.home(), "~/")):
        if path.is_relative_to(base):
            return f"{prefix}{path.relative_to(base)}"
    return path.name


def _scrubbed(outcome: process.Outcome, job: Job) -> process.Outcome:
    """The message goes into the summaries. The details are for the terminal alone."""
    message = outcome.get("message", "")
    return {"details": message} | outcome | {"message": privacy.Scrubber(job.secrets)(message)}


def _save(report: BatchReport, request: Request) -> None:
    """After every build, so that a batch that is killed can be taken up again."""
    texts = {}
    if request.junit:  # first: if it cannot be written, the last run's summary stays
        texts[request.junit] = junit.document(report.builds, request.manifest.stem)
    texts[report.file] = json.dumps(report.to_json(), indent=2) + "\n"
    for path, text in texts.items():
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with output_file.draft(path) as draft:
                draft.write_text(text, encoding="utf-8")
                output_file.publish(draft, path)


@contextlib.contextmanager
def _writing(path: Path | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(
            f"{path or error.filename}: {error.strerror}.\n"
            "The summaries need free space and write access. --summary and --junit place them."
        ) from error
