"""Runs one build in a process of its own, on this machine or on a Dask worker."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO, Any, Protocol

from irconv.core.errors import BUG, SetupError

GRACE_SECONDS = 5  # for a stopped build to clear up, before it is killed
_POLL_SECONDS = 0.25
_LOG_BYTES = 20_000

Outcome = dict[str, Any]  # fields of a `BuildResult`


class Flag(Protocol):
    """An event of threading's or of Dask's."""

    def is_set(self) -> bool: ...


def failure(exit_code: int, message: str) -> Outcome:
    """The outcome of a build that failed."""
    return {"status": "failed", "exit_code": exit_code, "message": message}


def run(keywords: dict[str, Any], manifest: Path, debug: bool, stop: Flag) -> Outcome:
    """Run the build in the manifest's folder. The outcome is empty if the batch was stopped."""
    if stop.is_set():
        return {}
    start = time.monotonic()
    try:
        with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as log:
            code = _run_child(keywords, manifest.parent, answer, log, stop)
            answer.seek(0)
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
            text, printed = answer.read(), log.read().decode(errors="replace").strip()
    except OSError as error:
        return failure(SetupError.exit_code, f"The build's process cannot be started: {error}.")
    if stop.is_set():
        return {}
    outcome = json.loads(text) if text and code == 0 else _death(code, printed)
    if debug and outcome["status"] == "failed":
        outcome["details"] = f"{outcome['message']}\n{printed}"
    return outcome | {"seconds": round(time.monotonic() - start, 2)}


def _run_child(
    keywords: dict[str, Any], folder: Path, answer: IO[bytes], log: IO[bytes], stop: Flag
) -> int:
    search_path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path if entry)
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "irconv.batching.child"],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=answer,
        stderr=log,
        cwd=folder,
        env=os.environ | {"PYTHONPATH": search_path},
        process_group=0,  # out of Ctrl-C's reach, and its own children can be ended with it
    ) as child:
        assert child.stdin is not None
        try:
            with contextlib.suppress(BrokenPipeError):
                child.stdin.write(json.dumps(keywords).encode() + b"\n")
            while not _ends(child, _POLL_SECONDS) and not stop.is_set():
                pass
        finally:
            child.stdin.close()  # which asks it to stop
            _ends(child, GRACE_SECONDS)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
    return child.returncode


def _ends(child: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(seconds)
    return child.returncode is not None


def _death(code: int, printed: str) -> Outcome:
    if code == -signal.SIGKILL:
        return failure(
            SetupError.exit_code,
            "The build's process was killed, most likely for lack of memory.\nTry fewer --jobs.",
        )
    if code in (-signal.SIGTERM, 128 + signal.SIGTERM):
        return failure(SetupError.exit_code, "The build's process was stopped from outside.")
    how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    last = f" after: {printed.splitlines()[-1][:500]}" if printed else "."
    return failure(BUG, f"The build's process died ({how}){last}\n--debug shows what it printed.")
