"""The conditions that go with a model, and how `--assume` becomes some."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from irconv.core.constraints import facts, search
from irconv.core.constraints.conditions import Condition
from irconv.core.errors import UsageError
from irconv.core.wording import listed, unknown_name

MOST_ASSUMPTIONS = 64
_USUAL_SIZE = 32
_FORM = "Compare sizes and whole numbers, with + - * // %, `and` and `or`, as in 'H % 32 == 0'."


@dataclass
class Constraints:
    """The conditions on a model's free sizes. Front ends and `--assume` add them."""

    # The result may rely on these. Verification stays inside them, and generated code checks them.
    required: list[Condition] = field(default_factory=list)
    # The source branches on these and the graph claims both sides, so verification runs both.
    branches: list[Condition] = field(default_factory=list)
    # The graph needs all axes with such a name to be equal. Lifting makes conditions of these.
    tied: set[str] = field(default_factory=set)

    @staticmethod
    def of(model: ir.Model) -> Constraints:
        """The model's constraints. They are kept with its graph, so a clone has them too."""
        return model.graph.meta.setdefault("constraints", Constraints())

    def attach(self, model: ir.Model) -> None:
        """Make these the model's constraints."""
        model.graph.meta["constraints"] = self

    def allow(self, sizes: Mapping[str, int]) -> bool:
        """Whether the build claims to be right at these sizes."""
        return all(item.holds(sizes) for item in self.required if item.names <= sizes.keys())

    def nearest(
        self, wanted: Mapping[str, int], also: Iterable[Condition] = ()
    ) -> dict[str, int] | None:
        """Allowed sizes near `wanted` that meet `also` too, or None if none were found."""
        conditions = [item for item in (*self.required, *also) if item.names <= wanted.keys()]
        return search.nearest(conditions, wanted)

    def ranges(self) -> dict[str, facts.Range]:
        """The bounds and steps that the required conditions prove, for the sizes that have any."""
        return facts.ranges(self.required)

    def pinned(self) -> dict[str, int]:
        """The sizes that the required conditions fix at a single value."""
        return {name: own.least for name, own in self.ranges().items() if own.least == own.most}

    def require(self, conditions: Iterable[Condition]) -> None:
        """Add conditions, each once. A `UsageError` says if no sizes meet them all."""
        self.required = list({item.text: item for item in (*self.required, *conditions)}.values())
        wanted = {name: _USUAL_SIZE for item in self.required for name in item.names}
        if self.nearest(wanted) is None:
            texts = listed([item.text for item in self.required])
            raise UsageError(f"--assume: no sizes meet {texts}. A free size is at least 1.")

    def substituted(self, sizes: Mapping[str, int | str]) -> Constraints:
        """For inputs whose sizes were renamed or fixed. A size that `sizes` lacks is gone.

        A `UsageError` says if a size was fixed at a number that is not allowed.
        """
        result = Constraints(
            tied={word for old in self.tied if isinstance(word := sizes.get(old), str)}
        )
        for item in self.required:
            if item.names <= sizes.keys():
                if (new := item.substituted(sizes)).names:
                    result.required.append(new)
                elif not new.holds({}):
                    given = ", ".join(f"{name} = {sizes[name]}" for name in sorted(item.names))
                    raise UsageError(f"The model needs {item.text}, so it does not take {given}.")
        kept = (item.substituted(sizes) for item in self.branches if item.names <= sizes.keys())
        result.branches = [item for item in kept if item.names]
        return result


def assumed(texts: Sequence[str], names: Collection[str]) -> list[Condition]:
    """Read the conditions of `--assume`, for a model whose free sizes have these names."""
    texts = [texts] if isinstance(texts, str) else texts
    if len(texts) > MOST_ASSUMPTIONS:
        raise UsageError(f"--assume takes {MOST_ASSUMPTIONS} conditions at most.")
    return [_assumed(str(text), names) for text in texts]


def _assumed(text: str, names: Collection[str]) -> Condition:
    flag = f"--assume {text[:60]!r}{'...' if len(text) > 60 else ''}"
    try:
        condition = Condition.parse(text)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}.\n{_FORM}") from error
    if not condition.names:
        raise UsageError(f"{flag}: it names no size.\n{_FORM}")
    if not names:
        raise UsageError(f"{flag}: the model has no free size. A word in --input makes one.")
    if unknown := sorted(condition.names - set(names)):
        raise unknown_name(flag, "free size", unknown[0], names)
    return condition


def size_axes(model: ir.Model) -> dict[str, list[tuple[str, int]]]:
    """For each named free size, the inputs and axes that have it."""
    found: dict[str, list[tuple[str, int]]] = {}
    for value in model.graph.inputs:
        for axis, dim in enumerate(value.shape or ()):
            if not isinstance(dim, int) and dim.value:
                found.setdefault(dim.value, []).append((str(value.name), axis))
    return found
