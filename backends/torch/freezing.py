"""The fewest `requires_grad_` calls that leave exactly the source's trainable weights training."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

from irconv.backends.printer.definitions import Definition
from irconv.backends.printer.nesting import Member, Routine
from irconv.backends.torch.containers import ITSELF
from irconv.backends.torch.parameters import is_learned, may_train
from irconv.core import provenance

Call = tuple[str, bool]  # a dotted name, and whether it then trains


def plan(root: Routine, classes: Sequence[Definition]) -> dict[Definition, list[Call]]:
    """The calls that end each class's `__init__`. Each class comes after those that it uses.

    The model makes them all, unless it is shorter that a class freezes what all its instances do.
    """
    assert root.definition is not None
    trains = dict(_parameters(root.member))
    if all(trains.values()):
        return {}
    own: dict[Definition, list[Call]] = {}
    frozen: dict[Definition, list[str]] = {}
    for item in classes:
        each = [dict(_parameters(routine.member)) for routine in item.routines]
        common = {key: any(other.get(key, True) for other in each) for one in each for key in one}
        own[item] = _calls(common, _frozen_by_classes(item.routines[0].member, frozen))
        frozen[item] = [key for key, flag in common.items() if not flag]
    # An exception within a class could name a member that some instances lack.
    has_exceptions = any(flag for calls in own.values() for _, flag in calls)
    own[root.definition] = _calls(trains, _frozen_by_classes(root.member, frozen))
    plain = _calls(trains, {})
    is_shorter = sum(map(len, own.values())) < len(plain)
    return own if is_shorter and not has_exceptions else {root.definition: plain}


def _parameters(member: Member) -> Iterator[tuple[str, bool]]:
    """The key of each parameter within, and whether the source trains it."""
    for name, inner in member.inside():
        for key, weight in inner.weights.items():
            is_buffer = key.startswith(("running_", "num_batches"))
            if not is_buffer if inner.is_layer else not key and is_learned(weight):
                whole = f"{name}.{key}".removeprefix(f"{ITSELF}.").removesuffix(".")
                yield whole, may_train(weight) and not provenance.is_frozen(weight)


def _frozen_by_classes(member: Member, frozen: Mapping[Definition, list[str]]) -> dict[str, bool]:
    """The parameters within that their blocks' own classes have frozen."""
    return {
        f"{name}.{key}".removeprefix(f"{ITSELF}."): False
        for name, inner in member.inside()
        if inner.routine and inner.routine.definition
        for key in frozen.get(inner.routine.definition, ())
    }


def _calls(trains: Mapping[str, bool], already: Mapping[str, bool]) -> list[Call]:
    """`trains` has every parameter's key. All start out training, but for those in `already`.

    A call on a module covers all inside it, and a later call can make an exception.
    """
    children: dict[str, dict[str, None]] = {}
    for key in trains:
        while key:
            parent = key.rpartition(".")[0]
            children.setdefault(parent, {})[key] = None
            key = parent

    def cost(call: Call) -> int:
        """A line, and a little more if it is on one tensor, an exception or on the whole model."""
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
