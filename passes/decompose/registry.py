"""The tables in which the modules of this package register their rules."""

from __future__ import annotations

from collections.abc import Callable

from irconv.core.ops.support import Limit, Table
from irconv.core.rewriting import Rule

# Whole operators: `rule(builder, node, *inputs, **attributes)` gives the outputs, or None.
DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.on

# Single limits: `rule(builder, node)` gives the same operator in a form without the limit.
REMEDIES: dict[Limit, Rule] = {}


def remedy(*cured: Limit) -> Callable[[Rule], Rule]:
    """Register a rule that rewrites a node so that these limits no longer apply to it."""

    def register(rule: Rule) -> Rule:
        REMEDIES.update(dict.fromkeys(cured, rule))
        return rule

    return register
