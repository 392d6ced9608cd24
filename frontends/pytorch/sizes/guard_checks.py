"""Checks that each guard of a trace is harmless, and refuses the build otherwise.

A guard is harmless if the graph still gives the source's results at sizes that violate it, or if
the source does not accept those sizes.
"""

from __future__ import annotations

import math
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx_ir as ir

from irconv.core.constraints import Condition, Constraints
from irconv.core.constraints.search import as_remainder
from irconv.core.errors import UsageError
from irconv.frontends.pytorch.calls import Sizes, shape_at
from irconv.frontends.pytorch.sizes import probes
from irconv.frontends.pytorch.sizes.comparison import Comparison, Verdict
from irconv.frontends.pytorch.sizes.guards import SQUEEZE, Guard, Trace

# Limits on one run, in elements: of all its tensors together, and of the largest.
MODEL_GUARD_LIMITS = 2**30, 2**25
KERNEL_GUARD_LIMITS = 2**28, 2**25
ONNX_LIMITS = 2**25, 2**23
# Code that guards against tensors this large only works around 32-bit indices.
INDEX_LIMIT = 2**31
LARGEST_EXAMPLE = 2**26  # elements of an input that is made only to be traced
MOST_RETRACES = 6


class GuardChecker:
    """Runs the model at sizes that violate each guard, and collects the conditions it needs."""

    def __init__(
        self,
        trace: Trace,
        comparison: Comparison,
        constraints: Constraints,
        retrace: Callable[[Sizes], Trace | None],
    ) -> None:
        """`retrace` traces the source at other sizes, and gives None if that fails."""
        self._trace, self._comparison, self._retrace = trace, comparison, retrace
        self._constraints, self._base = constraints, comparison.traced_at
        self._claimed = Constraints(list(constraints.required))  # narrows as conditions are found
        self._guards: list[Guard] = []
        self._verdicts: dict[tuple[tuple[str, int], ...], Verdict] = {}
        self._needed: dict[str, str] = {}  # each condition's text, and why
        self._retraced: list[Sizes] = []
        self._compared: list[Sizes] = []  # where a second trace took the place of a run
        self.excluded: list[Sizes] = []  # sizes that were run and gave another result

    def check(self, guards: Sequence[Guard]) -> None:
        """Check the trace's guards. A harmless one from the model's code is noted as a branch."""
        self._guards = sorted(guards, key=lambda guard: guard.place is None)
        if not all(
            guard.holds(self._base) for guard in guards
        ):  # a squeezed axis was 1 in the trace
            self._try(self._base, MODEL_GUARD_LIMITS)
        for guard in self._guards:
            if guard.place is None:
                self._check_kernel_guard(guard)
            elif self._check_model_guard(guard, self._base):
                self._add_branch(guard)
        # PyTorch assumes in many places that a free size is not 1, and records no guard.
        for name in self._base:
            sizes = self._claimed.nearest({**self._base, name: 1})
            if sizes and sizes[name] == 1:
                self._try(sizes, KERNEL_GUARD_LIMITS)

    def check_at(self, sizes: Sizes) -> None:
        """Check these sizes, whether or not they violate a guard."""
        self._try(sizes, MODEL_GUARD_LIMITS)

    def check_in_onnx(self, guards: Sequence[Guard], model: ir.Model) -> None:
        """Check the guards that the translation added, by running the ONNX graph."""
        sides: list[Sizes] = []
        for guard in guards:
            found = probes.violating_sizes(guard, self._base, self._claimed)
            # A guard against a size of 1 only chooses between a view and a copy.
            if found := [way for way in found if any(1 not in sizes.values() for sizes in way)]:
                self._add_branch(guard)
                nearby = [sizes for way in found for sizes in probes.candidates(way, self._base)]
                sides += [sizes for sizes in nearby if sizes not in sides][:3]
        sides = [sizes for sizes in sides if self._is_affordable(sizes, ONNX_LIMITS)]
        if sides:
            self._guards = [*guards, *self._guards]
            for sizes in self._comparison.onnx_differs(model, sides):
                self._exclude(sizes)

    def refuse_if_needed(self) -> None:
        """Raise a `UsageError` with the flags to paste, if the graph holds only for some sizes."""
        if needed := _merged(self._needed):
            lines = [f"  {text}: {why}" for text, why in needed.items()]
            flags = " ".join(f"--assume {shlex.quote(text)}" for text in needed)
            raise UsageError(
                "The exported graph matches the model only at some sizes:\n"
                + "\n".join(lines)
                + f"\nBuild for these sizes with:\n  {flags}\n"
                "Or assume the opposite to convert the other case, or give numbers in --input.",
                option="assume",
                suggestions=[("--assume", text) for text in needed],
            )

    def _check_kernel_guard(self, guard: Guard) -> None:
        """One agreeing run is enough, as a kernel only chooses between equivalent paths."""
        if any(not guard.holds(sizes) for sizes in self._agreed()):
            return
        ways = probes.violating_sizes(guard, self._base, self._claimed)
        for way in ways:
            if self._first_accepted(probes.candidates(way, self._base), KERNEL_GUARD_LIMITS):
                return
        # Operators like `split` guard the number of their results, which may change at large sizes.
        for sizes in (way[0] for way in ways[:1] if self._can_trace(way[0])):
            if not self._is_affordable(sizes, KERNEL_GUARD_LIMITS):
                self._check_without_running(sizes)

    def _check_model_guard(self, guard: Guard, base: Sizes) -> bool:
        """Check a guard from the model's code. True if it is violated at sizes that work."""
        taken: list[Sizes] = []
        for way in probes.violating_sizes(guard, base, self._claimed):
            if not self._claimed.allow(way[0]):
                continue
            if self._trace.has_paths and guard.place == SQUEEZE:
                self._exclude(way[0], "may give another result")
            elif self._trace.has_paths or not self._is_affordable(way[0], MODEL_GUARD_LIMITS):
                self._check_without_running(way[0])
            elif near := self._first_accepted(probes.candidates(way, base), MODEL_GUARD_LIMITS):
                self._first_accepted(probes.farther(way, near)[:4], KERNEL_GUARD_LIMITS)
                taken.append(near)
        taken = [sizes for sizes in taken if self._claimed.allow(sizes)]
        if beyond := [sizes for sizes in taken if all(sizes[name] > 1 for name in guard.names)]:
            self._follow(beyond[0])
        return bool(taken)

    def _follow(self, sizes: Sizes) -> None:
        """Retrace at these sizes to find further guards, as in `if h > 100 and w > 100`."""
        if sizes in self._retraced or len(self._retraced) == MOST_RETRACES:
            return
        self._retraced.append(sizes)
        other = self._retrace(sizes)
        for guard in other.new_guards() if other else ():
            is_new = guard.place and not any(self._is_same(guard, old) for old in self._guards)
            if is_new and self._check_model_guard(guard, sizes):
                self._add_branch(guard)

    def _is_same(self, guard: Guard, other: Guard) -> bool:
        """Whether both guards come from the same test in the source, whichever way it went."""
        own = guard.place, guard.names, guard.numbers
        return own == (other.place, other.names, other.numbers)

    def _check_without_running(self, sizes: Sizes) -> None:
        """Where a run costs too much or shows too little, compare a second trace instead."""
        if sizes in self._compared or self._trace.elements(sizes)[1] >= INDEX_LIMIT:
            return
        self._compared.append(sizes)  # each layer of a model repeats the guard
        if not self._can_trace(sizes):
            self._exclude(sizes, "is too large to try")
        elif (other := self._retrace(sizes)) and not other.has_same_graph(self._trace):
            self._exclude(sizes, "takes another path")

    def _can_trace(self, sizes: Sizes) -> bool:
        shapes = self._comparison.shapes.values()
        return max(math.prod(shape_at(shape, sizes)) for shape in shapes) <= LARGEST_EXAMPLE

    def _first_accepted(self, sides: Iterable[Sizes], limits: tuple[int, int]) -> Sizes | None:
        """Try the sizes in turn, and return the first that the source accepts."""
        tried = (sizes for sizes in sides if self._try(sizes, limits) is not Verdict.REJECTED)
        return next(tried, None)

    def _try(self, sizes: Sizes, limits: tuple[int, int]) -> Verdict:
        key = tuple(sizes.items())
        if key not in self._verdicts:
            if not self._claimed.allow(sizes) or not self._is_affordable(sizes, limits):
                return Verdict.REJECTED
            self._verdicts[key] = self._comparison.verdict(sizes)
            if self._verdicts[key] is Verdict.DIFFERS:
                self._exclude(sizes)
        return self._verdicts[key]

    def _is_affordable(self, sizes: Sizes, limits: tuple[int, int]) -> bool:
        """Whether a run is within the limits, or at most twice as large as the traced one."""
        needed, usual = self._trace.elements(sizes), self._trace.elements(self._base)
        return all(n <= max(most, 2 * u) for n, u, most in zip(needed, usual, limits, strict=True))

    def _agreed(self) -> list[Sizes]:
        return [dict(key) for key, verdict in self._verdicts.items() if verdict is Verdict.AGREES]

    def _exclude(self, sizes: Sizes, problem: str = "gives another result") -> None:
        """Require a condition that rules out these sizes, at which the graph may be wrong."""
        if not self._claimed.allow(sizes):
            return
        broken, agreed = [g for g in self._guards if not g.holds(sizes)], self._agreed()
        broken.sort(key=lambda guard: not all(map(guard.holds, agreed)))
        moved = [name for name, size in sizes.items() if size != self._base[name]]
        if broken:
            condition, names, place = broken[0].condition(), broken[0].names, broken[0].place
        elif units := [name for name in moved if sizes[name] == 1]:
            condition, names, place = Condition.parse(f"{units[0]} > 1"), units, None
        else:
            condition, names, place = None, moved or list(sizes), None
        if condition is None:
            pins = (f"{name} == {self._base[name]}" for name in names)
            condition = Condition.parse(" and ".join(pins))
        shown = ", ".join(f"{name} = {size}" for name, size in sizes.items())
        self._needed[condition.text] = f"{shown} {problem}" + (f" (see {place})" if place else "")
        self._claimed.required.append(condition)
        if sizes != self._base and self._verdicts.get(tuple(sizes.items())) is Verdict.DIFFERS:
            self.excluded.append(sizes)

    def _add_branch(self, guard: Guard) -> None:
        branches = self._constraints.branches
        condition = guard.condition()
        if condition and condition.text not in [item.text for item in branches]:
            branches.append(condition)


def _merged(needed: Mapping[str, str]) -> dict[str, str]:
    """Join conditions into one multiple where possible. A U-Net has one for each level."""
    groups: dict[frozenset[str], list[Condition]] = {}
    for item in map(Condition.parse, needed):
        groups.setdefault(frozenset(item.names), []).append(item)
    result = {}
    for group in groups.values():
        if (joined := as_remainder(group)) is not None:
            result[joined.text] = needed[group[0].text]
        else:
            result |= {item.text: needed[item.text] for item in group}
    return result
