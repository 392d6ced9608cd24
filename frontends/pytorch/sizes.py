"""The sizes of a program's inputs: which are free, and what the program requires of them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from irconv.core.constraints import Condition, Constraints, assumed
from irconv.core.errors import UsageError
from irconv.core.names import Namespace
from irconv.core.source import Reading
from irconv.frontends.pytorch import capture, formulas
from irconv.frontends.pytorch.calls import Shape, free_names

_NO_LIMIT = 2**62


def own_shapes(program: ExportedProgram) -> dict[str, Shape]:
    """The shapes of its inputs, with one word for each free size."""
    names = Namespace()
    words: dict[sympy.Expr, str] = {}

    def shown(axis: int, size: int | torch.SymInt) -> int | str:
        if (formula := _formula(size)).is_Integer:
            return int(formula)
        if formula not in words:
            words[formula] = names.claim(f"d{axis}" if axis else "N")
        return words[formula]

    return {
        name: [shown(*pair) for pair in enumerate(tensor.shape)]
        for name, tensor in capture.inputs(program).items()
    }


def _formula(size: int | torch.SymInt) -> sympy.Expr:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def check_free(name: str, wanted: Shape, own: Shape, constraints: Constraints, advice: str) -> None:
    """Raise a `UsageError` if the export holds an axis at a size that the user did not ask for."""
    pinned = constraints.pinned()
    for axis, (size, held) in enumerate(zip(wanted, own, strict=False)):
        if isinstance(held, int) and pinned.get(str(size), size) != held:
            raise UsageError(
                f"--input {name}: PyTorch's export of this model holds axis {axis} at {held}, so "
                f"it cannot be {size if isinstance(size, int) else 'left free'}.\n{advice}"
            )


def assumptions(reading: Reading, shapes: Mapping[str, Shape]) -> Constraints:
    """The conditions of `--assume` on these inputs. Others may be about sizes freed later."""
    own = free_names(shapes)
    given = (text.partition(":")[2] for text in reading.inputs)
    parts = (part for text in given for part in re.split("[:,]" if "," in text else "[:x]", text))
    words = [part for part in parts if part.isidentifier()]
    constraints = Constraints()
    conditions = assumed(reading.assume, [*own, *words])
    constraints.require(item for item in conditions if item.names <= set(own))
    return constraints


def stated_conditions(program: ExportedProgram, shapes: Mapping[str, Shape]) -> list[Condition]:
    """What a saved program checks of its inputs: ranges, derived sizes and guards.

    The conditions name the sizes as `shapes` does. A number there that breaks one is refused.
    """
    words: dict[sympy.Expr, int | str] = {}
    texts = []
    for shape, tensor in zip(shapes.values(), capture.inputs(program).values(), strict=True):
        for word, size in zip(shape, tensor.shape, strict=False):
            if word is None or (formula := _formula(size)).is_Integer:
                continue
            if (first := words.setdefault(formula, word)) != word:
                texts.append(f"{word} == {first}")
    for formula, word in words.items():
        if (bounds := program.range_constraints.get(formula)) is not None:
            if bounds.lower > 2:  # PyTorch writes 2 for a size that may be anything
                texts.append(f"{word} >= {bounds.lower}")
            if isinstance(bounds.upper, sympy.Integer) and bounds.upper < _NO_LIMIT:
                texts.append(f"{word} <= {bounds.upper}")
    found = [*map(Condition.parse, texts), *_derived(words), *_saved_guards(program, shapes)]
    if broken := [item.text for item in found if not item.names and not item.holds({})]:
        raise UsageError(
            f"--input: the program does not take these sizes, as it needs {broken[0]}.\n"
            "Export it again with other dynamic_shapes, or give its class with --weights."
        )
    return [item for item in found if item.names]


def _derived(words: Mapping[sympy.Expr, int | str]) -> Iterator[Condition]:
    """A derived size is `step * root + offset`, and the root need not be an input's size."""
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
    """A program keeps its guards as Python text, such as `L['x'].size()[1] > 100`."""
    specs = [s.arg for s in program.graph_signature.input_specs if s.kind is InputKind.USER_INPUT]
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
