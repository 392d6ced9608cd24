"""The program of one build: keywords on standard input, and the outcome on standard output."""

from __future__ import annotations

import gc
import json
import os
import signal
import sys
import threading
import time
import traceback
from typing import Any

from irconv.batching.process import GRACE_SECONDS, failure
from irconv.core.errors import BUG, IrconvError
from irconv.driver import build
from irconv.options import Options


def _stop_at_end_of(lifeline: int, stopping: threading.Event) -> None:
    """It ends when the batch says so, and when its process dies in any way."""
    os.read(lifeline, 1)
    stopping.set()
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    _end_group()


def _end_group() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)


def _build(keywords: dict[str, Any]) -> dict[str, Any]:
    try:
        verdict = build.run(keywords["source"], Options.of(keywords)).verification
        outcome = {"status": "built", "exit_code": 0}
    except IrconvError as error:
        traceback.print_exc()
        outcome = failure(error.exit_code, str(error))
        if (report := getattr(error, "report", None)) is None:
            return outcome
        verdict = report.verification
    except Exception as error:
        traceback.print_exc()
        cause = "".join(traceback.format_exception_only(error)).splitlines()[:8]
        advice = "This is a bug in irconv. Please report it with the output of --debug."
        return failure(BUG, "\n".join([*cause, advice]))
    return outcome | {"verification": verdict.status, "max_error": verdict.max_error}


def main() -> None:
    """Run one build, and stop when the batch does."""
    gc.set_threshold(200_000)  # as the command does
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    keywords = json.loads(sys.stdin.readline())
    # What a framework or a user's code reads and prints must not be the batch's.
    lifeline, answer = os.dup(0), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    stopping = threading.Event()
    threading.Thread(target=_stop_at_end_of, args=(lifeline, stopping), daemon=True).start()
    try:
        with answer:
            json.dump(_build(keywords), answer)
    finally:
        if stopping.is_set():  # the batch may be gone, and unable to end what is left
            _end_group()
    sys.stdout.flush()
    os._exit(0)  # a thread that a user's code left behind would hold up the batch


if __name__ == "__main__":
    main()
