"""Child processes as the parent sees them."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from irconv.core.host import NO_SPINNING

ALLOW_MORE_TIME = "If it is only slow, allow more time with --timeout SECONDS."
# Colours, and onnxruntime's error numbers and C++ signatures.
_CLUTTER = re.compile(
    r"\x1b\[[\d;]*m|\w+: \[ONNXRuntimeError\] : \d+ : |Load model from \S+ failed:"
    r"|/\S+\.(?:cc|h):\d+ [^()]*\([^()]*\)(?: const)?"
)


class ChildError(Exception):
    """The request raised an exception, or the child did not answer."""


class ChildDied(ChildError):
    """The child crashed or was stopped."""


class ChildTimedOut(ChildError):
    """The child was killed because it did not answer in time."""


@dataclass(frozen=True)
class Profile:
    """The setup of a child. Children with the same profile are interchangeable."""

    modules: tuple[str, ...]  # imported at once
    sees_gpu: bool = False
    target: str = ""  # a built-in one, which is imported too, with the modules that it runs in


def child_environment(profile: Profile) -> dict[str, str]:
    environment = dict(os.environ)
    environment.setdefault("ORT_DISABLE_TELEMETRY", "1")
    environment.setdefault(*NO_SPINNING)
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(p).resolve()) for p in sys.path if p)
    if not profile.sees_gpu:
        environment["CUDA_VISIBLE_DEVICES"] = "-1"
    return environment


def _working_folder() -> str:
    try:
        return str(Path.cwd())
    except OSError:
        return os.sep


class Worker:
    """One child. If it dies, the next request starts another."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.uses = 0
        self.environment = child_environment(profile)
        self._lock = threading.Lock()
        self._closed = False
        self._start()

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the child)
        program = Path(__file__).with_name("child.py")
        self._process = subprocess.Popen(
            [sys.executable, "-P", program, self.profile.target, *self.profile.modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=self.environment,
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def resident_bytes(self) -> int:
        """The memory that the child holds, or 0 on a system without `/proc`."""
        try:
            pages = Path(f"/proc/{self._process.pid}/statm").read_text().split()[1]
        except OSError:
            return 0
        return int(pages) * os.sysconf("SC_PAGESIZE")

    def ask(self, method: str, *arguments: Any, seconds: float) -> Any:
        """Call a method of `child.Host`."""
        with self._lock:
            if self._closed:
                raise ChildDied("the process was stopped")
            if not self.is_alive:
                self._reap()
                self._start()
        process, late = self._process, threading.Event()
        assert process.stdin is not None and process.stdout is not None

        def give_up() -> None:
            late.set()
            process.kill()

        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), give_up)
        timer.daemon = True
        timer.start()
        try:
            pickle.dump((_working_folder(), method, arguments), process.stdin, protocol=5)
            process.stdin.flush()
            succeeded, answer = pickle.load(process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            process.wait()
            if late.is_set():
                raise ChildTimedOut(f"it did not finish within {seconds:g} s") from None
            raise ChildDied(self._cause_of_death()) from None
        except BaseException:  # interrupted: the answer would go to the next request
            process.kill()
            process.wait()
            raise
        finally:
            timer.cancel()
        if not succeeded:
            raise ChildError(_one_line(answer))
        return answer

    def printed(self) -> str:
        """The end of what the child has logged."""
        with self._lock:
            if self._log.closed:
                return ""
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 4000))
            return self._log.read().decode(errors="replace")

    def _cause_of_death(self) -> str:
        code = self._process.returncode
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        if self._closed:
            return "the process was stopped"
        lines = self.printed().strip().splitlines()
        return f"the process died ({how})" + (f" after: {_one_line(lines[-1])}" if lines else "")

    def _reap(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout, self._log):
            with contextlib.suppress(OSError):
                assert stream is not None
                stream.close()

    def kill(self) -> None:
        """Tell the child to end, without waiting for it."""
        self._process.kill()

    def close(self) -> None:
        """End the child. This is safe while another thread waits for an answer."""
        with self._lock:
            self._closed = True
            self._reap()


def first_line(error: BaseException) -> str:
    """The first line of an error's message."""
    return str(error).strip().partition("\n")[0]


def _one_line(text: str) -> str:
    return textwrap.shorten(_CLUTTER.sub("", text), 500, placeholder=" ...")
