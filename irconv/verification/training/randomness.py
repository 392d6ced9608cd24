"""Pairs the random draws of the built files with those of the source."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from irconv.core.interfaces.trainee import HIGH, LOW, Draw, Step
from irconv.verification.training import noise, quantities
from irconv.verification.training.quantities import Session, Side

RATE_ERROR = 1e-4  # the tolerance for a rate that both sides state
MARGIN, HALF_MARGIN = 2e-3, 2e-2  # the tolerance for a rate that is found by probing
MOST_PLACES = 8  # how many hand-written masks are probed one by one
MOST_RATES_TRIED = 4

Spelled = dict[int, Draw]  # by the number of a uniform draw: the other side's mask


class DrawPairing:
    """Pairs draws. A dropout mask on one side may be uniform numbers on the other."""

    def __init__(self, session: Session) -> None:
        self._session = session
        want, got = _in_use(session.source, session.built), _in_use(session.built, session.source)
        is_same = session.source.trainee.framework == session.built.trainee.framework
        _take_pairs(want, got, lambda a, b: a.kind != "uniform" and _is_alike(a, b, is_same))
        self.uniforms: list[tuple[int, int]] = []  # uniform draws on both sides
        self._spelled: dict[str, Spelled] = {"source": {}, "built": {}}
        for index, other in _take_pairs(want, got, _may_be_one):
            own, theirs = session.source.step.draws[index], session.built.step.draws[other]
            if own.kind == theirs.kind:
                self.uniforms.append((index, other))
            elif own.kind == "uniform":
                self._spelled["source"][index] = theirs
            else:
                self._spelled["built"][other] = own
        self._unpaired = _unexplained(list(want.values()), list(got.values()))

    def settle(self) -> None:
        """Give spelled masks the level at which they keep everything, as the others do.

        That depends on the code: `rand() < keep` keeps low numbers, and `rand() > rate` high ones.
        """
        session = self._session
        draws = [(name, i) for name, indices in self._spelled.items() for i in indices]
        places = list(dict.fromkeys((x, self._side(x).step.draws[i].place) for x, i in draws))
        if not places:
            return
        lows: set[tuple[str, str]] = set()
        best, least = session, _distance(session)
        for turned in [places, *([place] for place in places[:MOST_PLACES] if places[1:])]:
            if least <= session.tolerance:
                break
            chosen = lows.symmetric_difference(turned)
            sides = {name: self._lowered(name, chosen) for name in self._spelled}
            tried = replace(session, source=sides["source"], built=sides["built"])
            if (distance := _distance(tried)) < least:
                best, least, lows = tried, distance, chosen
        session.source, session.built = best.source, best.built

    def _side(self, name: str) -> Side:
        return getattr(self._session, name)

    def _lowered(self, name: str, places: set[tuple[str, str]]) -> Side:
        side = self._side(name)
        lows = [i for i in self._spelled[name] if (name, side.step.draws[i].place) in places]
        return side.at(dict.fromkeys(lows, LOW)) if lows else side

    def problems(self) -> Iterator[str]:
        """Describe unpaired draws and wrong rates. Call `settle` first."""
        if any(self._unpaired):
            yield _unpaired(*self._unpaired)
        for name in self._spelled:
            yield from self._wrong_rates(name)

    def _wrong_rates(self, name: str) -> Iterator[str]:
        """Test each rate: the mask must keep just inside it, and drop just outside it."""
        side, margin = self._side(name), HALF_MARGIN if self._session.is_half else MARGIN
        rates = {i: x.rate for i, x in self._spelled[name].items() if x.rate is not None}

        def level(index: int, share: float) -> float:
            share = min(max(share, 0), 1)
            keeps_low = side.plan.levels.get(index) == LOW
            return min(1 - share if keeps_low else share, HIGH)

        inside = {i: level(i, rate + margin) for i, rate in rates.items()}
        if inside and _changes(side, inside):
            index = next((i for i in inside if _changes(side, {i: inside[i]})), min(inside))
            yield self._wrong_rate(name, index, "more")
        distinct = list({rate: i for i, rate in rates.items() if rate > margin}.values())
        for index in distinct[:: max(1, math.ceil(len(distinct) / MOST_RATES_TRIED))]:
            keeps = not _changes(side, {index: level(index, rates[index] - margin)})
            if keeps and _changes(side, {index: level(index, 0)}):
                yield self._wrong_rate(name, index, "less")

    def _wrong_rate(self, name: str, index: int, how: str) -> str:
        mask, own = self._spelled[name][index], self._side(name).step.draws[index]
        stated = f"{_described(mask)}{_where(mask)}"
        found = f"a rate of {how} than {mask.rate:.6g}{_where(own)}"
        got, want = (stated, found) if name == "source" else (found, stated)
        return f"A random layer differs: got {got}, expected {want}."


def _in_use(side: Side, other: Side) -> dict[int, Draw]:
    """A side's draws by index, except unused ones that the other side lacks."""
    draws = dict(enumerate(side.step.draws))
    surplus = Counter(x.count for x in draws.values()) - Counter(x.count for x in other.step.draws)
    lows = {index: LOW for index, draw in draws.items() if draw.kind == "uniform"}
    lowered = functools.cache(lambda: side.at(lows))  # another mask may be hiding this branch
    for index, draw in list(draws.items()):
        if not (draw.count and surplus[draw.count]) or _changes(side, {index: LOW}):
            continue
        if not lows or not _changes(lowered(), {index: HIGH if index in lows else LOW}):
            surplus[draw.count] -= 1
            del draws[index]
    return draws


