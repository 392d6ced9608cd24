"""The fewest `requires_grad_` calls that leave exactly the source's trainable weights training."""

from __future__ import annotations

import functools
from collections.abc import Mapping

Call = tuple[str, bool]  # a dotted name, and whether it then trains


def calls(trains: Mapping[str, bool], already: Mapping[str, bool] = {}) -> list[Call]:
    """`trains` has every parameter's key. All start out training, but for those in `already`.

    A call on a module covers all inside it, and a later call can make an exception.
    """
    children: dict[str, dict[str, None]] = {}
    for key in trains:
        while key:
            parent = key.rpartition(".")[0]
            children.setdefault(parent, {})[key] = None
            key = parent

    @functools.cache
    def best(name: str, given: bool | None) -> list[Call]:
        if name in trains:
            now = already.get(name, True) if given is None else given
            return [] if now == trains[name] else [(name, trains[name])]

        def inside(flag: bool | None) -> list[Call]:
            return [item for child in children.get(name, ()) for item in best(child, flag)]

        options = [inside(given), *([(name, flag), *inside(flag)] for flag in (False, True))]
        # A call on a whole layer reads best, and an exception worst.
        return min(options, key=lambda found: sum(_cost(*item) for item in found))

    def _cost(name: str, flag: bool) -> int:
        return 10 + (name in trains) + 2 * flag + 2 * (not name)

    return best("", None)
