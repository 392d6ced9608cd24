"""The failures that users can act on, each with its exit code."""

from __future__ import annotations

import copy
import errno
from collections.abc import Mapping, Sequence
from typing import Any, Self

NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG  # how a full disk shows
BUG = 70  # the exit code of any other exception


class IrconvError(Exception):
    """A refusal with a stated cause. Any other exception is a bug in irconv.

    Code decides by an error's class and fields, and never by its message.

    Attributes:
        option: The keyword of the option that is at fault or missing, if it is one option.
        suggestions: Flags that the message tells the user to add, each with its value.
        problems: What a target cannot take, each with the names of the nodes or layers.
    """

    exit_code: int

    def __init__(
        self,
        message: str,
        *,
        option: str | None = None,
        suggestions: Sequence[tuple[str, str]] = (),
        problems: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        super().__init__(message)
        self.option, self.suggestions = option, list(suggestions)
        self.problems = {text: list(names) for text, names in (problems or {}).items()}

    def reworded(self, message: str) -> Self:
        """A copy with the same class and fields, for a caller that knows more of the context."""
        other = copy.copy(self)
        other.args = (message,)
        return other

    def to_json(self) -> dict[str, Any]:
        """What `--json` prints under "error". Empty fields are left out."""
        public = next(kind for kind in type(self).__mro__ if IrconvError in kind.__bases__)
        fields = {"option": self.option, "suggestions": self.suggestions, "problems": self.problems}
        given = {name: value for name, value in fields.items() if value}
        return {"kind": public.__name__, "message": str(self), **given}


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


class InapplicableOption(UsageError):
    """The option is for another kind of source."""


class SourceError(IrconvError):
    """The source cannot be read, is invalid or is past a stated limit."""

    exit_code = 3


class UnsupportedError(IrconvError):
    """The target cannot express some of the source's nodes."""

    exit_code = 4


class SetupError(IrconvError):
    """The machine lacks a framework, a GPU, disk space or write access."""

    exit_code = 5
