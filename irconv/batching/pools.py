"""Where builds run. Leaving a pool stops those that are under way, and waits for their end."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from irconv.batching import process
from irconv.batching.process import Flag, Outcome
from irconv.core.errors import SetupError, UsageError

Submit = Callable[[dict[str, Any], Path, bool], Future[Outcome]]  # as `process.run` starts


@contextlib.contextmanager
def local(size: int) -> Iterator[Submit]:
    """A pool on this machine that runs so many builds at once."""
    stop = threading.Event()
    with concurrent.futures.ThreadPoolExecutor(size) as threads:
        try:
            yield lambda *arguments: threads.submit(
                functools.partial(process.run, stop=stop), *arguments
            )
        finally:
            stop.set()


@contextlib.contextmanager
def cluster(address: str) -> Iterator[Submit]:
    """A pool on a Dask cluster, which gives a dead worker's builds to another."""
    try:
        import distributed
    except ImportError as error:
        raise SetupError(
            '--scheduler needs Dask. In a clone of irconv, run: pip install -e ".[dask]"'
        ) from error
    try:
        client = distributed.Client(address, set_as_default=False)
    except ValueError as error:
        raise UsageError(
            f"--scheduler takes an address such as tcp://HOST:8786, not {address!r}: {error}."
        ) from error
    except (OSError, RuntimeError) as error:
        raise SetupError(
            f"No Dask scheduler answers at {address}: {error}.\n"
            "Check the address, or leave --scheduler out to build on this machine."
        ) from error
    with client:
        stop, executor = distributed.Event(client=client), client.get_executor(pure=False)
        futures: list[Future[Outcome]] = []

        def submit(*arguments: Any) -> Future[Outcome]:
            try:
                futures.append(executor.submit(irconv_build, *arguments, stop))
            except Exception as error:
                raise SetupError(f"The Dask scheduler at {address} is lost: {error}") from error
            return futures[-1]

        try:
            yield submit
        finally:
            if client.status == "running" and not all(future.done() for future in futures):
                stop.set()  # Dask cannot cancel a task that runs
                concurrent.futures.wait(futures, 2 * process.GRACE_SECONDS)


def irconv_build(keywords: dict[str, Any], manifest: Path, debug: bool, stop: Flag) -> Outcome:
    """A worker's task, under the name that Dask's dashboard shows."""
    if not manifest.exists():
        return process.failure(
            SetupError.exit_code,
            f"The worker on {socket.gethostname()} does not see {manifest}.\n"
            "Every worker needs the shared storage at the same path as this machine.",
        )
    return process.run(keywords, manifest, debug, stop)


def outcome(future: Future[Outcome]) -> Outcome:
    """The build's outcome. `process.run` raises nothing, so an exception is the cluster's."""
    try:
        return future.result()
    except Exception as error:
        return process.failure(
            SetupError.exit_code,
            f"The cluster could not run it: {type(error).__name__}: {error}\n"
            "Check that the scheduler and the workers are up, and that each has irconv[dask].",
        )
