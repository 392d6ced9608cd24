"""What a saved program requires of its sizes: ranges, derived sizes and guards."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from irconv.core.constraints import Condition, Constraints
from irconv.core.errors import UsageError
from irconv.frontends.pytorch.calls import Shape, Sizes, free_names
from irconv.frontends.pytorch.sizes import formulas, probes
from irconv.frontends.pytorch.sizes.comparison import Comparison
from irconv.frontends.pytorch.sizes.guards import Trace
from irconv.frontends.pytorch.sizes.input_sizes import formula_of
from irconv.frontends.pytorch.tracing import capture

_NO_LIMIT = 2**62
_USUAL_SIZE = 32
_MOST_RUNS = 6  # for each condition
_MOST_ELEMENTS = 2**26  # in all tensors of such a run


def traced_sizes(program: ExportedProgram, shapes: Mapping[str, Shape]) -> Sizes:
    """The free sizes of the example that the program was exported with, where it knows them."""
    inputs = capture.inputs(program)
    hints = {
        word: size.node.hint if isinstance(size, torch.SymInt) else size
        for name, shape in shapes.items()
        for word, size in zip(shape, inputs[name].shape, strict=False)
    }
    return {name: int(hints[name] or _USUAL_SIZE) for name in free_names(shapes)}


def conditions(comparison: Comparison) -> list[Condition]:
    """The conditions for the build to check. A number in `--input` that breaks one is refused."""
    found = _stated(comparison.program, comparison.shapes)
    if broken := [item.text for item in found if not item.names and not item.holds({})]:
        raise UsageError(
            f"--input: the program does not take these sizes, as it needs {broken[0]}.\n"
            "Export it again with other dynamic_shapes, or give its class with --weights."
        )
    found = list({item.text: item for item in found if item.names}.values())
    trace = Trace(comparison.program, comparison.shapes)
    base = Constraints(found).nearest(comparison.traced_at) or comparison.traced_at

    @functools.cache
    def fails(*sizes: int) -> bool:
        at = dict(zip(base, sizes, strict=True))
        return trace.elements(at)[0] <= _MOST_ELEMENTS and not comparison.runs(at)

    def is_needed(condition: Condition) -> bool:
        """Kernels also guard against a size of 1, and against sizes that would fail anyway."""
        if not (outside := _outside(condition, base)):
            return True
        outside = [sizes for sizes in outside if not trace.shrinks_to_one(base, sizes)]
        if not all(fails(*sizes.values()) for sizes in outside[:_MOST_RUNS]):
            return True
        return bool(outside) and fails(*base.values())

    return _without_implied(list(filter(is_needed, found)))


def _outside(condition: Condition, base: Sizes) -> list[Sizes]:
    """Sizes that break the condition, the nearest to `base` first."""
    ways = [*([name] for name in sorted(condition.names)), condition.names]
    values = probes.values_around(condition.numbers)
    moved = ({**base, **dict.fromkeys(names, value)} for names in ways for value in values)
    found = {tuple(sizes.values()): sizes for sizes in moved if not condition.holds(sizes)}
    return sorted(found.values(), key=lambda sizes: probes.distance(sizes, base))


def _without_implied(found: Sequence[Condition]) -> list[Condition]:
    """Drop the conditions that others imply. A guard on one size often repeats its range."""
    kept = list(found)
    for item in reversed(found):
        others = [other for other in kept if other is not item and other.names == item.names]
        wanted = dict.fromkeys(item.names, _USUAL_SIZE)
        if len(wanted) == 1 and Constraints(others).nearest(wanted, [item.negated()]) is None:
            kept.remove(item)
    return kept


def _stated(program: ExportedProgram, shapes: Mapping[str, Shape]) -> list[Condition]:
    words: dict[sympy.Expr, int | str] = {}
    texts = []
    for shape, tensor in zip(shapes.values(), capture.inputs(program).values(), strict=True):
        for word, size in zip(shape, tensor.shape, strict=False):
            if word is None or (formula := formula_of(size)).is_Integer:
                continue
            if (first := words.setdefault(formula, word)) != word:
                texts.append(f"{word} == {first}")
    for formula, word in words.items():
        if (bounds := program.range_constraints.get(formula)) is not None:
            if bounds.lower > 2:  # PyTorch writes 2 for a size that may be anything
                texts.append(f"{word} >= {bounds.lower}")
            if isinstance(bounds.upper, sympy.Integer) and bounds.upper < _NO_LIMIT:
                texts.append(f"{word} <= {bounds.upper}")
    return [*map(Condition.parse, texts), *_derived(words), *_saved_guards(program, shapes)]


def _derived(words: Mapping[sympy.Expr, int | str]) -> Iterator[Condition]:
    """Conditions for sizes like `step * root + offset`. The root need not be an input's size."""
    roots: dict[sympy.Symbol, str] = {s: str(w) for s, w in words.items() if s.is_Symbol}
    for formula, word in words.items():
        if formula.is_Symbol:
            continue
        if formula.free_symbols <= roots.keys():
            own = sympy.Dummy()
            if found := formulas.condition_of(sympy.Eq(own, formula), {own: word, **roots}):
                yield found
        elif len(formula.free_symbols) == 1:
            (root,) = formula.free_symbols
            step, offset = formula.coeff(root), formula.subs(root, 0)
            roots[root] = f"({word} - {offset}) // {step}" if offset else f"{word} // {step}"
            if step > 1:
                yield Condition.parse(f"{word} % {step} == {offset % step}")


def _saved_guards(program: ExportedProgram, shapes: Mapping[str, Shape]) -> Iterator[Condition]:
    """Parse the guards that a program stores as text, such as `L['x'].size()[1] > 100`."""
    specs = capture.user_inputs(program)
    placed, named = pytree.tree_unflatten([arg.name for arg in specs], program.call_spec.in_spec)
    signature = program.module_call_graph[0].signature
    parameters = (signature and signature.forward_arg_names) or ()
    leaves, _ = pytree.tree_flatten_with_path(dict(zip(parameters, placed, strict=False)) | named)
    sizes = {
        f"L{pytree.keystr(path)}.size()[{axis}]": str(size)
        for path, name in leaves
        for axis, size in enumerate(shapes.get(name, ()))
    }
    for text in getattr(program, "_guards_code", ()):
        text = re.sub(r"L\[\S+?\.size\(\)\[\d+\]", lambda found: sizes.get(found[0], "?"), text)
        with contextlib.suppress(ValueError):
            yield Condition.parse(text)
