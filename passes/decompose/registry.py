"""Where the modules of this package register their rules."""

from __future__ import annotations

from collections.abc import Callable

from irconv.core.ops.support import Limit, Table
from irconv.core.rewriting import Rule

# Whole operators: `rule(builder, node, *inputs, **attributes)` gives the outputs, or None.
DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.on

# One form of an operator into the same operator without that form: `rule(builder, node)`.
REMEDIES: dict[Limit, Rule] = {}


def remedy(*cured: Limit) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        REMEDIES.update(dict.fromkeys(cured, rule))
        return rule

    return register
