"""Traces a module again, at other sizes or with rewritten code, until a trace holds for all."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from irconv.core.constraints import Condition, Constraints
from irconv.core.errors import SourceError, UsageError
from irconv.frontends.pytorch.calls import Sizes
from irconv.frontends.pytorch.sizes import recompiling

MOST_REWRITES = 3  # code past a rewritten line may test a size too

Result = TypeVar("Result")


@dataclass
class Attempt:
    """One trace, with what it showed. The function that makes the trace fills this in."""

    at: Sizes
    usual: Sizes | None = None  # set if `at` is unusual, so that the trace must hold here too
    excluded: list[Sizes] = field(default_factory=list)  # where the graph gave another result
    guard_lines: set[recompiling.Line] = field(default_factory=set)
    is_dead_end: bool = False  # the graph does not even run at the usual sizes


@dataclass
class Retries(Generic[Result]):
    """`convert` raises a `UsageError` if its trace holds only for some sizes."""

    convert: Callable[[Attempt], Result]
    constraints: Constraints
    example_sizes: Callable[[], Iterable[Sizes]]
    _attempts: list[Attempt] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._branches = list(self.constraints.branches)

    def run(self, at: Sizes, may_rewrite: bool) -> Result:
        """After a refusal, the code that tested or fixed a size is rewritten to compute with it."""
        try:
            return self._at_any_sizes(at)
        except UsageError as error:
            refusal = error
        lines: set[recompiling.Line] = set()
        for _ in range(MOST_REWRITES if may_rewrite else 0):
            found = (attempt.guard_lines for attempt in self._attempts if not attempt.is_dead_end)
            known, lines = lines, lines.union(*found)
            if lines == known:
                break
            with recompiling.rewritten(lines) as has_changed:
                if not has_changed:
                    break
                try:
                    result = self._at_any_sizes(at)
                except SourceError:
                    break
                except UsageError as error:
                    refusal = refusal if refusal.suggestions or not error.suggestions else error
                    continue
            # No guard marks the old branch now, but verification should run both its sides.
            self.constraints.branches += [Condition.parse(text) for _, text in refusal.suggestions]
            return result
        raise refusal

    def _at_any_sizes(self, at: Sizes) -> Result:
        """The trace may hit a special case, as in `if length <= limit: return x`.

        So a refused trace is tried again at other sizes, whose path may be right for every size.
        """
        try:
            return self._try(first := Attempt(at))
        except UsageError:
            other = self._other_sizes(first)
            if other and not any(x.is_dead_end and x.at == other for x in self._attempts):
                with contextlib.suppress(UsageError, SourceError):
                    return self._try(Attempt(other, usual=at))
            raise

    def _try(self, attempt: Attempt) -> Result:
        self.constraints.branches = list(self._branches)
        self._attempts.append(attempt)
        return self.convert(attempt)

    def _other_sizes(self, refused: Attempt) -> Sizes | None:
        """Sizes on the other side of the guards. At 1, PyTorch assumes more, so that comes last."""
        at, beyond = refused.at, refused.excluded
        if not beyond:
            others = (x for x in self.example_sizes() if x != at and not _shrinks_to_one(at, x))
            return next(others, None)
        # Two lengths may each have a special case, so first all sizes move at once.
        moved = [item for sizes in beyond[::-1] for item in sizes.items()]
        larger = {name: size for name, size in moved if size > at[name]}
        smaller = {name: size for name, size in moved if size < at[name]}
        joint = [{**at, **sizes} for sizes in (larger, smaller) if len(sizes) > 1]
        choices = filter(self.constraints.allow, (*joint, *beyond))
        return min(choices, key=lambda sizes: _shrinks_to_one(at, sizes), default=None)


def _shrinks_to_one(before: Sizes, after: Sizes) -> bool:
    return any(size == 1 < before[name] for name, size in after.items())
