"""The dependencies between tensors, used to find where a mismatch starts."""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from irconv.core import provenance
from irconv.core.graph import captures, is_constant, present, subgraphs
from irconv.verification.analysis import varying_values
from irconv.verification.result import Comparison, Divergence

NOISE, HALF_NOISE = 1e-6, 1e-3  # the relative error that rounding alone leaves
JUMP = 10  # an error that grows by this factor in one step is seldom rounding
SHRINKAGE = 300  # a real error seldom shrinks by this factor

Compared = Mapping[str, Comparison]


@dataclass(frozen=True)
class Step:
    origin: provenance.NodeOrigin
    operands: tuple[str, ...]  # no constants


class Dataflow:
    """The main graph's tensors and their dependencies, by name."""

    def __init__(self, model: ir.Model) -> None:
        provenance.record(model)
        self.varying = {str(value.name) for value in varying_values(model.graph)}
        self.steps: dict[str, Step] = {}  # by result, in an order in which they can run
        self.readers: dict[str, list[str]] = {str(value.name): [] for value in model.graph.inputs}
        for node in model.graph:
            read = [*present(node), *(v for body in subgraphs(node) for v in captures(body))]
            operands = tuple(str(value.name) for value in read if not is_constant(value))
            for name in filter(None, (value.name for value in node.outputs)):
                self.steps[name] = Step(provenance.node_origin(node), operands)
                self.readers[name] = []
                for operand in operands:
                    self.readers[operand].append(name)

    def operands(self, name: str) -> tuple[str, ...]:
        return self.steps[name].operands if name in self.steps else ()

    def upstream(self, names: Iterable[str], stops: Container[str] = ()) -> set[str]:
        """The named tensors and their ancestors. The search does not enter `stops`."""
        found = set(pending := list(names))
        while pending:
            new = {x for x in self.operands(pending.pop()) if x not in found and x not in stops}
            found |= new
            pending += new
        return found

    def harmless(self, compared: Compared, noise: float) -> set[str]:
        """The tensors that differ although everything computed from them matches."""
        found: set[str] = set()
        worst: dict[str, float | None] = {}  # the error at each tensor, or at the next compared
        for name in reversed(self.steps):
            later = [size for x in self.readers[name] if (size := worst[x]) is not None]
            worst[name] = after = max(later, default=None)
            if (item := compared.get(name)) is None:
                continue
            bound = min(max(_size(item) / SHRINKAGE, 20 * noise), item.tolerance or math.inf)
            if item.problem and item.role != "output" and after is not None and after <= bound:
                found.add(name)
            else:
                worst[name] = _size(item)
        return found

    def divergence(
        self, compared: Compared, failing: Collection[str], noise: float
    ) -> Divergence | None:
        """Where the error starts that reaches the `failing` tensors."""
        idle = self.harmless(compared, noise) - set(failing)
        compared = {name: item for name, item in compared.items() if name not in idle}
        causes = self.upstream(failing)
        faulty = (x for x in self.readers if x in causes and x in compared and compared[x].problem)
        if (first := next(faulty, None)) is None:
            return None
        name = self._onset(compared, first, noise)
        item, unseen = compared[name], self.upstream([name], compared) & self.varying
        origins = [step.origin for x, step in self.steps.items() if x in unseen or x == name]
        own = origins.pop() if origins else None
        return Divergence(
            tensor=name,
            node=own.name if own else None,
            operator=own.operator if own else None,
            error=item.error,
            problem=item.problem
            or f"the error jumps to {item.error:.2g} here, and exceeds the tolerance at {first!r}",
            unseen=list(dict.fromkeys(str(origin) for origin in origins if origin != own)),
            module=".".join(own.scope) if own and "/" not in own.name and own.scope else None,
        )

    def _onset(self, compared: Compared, first: str, noise: float) -> str:
        """An error may start within the tolerance, so follow it back to its steepest rise."""
        sizes = {name: _size(item) for name, item in compared.items()}
        worst_before: dict[str, str | None] = {}
        for name in self.readers:
            nearest = (x if x in compared else worst_before[x] for x in self.operands(name))
            worst_before[name] = max(filter(None, nearest), key=sizes.__getitem__, default=None)
        rises: dict[str, float] = {}
        later: str | None = first
        while later is not None:
            before = worst_before[later]
            rises[later] = sizes[later] / max(sizes[before] if before else 0, noise)
            later = before
        steepest = max(rises, key=rises.__getitem__)
        return steepest if rises[steepest] >= JUMP else first


def _size(item: Comparison) -> float:
    """The error. A mismatch that has none, such as a wrong shape, counts as 1."""
    error = item.error or 0.0
    return 1.0 if item.problem and error <= (item.tolerance or 0.0) else error
