"""Finds the fewest `requires_grad_` calls that freeze exactly what the source freezes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

from irconv.backends.parameters import is_learned, is_parameter
from irconv.backends.printer.definitions import Definition
from irconv.backends.printer.nesting import Member, Routine
from irconv.backends.torch.containers import SELF
from irconv.core import provenance

Call = tuple[str, bool]  # a dotted name, and whether it then trains


def plan(root: Definition, classes: Sequence[Definition]) -> dict[Definition, list[Call]]:
    """The calls that end each class's `__init__`. `classes` lists inner classes first.

    The root makes all the calls, unless it is shorter for a class to freeze what is frozen in all
    its instances.
    """
    model = root.routines[0].member
    trains = dict(_parameters(model))
    if all(trains.values()):
        return {}
    own: dict[Definition, list[Call]] = {}
    frozen: dict[Routine, list[str]] = {}
    for item in classes:
        each = [dict(_parameters(routine.member)) for routine in item.routines]
        common = {key: any(other.get(key, True) for other in each) for one in each for key in one}
        own[item] = _calls(common, _frozen_by_classes(item.routines[0].member, frozen))
        frozen |= {r: [key for key, flag in common.items() if not flag] for r in item.routines}
    # An exception within a class could name a member that some instances lack.
    has_exceptions = any(flag for calls in own.values() for _, flag in calls)
    own[root] = _calls(trains, _frozen_by_classes(model, frozen))
    plain = _calls(trains, {})
    is_shorter = sum(map(len, own.values())) < len(plain)
    return own if is_shorter and not has_exceptions else {root: plain}


def _parameters(member: Member) -> Iterator[tuple[str, bool]]:
    """The key of each nested parameter, and whether the source trains it."""
    for name, inner in member.inside():
        for key, weight in inner.weights.items():
            is_buffer = key.startswith(("running_", "num_batches"))
            if not is_buffer if inner.is_layer else not key and is_learned(weight):
                whole = f"{name}.{key}".removeprefix(f"{SELF}.").removesuffix(".")
                yield whole, is_parameter(weight) and not provenance.is_frozen(weight)


def _frozen_by_classes(member: Member, frozen: Mapping[Routine, list[str]]) -> dict[str, bool]:
    """The nested parameters that the classes of inner blocks have frozen already."""
    return {
        f"{name}.{key}".removeprefix(f"{SELF}."): False
        for name, inner in member.inside()
        if inner.routine
        for key in frozen.get(inner.routine, ())
    }


def _calls(trains: Mapping[str, bool], already: Mapping[str, bool]) -> list[Call]:
    """The cheapest calls that reach the state `trains`. Parameters not in `already` start unfrozen.

    A call on a module covers everything inside it, and a later call can make an exception.
    """
    children: dict[str, dict[str, None]] = {}
    for key in trains:
        while key:
            parent = key.rpartition(".")[0]
            children.setdefault(parent, {})[key] = None
            key = parent

    def cost(call: Call) -> int:
        """Each call costs a line. One on a tensor, on the whole model or to unfreeze costs more."""
        name, flag = call
        return 10 + (name in trains) + 2 * flag + 2 * (not name)

    @functools.cache
    def best(name: str, given: bool | None) -> list[Call]:
        if name in trains:
            now = already.get(name, True) if given is None else given
            return [] if now == trains[name] else [(name, trains[name])]

        def inside(flag: bool | None) -> list[Call]:
            return [item for child in children.get(name, ()) for item in best(child, flag)]

        options = [inside(given), *([(name, flag), *inside(flag)] for flag in (False, True))]
        return min(options, key=lambda calls: sum(map(cost, calls)))

    return best("", None)
