"""Tables from operators to functions, which know what each function cannot take.

A function takes its context, the node, then the node's inputs by position and its attributes by
keyword. A node with an input, an attribute or an output that the function does not provide for
is turned down, so nothing is ever ignored.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx
import onnx_ir as ir

from irconv.core.graph import attributes, is_ranked, is_used
from irconv.core.ops import operators, schemas

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Limit:
    """A form of an operator that some function does not take. Legalisation may know a remedy."""

    description: str
    applies: Callable[[ir.Node], Any] = lambda node: True


def limit(description: str) -> Callable[[Callable[[ir.Node], Any]], Limit]:
    """Make a `Limit` of a predicate. The description completes "Conv with ..."."""
    return lambda applies: Limit(description, applies)


NO_ENTRY = Limit("no rule for this operator")
UNKNOWN_RANK = Limit("a tensor of unknown rank or type, or a sequence")
EXTRA_OUTPUTS = Limit("optional outputs")


@dataclass(frozen=True)
class Entry:
    """A registered function, and the inputs, attributes and outputs that it handles."""

    function: Callable[..., Any]
    limits: tuple[Limit, ...]
    keywords: frozenset[str]
    also_reads: frozenset[str]
    inputs: int | None  # None for any number
    outputs: int | None
    needs_ranks: bool

    def objection(self, node: ir.Node) -> Limit | None:
        """Why the function cannot take the node, or None if it can."""
        if self.needs_ranks and not is_ranked(node):
            return UNKNOWN_RANK
        if self.outputs is not None and any(map(is_used, node.outputs[self.outputs :])):
            return EXTRA_OUTPUTS
        if self.inputs is not None and any(node.inputs[self.inputs :]):
            return Limit(f"more than {self.inputs} inputs")
        defaults = _defaults(node)
        for name, value in attributes(node).items():
            known = name in self.keywords or name in self.also_reads
            if not known and (name not in defaults or defaults[name] != value):
                return Limit(f"the attribute {name!r}")
        return next((item for item in self.limits if item.applies(node)), None)

    def call(self, context: Any, node: ir.Node) -> Any:
        """Call the function with the node's inputs and attributes."""
        settings = _defaults(node) | attributes(node)
        keywords = {name: settings[name] for name in self.keywords if name in settings}
        return self.function(context, node, *node.inputs[: self.inputs], **keywords)


def _defaults(node: ir.Node) -> dict[str, Any]:
    return schemas.defaults(operators.plain_kind(node), onnx.defs.onnx_opset_version())


class Table:
    """Functions by operator. An attribute that a node omits gets the schema's default."""

    def __init__(self) -> None:
        self.entries: dict[str, list[Entry]] = {}

    def on(
        self,
        *names: str,
        unless: Sequence[Limit] = (),
        reads: Iterable[str] = (),
        outputs: int | None = 1,
        needs_ranks: bool = True,
    ) -> Callable[[Function], Function]:
        """Register a function. Of several for one operator, the first without an objection wins.

        `reads` names the attributes that the function reads from the node, or that cannot matter.
        `outputs` is how many it gives, or None for all.
        """

        def register(function: Function) -> Function:
            parameters = list(inspect.signature(function).parameters.values())[2:]
            kinds = [parameter.kind for parameter in parameters]
            keywords = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
            inputs = (
                None if inspect.Parameter.VAR_POSITIONAL in kinds else len(kinds) - len(keywords)
            )
            entry = Entry(
                function, tuple(unless), keywords, frozenset(reads), inputs, outputs, needs_ranks
            )
            for name in names:
                self.entries.setdefault(name, []).append(entry)
            return function

        return register

    def find(self, node: ir.Node) -> Entry | Limit:
        """The entry that takes the node, or the objection of the last and most general one."""
        objection = NO_ENTRY
        for entry in self.entries.get(operators.plain_kind(node), ()):
            if (found := entry.objection(node)) is None:
                return entry
            objection = found
        return objection

    def objection(self, node: ir.Node) -> Limit | None:
        """Why no function takes the node, or None if one does."""
        found = self.find(node)
        return found if isinstance(found, Limit) else None

    def call(self, context: Any, node: ir.Node) -> Any:
        """Call the first function that takes the node. There must be one."""
        found = self.find(node)
        assert isinstance(found, Entry), f"{operators.plain_kind(node)} with {found.description}"
        return found.call(context, node)
