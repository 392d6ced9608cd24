"""The failures that users can act on, each with its exit code."""

from __future__ import annotations

import errno
from typing import Any

NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG  # how a full disk shows


class IrconvError(Exception):
    """A refusal with a stated cause. Any other exception is a bug in irconv."""

    exit_code: int


class VerificationError(IrconvError):
    """The built model does not match its source, or the comparison shows nothing."""

    exit_code = 1

    def __init__(self, message: str, report: Any = None) -> None:
        """`report` is what the call would have returned."""
        super().__init__(message)
        self.report = report


class UsageError(IrconvError):
    """The options do not fit the model or the output folder."""

    exit_code = 2


class SourceError(IrconvError):
    """The source cannot be read, is invalid or is past a stated limit."""

    exit_code = 3


class UnsupportedError(IrconvError):
    """The target cannot express some of the source's nodes."""

    exit_code = 4


class SetupError(IrconvError):
    """The machine lacks a framework, a GPU, disk space or write access."""

    exit_code = 5
