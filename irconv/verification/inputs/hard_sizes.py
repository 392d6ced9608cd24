"""Sizes at which a model may take another path: small, large, and around each condition."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from irconv.core.constraints import Constraints
from irconv.verification.inputs import sizes as free_sizes
from irconv.verification.inputs.roles import Input
from irconv.verification.inputs.sizes import Sizes
from irconv.verification.inputs.trials import Purpose

SINGLE = Purpose("sizes", "a batch of 1")
MOST_LENGTHS = 4
MOST_BRANCHES = 16
# For inputs of one, two and three free axes, from the largest down. Strides up to 32 divide them.
_LARGE = (
    ((1056,), (544,), (288,), (160,)),
    ((480, 640), (224, 288), (128, 160)),
    ((96, 160, 128), (96, 128, 64)),
)
_HUGE = (((10240,), (5120,), (2560,)), ((1056, 1408), (800, 1056)), ())
_SMALL = ((1, 2), (3, 4, 8, 16))
_LONG_WINDOW = 800  # two more positions change a mean over so many by less than the tolerance
_LONG_FIRST_AXIS = (67, 19)  # the first axis may be time instead of a batch


@dataclass(frozen=True)
class SizeGoal:
    """Alternative sizes. The first that is affordable and that the model accepts is used."""

    purpose: Purpose
    choices: list[Sizes]
    budget: float = 1  # times the usual limit of cost
    is_needed: bool = False  # the graph is known to differ there


def goals(
    inputs: Sequence[Input],
    first: Sizes,
    constraints: Constraints,
    lengths: Sequence[int],
    try_huge: bool,
) -> Iterator[SizeGoal]:
    """The sizes worth trying. `try_huge` is for a second model, which may hide branches."""
    places = free_sizes.symbols(inputs)
    others = [name for name in first if places[name] >= 0]
    single = first | {name: 1 for name in first if places[name] < 0}

    def goal(purpose: Purpose, choices: Sequence[Sizes], budget: float = 1) -> SizeGoal:
        return SizeGoal(purpose, list(filter(None, map(constraints.nearest, choices))), budget)

    for condition in constraints.branches[:MOST_BRANCHES]:
        for side in (condition, condition.negated()) if condition.names <= first.keys() else ():
            starts = single, first, single | dict.fromkeys(others, 64)
            found = (constraints.nearest(start, [side]) for start in starts)
            purpose = Purpose("sizes", f"sizes at which {side.text}")
            yield SizeGoal(purpose, list(filter(None, found)), budget=8, is_needed=True)
    yield goal(SINGLE, [single])
    if others or any(len(item.shape or ()) > 3 for item in inputs):  # images come in batches
        batches = [name for name in first if name not in others]
        long = [first | dict.fromkeys(batches, size) for size in _LONG_FIRST_AXIS]
        yield goal(Purpose("sizes", "a long first axis"), long, 0.1)
        for row in _SMALL:
            least = [single | dict.fromkeys(others, size) for size in row]
            yield goal(Purpose("edge", "small sizes"), [x for x in least if _is_below(x, single)])
    else:
        others, places = list(first), dict.fromkeys(first, 0)

    if not others:
        return

    def filled(table: Sequence[Sequence[tuple[int, ...]]]) -> list[Sizes]:
        rows = table[min(max(places.values()), len(table) - 1)]
        return [single | {name: row[places[name] % len(row)] for name in others} for row in rows]

    large = filled(_LARGE)
    large.append(single | {name: 4 * first[name] for name in others})  # where sizes add up
    yield goal(Purpose("sizes", "large sizes"), [x for x in large if _is_below(single, x)])
    if try_huge:
        yield goal(Purpose("sizes", "very large sizes"), filled(_HUGE))
    for length in lengths[-MOST_LENGTHS:]:
        # Past a window, or at the end of a table, whose first rows may be set aside.
        sizes = length + 2, length, length - 2
        choices = [single | dict.fromkeys(others, size) for size in sizes]
        yield goal(Purpose("sizes", f"sizes near {length}"), choices)
    if lengths and (length := lengths[-1]) > _LONG_WINDOW:
        choices = [single | dict.fromkeys(others, length + length // part) for part in (4, 8)]
        yield goal(Purpose("sizes", f"sizes well past {length}"), choices)


def _is_below(sizes: Sizes, others: Sizes) -> bool:
    return sizes != others and all(sizes[name] <= others[name] for name in sizes)
