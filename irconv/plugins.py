"""Users' own passes, decompositions and targets.

A plugin is a function that takes a `Plugin`: `register` in a file, or an installed package's entry
point in the group `irconv.plugins`. What it adds lasts for one command.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from irconv import backends
from irconv.core.errors import IrconvError, UsageError
from irconv.core.files.paths import usable
from irconv.core.host import process, user_code

if TYPE_CHECKING:
    import onnx_ir as ir

    from irconv.core.interfaces.target import Target
    from irconv.passes.manager import Goal, Pass

GROUP = "irconv.plugins"
Function = TypeVar("Function", bound=Callable[..., Any])
Files = str | Path | Iterable[str | Path] | None


class UserCodeFailed(UsageError):
    """A plugin or an edit raised an exception, which is this error's `__cause__`."""


@dataclass
class Loaded:
    """What the plugins of the running command have added."""

    files: list[Path] = field(default_factory=list)
    places: dict[str, str] = field(default_factory=dict)  # for each pass, the one that it precedes
    references: dict[str, Callable[..., Any] | None] = field(default_factory=dict)  # by operator


_stack: list[Loaded] = []


def current() -> Loaded:
    """The plugins of the running command. Outside a command there are none."""
    return _stack[-1] if _stack else Loaded()


@contextlib.contextmanager
def loaded(files: Files = ()) -> Iterator[None]:
    """Register the installed plugins and those in `files` for this context. It may be nested."""
    outer = current()
    given = [files] if isinstance(files, str | Path) else files or ()
    paths = [path for path in map(usable, given) if path.resolve() not in outer.files]
    state = Loaded(list(outer.files), dict(outer.places), dict(outer.references))
    with contextlib.ExitStack() as undo:
        installed = () if _stack else importlib.metadata.entry_points(group=GROUP)
        _stack.append(state)
        undo.callback(_stack.pop)
        for entry in installed:
            with blamed(f"The installed plugin {entry.name!r}"):
                entry.load()(Plugin(entry.name, state, undo))
        for path in dict.fromkeys(paths):
            register = function_in(path, "register", "--plugin")
            with blamed(f"The plugin {path}"):
                register(Plugin(path.name, state, undo))
            state.files.append(path.resolve())
        yield


class Plugin:
    """The argument of a plugin's `register` function."""

    def __init__(self, name: str, state: Loaded, undo: contextlib.ExitStack) -> None:
        self._name, self._state, self._undo = name, state, undo

    def decomposition(
        self, operator: str, *, reference: Callable[..., Any] | None = None
    ) -> Callable[[Function], Function]:
        """Decorates `rule(b, node, *inputs, **attributes)`, which spells an operator out.

        `reference(*arrays, **attributes)` computes the operator in NumPy, to check the rule.
        """
        from irconv.core.ops.support import Table
        from irconv.passes.decompose import DECOMPOSITIONS

        def register(rule: Function) -> Function:
            own, known = Table(), DECOMPOSITIONS.entries
            guarded = blamed(f"The decomposition of {operator} in {self._name}")(rule)
            own.on(operator, outputs=None, needs_ranks=False)(guarded)
            self._set(known, operator, [*own.entries[operator], *known.get(operator, ())])
            self._state.references[operator] = reference
            return rule

        return register

    def graph_pass(self, name: str, *, before: str = "legalise") -> Callable[[Function], Function]:
        """Decorates `run(model)`, which changes an `onnx_ir.Model` but not what it computes."""
        from irconv.passes.manager import PASSES, Pass
        from irconv.passes.snapshot import snapshot

        if name in PASSES or not re.fullmatch(r"[a-z][a-z0-9-]*", name):
            raise ValueError(f"a pass needs a new name in the form 'my-pass', not {name!r}")
        if before not in PASSES:
            raise ValueError(f"there is no pass {before!r} to run before")

        def register(run: Function) -> Function:
            summary = (inspect.getdoc(run) or f"From {self._name}").splitlines()[0].rstrip(".")
            guarded = blamed(f"The pass {name} in {self._name}")(run)

            def run_and_compare(model: ir.Model, goal: Goal) -> bool:
                before = snapshot(model)
                return guarded(model) is True or snapshot(model) != before

            self._set(PASSES, name, Pass(name, summary, run_and_compare))
            self._state.places[name] = before
            return run

        return register

    def target(self, target: Target) -> None:
        """Offer a target under its `name`."""
        from irconv.core.interfaces.target import Target

        if not isinstance(target, Target):
            raise TypeError(f"a target is an instance of a Target, not {target!r}")
        if target.name in backends.names():
            raise ValueError(f"there is a target {target.name!r} already")
        self._set(backends.ADDED, target.name, target)

    def _set(self, table: MutableMapping[str, Any], key: str, item: Any) -> None:
        if key in table:
            self._undo.callback(table.__setitem__, key, table[key])
        else:
            self._undo.callback(table.pop, key)
        table[key] = item


def with_added(names: Sequence[str]) -> list[str]:
    """Insert the plugins' passes into a list of pass names."""
    ordered = list(names)
    for name, before in current().places.items():
        ordered.insert(ordered.index(before if before in ordered else "legalise"), name)
    return ordered


def plan(goal: Goal, chosen: Sequence[str] | None, skipped: Sequence[str]) -> list[Pass]:
    """Like `manager.plan`, but the default pipeline includes the plugins' passes."""
    from irconv.passes import manager

    return manager.plan(goal, chosen, skipped, with_added(manager.DEFAULT_ORDER))


def function_in(path: Path, name: str, flag: str) -> Callable[..., Any]:
    """Import a user's file and return its function `name`. Errors mention `flag`."""
    if not path.is_file():
        raise UsageError(f"{flag}: there is no file {path}.")
    found = getattr(user_code.import_file(path), name, None)
    if not callable(found):
        raise UsageError(f"{flag}: {path} defines no function {name!r}.")
    return found


@contextlib.contextmanager
def blamed(what: str) -> Iterator[None]:
    """Report an exception in a user's code as a usage error, not as a bug in irconv."""
    process.note_libraries()
    try:
        yield
    except IrconvError:
        raise
    except Exception as error:
        raise UserCodeFailed(
            f"{what} failed: {type(error).__name__}: {error}\n--debug shows where."
        ) from error