def _unexplained(want: list[Draw], got: list[Draw]) -> tuple[list[Draw], list[Draw]]:
    """A build makes rare distributions, such as the exponential one, from common numbers."""
    stated = [draw for draw in got if draw.kind in ("mask", "layer")]
    if len(stated) < len(got) and any(draw.kind == "other" for draw in want):
        return [draw for draw in want if draw.kind != "other"], stated
    return want, got


def _take_pairs(left: dict[int, Draw], right: dict[int, Draw], fit: Any) -> list[tuple[int, int]]:
    """Remove and return the pairs that fit. Layers of the same name are paired first."""
    pairs = []
    for needs_name in (True, False):
        for index, draw in list(left.items()):
            named = (j for j, x in right.items() if not needs_name or _is_namesake(draw, x))
            if (other := next((j for j in named if fit(draw, right[j])), None)) is not None:
                del left[index], right[other]
                pairs.append((index, other))
    return pairs


def _is_namesake(a: Draw, b: Draw) -> bool:
    return len({x.owner.replace(".", "_").replace("/", "_") for x in (a, b)}) == 1


def _is_alike(a: Draw, b: Draw, with_settings: bool) -> bool:
    """Whether two draws match. Keras 2 and 3 store settings differently, so those are optional."""
    is_same_rate = a.rate == b.rate or (a.rate and b.rate and abs(a.rate - b.rate) <= RATE_ERROR)
    is_same = (a.kind, a.count, a.name) == (b.kind, b.count, b.name) and bool(is_same_rate)
    return is_same and (not with_settings or a.settings == b.settings)


def _may_be_one(a: Draw, b: Draw) -> bool:
    return a.count == b.count and {a.kind, b.kind} in ({"uniform"}, {"uniform", "mask"})


def _distance(session: Session) -> float:
    """How far the sides are apart. Gradients count, as a branch may have zero weights."""
    want, got = session.source.step, session.built.step
    distance = 0.0
    for items in (quantities.outputs(session), quantities.gradients(session)):
        deviations = [noise.deviation(item, want, got) for item in items]
        size = sum(item.norm for item in deviations)
        distance += min(sum(item.error_norm for item in deviations) / (size or 1.0), 1e30)
    return distance


def _changes(side: Side, levels: dict[int, float]) -> bool:
    return not _are_equal(side.step, side.run(levels, feeds=side.plan.feeds[:1]))


def _are_equal(a: Step, b: Step) -> bool:
    if len(a.outputs) != len(b.outputs) or a.gradients.keys() != b.gradients.keys():
        return False
    pairs = [*zip(a.outputs, b.outputs, strict=True)]
    pairs += [(a.gradients[name], b.gradients[name]) for name in a.gradients]
    for x, y in (map(quantities.wide, pair) for pair in pairs):
        slack = 1e-5 * np.abs(x[np.isfinite(x)]).max(initial=0)  # threads add in any order
        if x.shape != y.shape or not np.allclose(x, y, 0, slack, equal_nan=True):
            return False
    return True


def _unpaired(want: Sequence[Draw], got: Sequence[Draw]) -> str:
    if not got:
        return f"A random layer is lost: got none, expected {_described(want[0])}{_where(want[0])}."
    if not want:
        return f"A random layer is extra: got {_described(got[0])}{_where(got[0])}, expected none."
    other = next((x for x in got if _is_namesake(x, want[0])), got[0])
    first = _described(other, want[0].settings) + _where(other)
    second = _described(want[0], other.settings) + _where(want[0])
    return f"A random layer differs: got {first}, expected {second}."


def _described(draw: Draw, usual: Any = None) -> str:
    if draw.kind == "layer":
        own = [f"{k}={x!r}" for k, x in draw.settings.items() if usual and usual.get(k) != x]
        return f"{draw.name}({', '.join(own)})" if own else draw.name
    if draw.kind == "mask":
        rate = "" if draw.rate is None else f" at a rate of {draw.rate:.6g}"
        return f"dropout{rate} with {draw.count} independent draws"
    return draw.name or f"{draw.count} {draw.kind} draws"


def _where(draw: Draw) -> str:
    owner = f" in {draw.owner!r}" if draw.owner else ""
    return f"{owner} ({draw.place})" if draw.place else owner
