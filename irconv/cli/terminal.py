"""Who may write to the terminal while a command runs, and how a command ends."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from irconv.core.errors import BUG, NO_ROOM, IrconvError, SetupError, VerificationError

LONGEST_LINE = 2000  # characters; a model's names can be of any length

_received: list[int] = []  # the signals that told the running command to stop


def printable(text: str) -> str:
    """Text from a model, with all that could steer a terminal spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_json(result: Any) -> None:
    """All that `--json` puts on standard output."""
    print(json.dumps(result, indent=2))


@contextlib.contextmanager
def failures(debug: bool, as_json: bool) -> Iterator[None]:
    """Turn an exception into a few lines and an exit code, once all clean-up has run.

    With `as_json`, standard output gets the failure's report or, if it has none, the error.
    """

    def end(message: str, code: int, result: Any) -> NoReturn:
        if as_json:
            with contextlib.suppress(OSError):  # the message on standard error still counts
                print_json(result)
                sys.stdout.flush()
        _exit(message, code, debug)

    _received.clear()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _stop)
    try:
        try:
            yield
            sys.stdout.flush()
        except Exception:
            _heed_signals()  # a library may have made an error of its own out of the interruption
            raise
    except KeyboardInterrupt:
        code = 128 + (_received[0] if _received else signal.SIGINT)
        end("Interrupted.", code, {"error": {"kind": "Interrupted", "message": "Interrupted."}})
    except BrokenPipeError:
        raise  # Typer ends quietly when the reader has gone
    except IrconvError as error:
        report = error.report if isinstance(error, VerificationError) else None
        result = {"error": error.to_json()} if report is None else report.to_json()
        end(f"error: {error}", error.exit_code, result)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:  # as for standard output
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try again as it exits
            _exit(f"error: {error.strerror}.", SetupError.exit_code, debug)
        cause = f"{type(error).__name__}: {error}".splitlines()[:5]
        advice = "This is a bug in irconv. Please report it with the output of --debug."
        text = "\n".join([*cause, *getattr(error, "__notes__", ()), advice])
        end(f"internal error: {text}", BUG, {"error": {"kind": "InternalError", "message": text}})


def _stop(number: int, frame: object) -> NoReturn:
    _received.append(number)
    raise KeyboardInterrupt


def _heed_signals() -> None:
    if _received:
        raise KeyboardInterrupt


def _exit(message: str, code: int, debug: bool) -> NoReturn:
    for line in ((traceback.format_exc() if debug else "") + message).split("\n"):
        ending = " ..." if len(line) > LONGEST_LINE else ""
        print(printable(line[:LONGEST_LINE]) + ending, file=sys.stderr)
    sys.exit(code)


@contextlib.contextmanager
def working(debug: bool) -> Iterator[Callable[[str], object]]:
    """Silence the frameworks, and give a function that shows the current step on a terminal."""
    with contextlib.ExitStack() as stack:
        screen = stack.enter_context(os.fdopen(os.dup(2), "w"))
        if not debug:
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        sink = screen if debug else stack.enter_context(open(os.devnull, "w"))  # noqa: PTH123
        for descriptor in (1, 2):
            stack.enter_context(_redirected(descriptor, sink.fileno()))
        if debug or not screen.isatty():
            yield lambda step: _heed_signals()  # a finaliser or a bare `except` can swallow one
            return

        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner

        spinner = Spinner("dots", "Starting")
        live = Live(
            spinner,
            console=Console(file=screen),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        stack.enter_context(live)

        def show(step: str) -> None:
            _heed_signals()
            spinner.update(text=step)

        yield show


@contextlib.contextmanager
def _redirected(descriptor: int, sink: int) -> Iterator[None]:
    """By descriptor, since C++ code and child processes know nothing of `sys.stderr`."""
    saved = os.dup(descriptor)
    try:
        os.dup2(sink, descriptor)
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os.dup2(saved, descriptor)
        os.close(saved)
