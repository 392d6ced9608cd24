"""Builds a model to see how it fails, and tells whether two failures are the same."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from irconv import backends, plugins
from irconv.core.errors import IrconvError, SetupError, UsageError
from irconv.core.files.user_data import Data
from irconv.driver import reference
from irconv.driver.compile import Plan, compile
from irconv.driver.load import Importer
from irconv.options import Options, SourceOptions
from irconv.verification import Verification, Verifier
from irconv.verification.context import CheckFailed

# In another library's message, what differs between a model and a part: names, shapes and numbers.
_PARTICULARS = re.compile(r""": ['"].*|'[^']*'|"[^"]*"|\[[^\]]*\]|\([^)]*\)|(?<!\w)-?\d[\d.e+-]*""")


@dataclass(frozen=True)
class Failure:
    """How a build failed."""

    kind: Literal["refusal", "crash", "mismatch"]
    message: str
    causes: tuple[str, ...]  # free of names and sizes

    def repeats(self, other: Failure) -> bool:
        """Whether this has the other's first cause."""
        return self.kind == other.kind and other.causes[0] in self.causes


class Attempts:
    """Builds that leave nothing behind."""

    def __init__(self, options: Options) -> None:
        self.count = 0
        self.last_check: Verification | None = None
        self.target = backends.target(options.target)
        self.options = options
        choices = options.io_layout, options.trainable, options.passes, options.skip_passes
        self._plan = Plan.of(self.target, *choices, options.precision)

    def failure(self, path: Path, verify: bool, data: Data | None = None) -> Failure | None:
        """None also where the check shows nothing. Ports or data that do not fit raise."""
        self.count, self.last_check, options = self.count + 1, None, self.options
        settings = dataclasses.replace(options.settings, data=data)
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="irconv-")))
            verifier = stack.enter_context(Verifier(self.target, settings)) if verify else None
            importer = Importer(path, SourceOptions(trainable=options.trainable))
            try:
                model = importer.enter()
                defined = reference.start(verifier, importer, model, lift=True)
                compile(model, self._plan)
                emitted = self.target.emit(model, folder, path.name)
                if verifier is not None:
                    self.last_check = verifier.check_files(folder, emitted)
                    defined.check(verifier, self.last_check)
            except (SetupError, OSError, MemoryError, ModuleNotFoundError):
                raise  # the machine's, not the model's
            except plugins.UserCodeFailed as error:
                return _crash(error.__cause__ or error)
            except UsageError:
                raise
            except IrconvError as error:
                return _refusal(error)
            except Exception as error:
                return _crash(error)
        return _mismatch(self.last_check, verifier.failure if verifier else None)


def _refusal(error: IrconvError) -> Failure:
    headline = str(error).partition("\n")[0]
    listed = [f"  {text}: {', '.join(map(repr, names))}" for text, names in error.problems.items()]
    causes = tuple(error.problems) or (_origin(error),)
    return Failure("refusal", "\n".join([headline, *listed]), causes)


def _crash(error: BaseException) -> Failure:
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    cause = [type(error).__name__, *(f"{frame.filename}:{frame.lineno}" for frame in frames)]
    lines = [f"{type(error).__name__}: {error}".splitlines()[0], *getattr(error, "__notes__", ())]
    return Failure("crash", "\n".join(lines), (" ".join(cause),))


def _mismatch(check: Verification | None, error: Exception | None) -> Failure | None:
    if check is None or check.status != "failed":
        return None
    # Wrong values take many forms on their way to an output. A wrong shape or dtype stays one.
    causes: list[str] = [item.differs_in for item in check.tensors if item.differs_in]
    causes = causes or [_origin(error) if error else str(check.blame)]
    return Failure("mismatch", check.message.splitlines()[0], tuple(causes))


def _origin(error: BaseException) -> str:
    """Where irconv raised the error, followed by any message of another library that caused it."""
    if isinstance(error, IrconvError | CheckFailed):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = _origin(error.__cause__) if error.__cause__ else ""
        return f"{frame.filename}:{frame.lineno} {cause}"
    return _PARTICULARS.sub("", str(error).partition("\n")[0])
