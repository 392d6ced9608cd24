"""Idle children, kept so that builds in a row import a framework only once."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator

from irconv.verification.workers import Profile, Worker, child_environment

IDLE_SECONDS = 15
# Frameworks keep every graph that they have seen.
MOST_USES, MOST_BYTES = 100, 3 * 2**30

# What a child computes can depend on these, so it is reused only while they stay the same.
_SETTINGS = ("CUDA_", "IRCONV_", "JAX_", "KERAS_", "OMP_", "ONEDNN_", "ORT_", "PYTHONPATH", "TF_")
# Frameworks set these in the caller's process as they are imported.
_SELF_SET = ("TF_CPP_MIN_LOG_LEVEL", "TF2_BEHAVIOR")

_idle: dict[Profile, Worker] = {}
_lock = threading.Lock()
_keeps_all = False


def acquire(profile: Profile) -> Worker:
    """An idle child of that profile, or a new one."""
    with _lock:
        worker = _idle.pop(profile, None)
    if worker is not None:
        if _keeps_all or _settings(worker.environment) == _settings(child_environment(profile)):
            return worker
        worker.close()
    return Worker(profile)


def release(worker: Worker, ran_user_code: bool = False) -> None:
    """Keep the child for a while, or end it. No request to it may be under way."""
    worker.uses += 1
    is_worn = worker.uses >= MOST_USES or worker.resident_bytes > MOST_BYTES
    is_fit = worker.is_alive and not is_worn and (_keeps_all or not ran_user_code)
    with _lock:
        is_kept = is_fit and _idle.setdefault(worker.profile, worker) is worker
    if not is_kept:
        worker.close()
    elif not _keeps_all:
        timer = threading.Timer(IDLE_SECONDS, _expire, (worker, worker.uses))
        timer.daemon = True
        timer.start()


def start_early(target: str) -> None:
    """Start the child for a built-in target, so that its imports run beside irconv's own."""
    release(acquire(Profile((), target=target)))


@contextlib.contextmanager
def sharing_workers() -> Iterator[None]:
    """For test suites: every child is reused, whatever it ran, until the block ends."""
    global _keeps_all
    outer, _keeps_all = _keeps_all, True
    try:
        yield
    finally:
        _keeps_all = outer
        _close_idle()


def _settings(environment: dict[str, str]) -> dict[str, str]:
    kept = (name for name in environment if name.startswith(_SETTINGS) and name not in _SELF_SET)
    return {name: environment[name] for name in kept}


def _expire(worker: Worker, uses: int) -> None:
    with _lock:
        if _idle.get(worker.profile) is not worker or worker.uses != uses:
            return
        del _idle[worker.profile]
    worker.close()


@atexit.register
def _close_idle() -> None:
    with _lock:
        workers = list(_idle.values())
        _idle.clear()
    for worker in workers:  # so that they free their memory side by side
        worker.kill()
    for worker in workers:
        worker.close()


def _forget_after_fork() -> None:
    """A forked process must not use its parent's children."""
    global _lock
    _lock = threading.Lock()
    _idle.clear()


os.register_at_fork(after_in_child=_forget_after_fork)
