"""Settles each guard of a trace: it is harmless, or the build is refused.

A guard is harmless if the graph gives the source's results on its other side too, or if the source
does not take those sizes.
"""

from __future__ import annotations

import math
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx_ir as ir

from irconv.core.constraints import Condition, Constraints
from irconv.core.constraints.wording import as_remainder
from irconv.core.errors import UsageError
from irconv.frontends.pytorch.calls import Sizes, shape_at
from irconv.frontends.pytorch.sizes import probes
from irconv.frontends.pytorch.sizes.comparison import Comparison, Verdict
from irconv.frontends.pytorch.sizes.guards import Guard, Trace

# Limits on one run, in elements: of all its tensors together, and of the largest.
MOST_FOR_OWN_GUARD = 2**30, 2**25
MOST_FOR_KERNEL_GUARD = 2**28, 2**25
MOST_IN_ONNX = 2**25, 2**23
# Code that guards against tensors this large only works around 32-bit indices.
INDEX_LIMIT = 2**31
LARGEST_EXAMPLE = 2**26  # elements of an input that is made only to be traced
MOST_RETRACES = 6


class Settler:
    """Runs the other side of each guard, and gathers the conditions that the graph needs."""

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
        self._claimed = Constraints(list(constraints.required))  # narrows with each finding
        self._guards: list[Guard] = []
        self._verdicts: dict[tuple[tuple[str, int], ...], Verdict] = {}
        self._needed: dict[str, str] = {}  # each condition's text, and why
        self._retraced: list[Sizes] = []
        self.excluded: list[Sizes] = []  # those that were run, and gave another result

    def settle(self, guards: Sequence[Guard]) -> None:
        """Those of the trace. The model's own that prove harmless become branches."""
        self._guards = sorted(guards, key=lambda guard: guard.place is None)
        if not all(guard.holds(self._base) for guard in guards):  # a squeeze met a 1
            self._try(self._base, MOST_FOR_OWN_GUARD)
        for guard in self._guards:
            if guard.place is None:
                self._settle_for_kernel(guard)
            elif self._settle_own(guard, self._base):
                self._add_branch(guard)
        # PyTorch assumes in many places that a free size is not 1, and records no guard.
        for name in self._base:
            sizes = self._claimed.nearest({**self._base, name: 1})
            if sizes and sizes[name] == 1:
                self._try(sizes, MOST_FOR_KERNEL_GUARD)

    def settle_in_onnx(self, guards: Sequence[Guard], model: ir.Model) -> None:
        """Those that the translation to ONNX added, which only the ONNX graph can show."""
        sides: list[Sizes] = []
        for guard in guards:
            found = probes.other_sides(guard, self._base, self._claimed)
            # A guard against a size of 1 only chooses between a view and a copy.
            if found := [way for way in found if any(1 not in sizes.values() for sizes in way)]:
                self._add_branch(guard)
                nearby = [sizes for way in found for sizes in probes.spread(way, self._base)]
                sides += [sizes for sizes in nearby if sizes not in sides][:3]
        sides = [sizes for sizes in sides if self._is_affordable(sizes, MOST_IN_ONNX)]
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
                "Or assume the opposite to convert the other case, or give numbers in --input."
            )

    def _settle_for_kernel(self, guard: Guard) -> None:
        """One run that agrees is enough: kernels choose between equal results."""
        if any(not guard.holds(sizes) for sizes in self._agreed()):
            return
        ways = probes.other_sides(guard, self._base, self._claimed)
        for way in ways:
            if self._first_taken(probes.spread(way, self._base), MOST_FOR_KERNEL_GUARD):
                return
        # `split` and its kin guard the number of their results, at sizes as large as the user's.
        for sizes in (way[0] for way in ways[:1] if self._can_trace(way[0])):
            if not self._is_affordable(sizes, MOST_FOR_KERNEL_GUARD):
                self._settle_without_running(sizes)

    def _settle_own(self, guard: Guard, base: Sizes) -> bool:
        """Say whether the source takes sizes on the other side, and the graph is right there."""
        taken: list[Sizes] = []
        for way in probes.other_sides(guard, base, self._claimed):
            if not self._claimed.allow(way[0]):
                continue
            if not self._is_affordable(way[0], MOST_FOR_OWN_GUARD):
                self._settle_without_running(way[0])
            elif near := self._first_taken(probes.spread(way, base), MOST_FOR_OWN_GUARD):
                self._first_taken(probes.farther(way, near)[:4], MOST_FOR_KERNEL_GUARD)
                taken.append(near)
        taken = [sizes for sizes in taken if self._claimed.allow(sizes)]
        if beyond := [sizes for sizes in taken if all(sizes[name] > 1 for name in guard.names)]:
            self._follow(beyond[0])
        return bool(taken)

    def _follow(self, sizes: Sizes) -> None:
        """The other side may have branches of its own, as in `if h > 100 and w > 100`."""
        if sizes in self._retraced or len(self._retraced) == MOST_RETRACES:
            return
        self._retraced.append(sizes)
        other = self._retrace(sizes)
        for guard in other.new_guards() if other else ():
            is_new = guard.place and not any(self._is_same(guard, old) for old in self._guards)
            if is_new and self._settle_own(guard, sizes):
                self._add_branch(guard)

    def _is_same(self, guard: Guard, other: Guard) -> bool:
        """Whether both come from one test in the source, whichever way it went."""
        own = guard.place, guard.names, guard.numbers
        return own == (other.place, other.names, other.numbers)

    def _settle_without_running(self, sizes: Sizes) -> None:
        """The sizes are too large to run. A second trace may show that nothing changes there."""
        if self._trace.elements(sizes)[1] >= INDEX_LIMIT:
            return
        if not self._can_trace(sizes):
            self._exclude(sizes, "is too large to try")
        elif (other := self._retrace(sizes)) and not other.has_same_graph(self._trace):
            self._exclude(sizes, "takes another path")

    def _can_trace(self, sizes: Sizes) -> bool:
        shapes = self._comparison.shapes.values()
        return max(math.prod(shape_at(shape, sizes)) for shape in shapes) <= LARGEST_EXAMPLE

    def _first_taken(self, sides: Iterable[Sizes], limits: tuple[int, int]) -> Sizes | None:
        """Try sizes until the source takes some."""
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
        """Within the limits, or not much larger than the sizes of the trace."""
        needed, usual = self._trace.elements(sizes), self._trace.elements(self._base)
        return all(n <= max(most, 2 * u) for n, u, most in zip(needed, usual, limits, strict=True))

    def _agreed(self) -> list[Sizes]:
        return [dict(key) for key, verdict in self._verdicts.items() if verdict is Verdict.AGREES]

    def _exclude(self, sizes: Sizes, problem: str = "gives another result") -> None:
        """Find the condition that keeps out sizes at which the graph is not shown to be right."""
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
            condition, names, place = None, moved, None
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
    """A U-Net has one condition for each level, and together they ask for a multiple."""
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
