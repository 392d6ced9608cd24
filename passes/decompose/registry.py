"""The tables in which the modules of this package register their rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from irconv.core.ops.support import Function, Limit, Table
from irconv.core.rewriting import Rule
from irconv.passes.decompose import common

# Whole operators: `rule(builder, node, *inputs, **attributes)` gives the outputs, or None.
DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.on

# Single limits: `rule(builder, node)` gives the same operator in a form without the limit.
REMEDIES: dict[Limit, Rule] = {}


def contrib_op(
    *names: str, unless: Sequence[Limit] = (), **options: Any
) -> Callable[[Function], Function]:
    """Register a rule for operators of `com.microsoft`, whose outputs may have no known shape."""
    full_names = (f"com.microsoft.{name}" for name in names)
    objections = [common.UNRANKED_INPUTS, *unless]
    return decomposition(*full_names, unless=objections, needs_ranks=False, **options)


def remedy(*cured: Limit) -> Callable[[Rule], Rule]:
    """Register a rule that rewrites a node so that these limits no longer apply to it."""

    def register(rule: Rule) -> Rule:
        REMEDIES.update(dict.fromkeys(cured, rule))
        return rule

    return register
