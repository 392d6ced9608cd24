"""`irconv passes` and `irconv ops`: what exists, read from the tables that builds use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx

from irconv import backends, plugins
from irconv.core.interfaces.target import Target
from irconv.core.ops import support
from irconv.core.ops.limits import VARIADIC, DtypeLimit
from irconv.core.ops.operators import DOMAIN
from irconv.driver import context
from irconv.options import SourceOptions, check_choice
from irconv.passes.decompose import DECOMPOSITIONS, REMEDIES, function_bodies
from irconv.passes.manager import DEFAULT_ORDER, PASSES

# The entry passes and clean-up leave none of these.
_ALWAYS_REWRITTEN = {"CastLike", "Constant", "Scatter", "Upsample"}

# These have no rule of their own: they vanish once their readers have taken tensors out of them.
_CONTAINERS = {"Optional", "SplitToSequence"} | {
    f"Sequence{action}" for action in ("Construct", "Empty", "Erase", "Insert")
}


def passes(options: SourceOptions) -> list[dict[str, Any]]:
    """The passes in their default order, with those of plugins."""
    with context.running(options):
        names = dict.fromkeys([*plugins.with_added(DEFAULT_ORDER), *PASSES])
        found = [PASSES[name] for name in names]
    return [{"name": x.name, "summary": x.summary, "required": x.required} for x in found]


def operators(target: str | None, options: SourceOptions) -> dict[str, dict[str, dict[str, Any]]]:
    """How one target, or each of the main ones, takes each operator."""
    with context.running(options):
        if target is not None:
            check_choice("--target", target, (*backends.MAIN, *backends.ADDED))
        return _operators(
            [backends.target(name) for name in ([target] if target else backends.MAIN)]
        )


def _operators(targets: Sequence[Target]) -> dict[str, dict[str, dict[str, Any]]]:
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    others = {name for name in DECOMPOSITIONS.entries if not name.startswith(f"{DOMAIN}.")}
    return {
        operator: {target.name: _support(operator, target) for target in targets}
        for operator in (*sorted(standard), *sorted(others - standard))
    }


def _support(operator: str, target: Target) -> dict[str, Any]:
    table = target.table
    if operator in _ALWAYS_REWRITTEN:
        return {"status": "decomposed", "limits": []}
    if not table.entries and onnx.defs.has(operator):  # it writes ONNX
        return {"status": "native", "limits": []}
    fallback = _limits_of_decomposition(operator)
    if operator in table.entries:
        own = _refused(table, operator)
        return {"status": "native", "limits": fallback if own and fallback is not None else own}
    return {"status": "missing" if fallback is None else "decomposed", "limits": fallback or []}


def _limits_of_decomposition(operator: str) -> list[str] | None:
    """None where there is no decomposition."""
    if function_bodies.has_body(operator, onnx.defs.onnx_opset_version()):
        return []
    if operator in _CONTAINERS:
        return ["a result that is an output, or whose length is not known at build time"]
    if operator in DECOMPOSITIONS.entries:
        return [item.description for item in _limits(DECOMPOSITIONS, operator)]
    return None


def _refused(table: support.Table, operator: str) -> list[str]:
    """A form that has a remedy is only rewritten, and some forms cannot occur."""
    is_binary = onnx.defs.has(operator) and onnx.defs.get_schema(operator).max_input == 2
    return [
        item.description
        for item in _limits(table, operator)
        if item not in REMEDIES
        and not isinstance(item, DtypeLimit)
        and not (is_binary and item is VARIADIC)
    ]


def _limits(table: support.Table, operator: str) -> list[support.Limit]:
    """Those of the last entry, which is the most general, less the one that all operators have."""
    limits = table.entries[operator][-1].limits
    return [item for item in limits if item.description != support.UNKNOWN_RANK.description]
