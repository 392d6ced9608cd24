"""Names the variables: x, y and z for the next few lines, and a word for all that live longer."""

from __future__ import annotations

import ast
import itertools
import keyword
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx_ir as ir

from irconv.backends.printer import roles, trees
from irconv.backends.printer.statements import PREFIX, Statement, count_variables, variables

LETTERS = "x", "y", "z"
FAR = 5  # statements between a variable's assignment and its last use
_PLURALS = {"cos": "cosines", "sin": "sines", "selected": "selections"}
_SHARED = re.compile(r"[qkv]|branch\d|cos|sin|mask")  # hints that also suit the steps before


def name_variables(
    statements: Sequence[Statement], parameters: Mapping[str, str], taken: Iterable[str] = ()
) -> None:
    """Name the variables in place. A result reuses the name of a dead operand if it can."""
    read_by = [list(variables(statement.tree)) for statement in statements]
    last_read = {name.id: index for index, read in enumerate(read_by) for name in read}
    unread = count_variables(statements, ast.Store).keys() - last_read.keys()
    last_read |= dict.fromkeys(unread, 0)
    used = (name for item in statements for name in trees.names(item.tree))
    fixed = {*taken, *(name for name in used if not name.startswith(PREFIX))}
    names, hints, values = dict(parameters), _hints(statements, read_by), dict(_values(statements))
    busy_until = dict.fromkeys(fixed, len(statements))
    busy_until |= {name: last_read.get(variable, 0) for variable, name in parameters.items()}
    for index, (statement, read) in enumerate(zip(statements, read_by, strict=True)):
        # In a loop or a branch, an operand may be read again after the assignment.
        now = index if isinstance(statement.tree, ast.Assign) else index - 1
        stored = list(variables(statement.tree, ast.Store))
        for variable in dict.fromkeys(name.id for name in stored if name.id not in names):
            is_counter = isinstance(statement.tree, ast.For) and variable == stored[0].id
            # In TorchScript, even `_` keeps the type of its first value.
            if variable in unread and not (is_counter and len(unread) > 1):
                names[variable] = "_"
                continue
            operands = [names[name.id] for name in read if name.id in names]
            is_far = last_read[variable] - index > FAR
            hint = hints.get(variable) or (_plural(operands) if _is_list(statement) else None)
            wanted = _choices(values.get(variable), hint, operands, is_far, statement.calls_block)
            if is_counter:
                wanted = itertools.chain("ij", (f"i_{number}" for number in itertools.count(2)))
            names[variable] = next(x for x in wanted if busy_until.get(x, -1) <= now)
            busy_until[names[variable]] = max(last_read[variable], index + (now < index))
        for name in (*read, *stored):
            name.id = names[name.id]


def _is_list(statement: Statement) -> bool:
    match statement.tree:
        case ast.Assign(value=ast.List([_, *_]) | ast.BinOp(ast.List())):
            return True
    return False


def _plural(names: Sequence[str]) -> str:
    """A name for a list, from the word that its items have in common, such as `masks`."""
    words = [re.sub(r"_\d+$", "", name).rpartition("_")[2] for name in names]
    plurals = [_PLURALS.get(x, f"{x.removesuffix('s')}s") for x in words]
    usable = (x for x in plurals if len(x) > 2 and x[0].isalpha() and not keyword.iskeyword(x))
    return max(usable, key=plurals.count, default="inputs")


def _choices(
    value: ir.Value | None, hint: str | None, operands: Sequence[str], is_far: bool, is_block: bool
) -> Iterator[str]:
    """The names to try, without end. A block's result is not named after a variable inside it."""
    if hint:
        yield hint
    inherited = [name for name in operands if name not in LETTERS]
    own = roles.names(value) if value else [*inherited, "hidden"]
    letters = [*sorted(name for name in operands if name in LETTERS), *LETTERS]
    if value is None or not (is_far or roles.is_auxiliary(value)):
        is_named = value and not is_block and roles.in_source(value)
        yield from [name for name in letters[:1] if name == "x"] if is_named else letters
    elif own[0] == "residual":  # the main path of a transformer
        yield from (name for name in letters[:1] if name == "x")
    yield from own
    yield from (f"{own[0]}_{number}" for number in itertools.count(2))


def _values(statements: Sequence[Statement]) -> Iterator[tuple[str, ir.Value]]:
    """The tensors that the variables hold. A later entry counts, so inner statements come first."""
    for branch in (branch for statement in statements for branch in statement.branches):
        yield from _values(branch)
    for statement in statements:
        stored = list(variables(statement.tree, ast.Store))
        yield from ((stored[i].id, value) for i, value in statement.values.items() if stored[i:])


def _hints(statements: Sequence[Statement], read_by: Sequence[list[ast.Name]]) -> dict[str, str]:
    """The suggested name of each variable. One that only feeds another shares its hint."""
    counts, hints = count_variables(statements), dict[str, str]()
    for statement, read in zip(statements[::-1], read_by[::-1], strict=True):
        if isinstance(statement.tree, ast.Assign):
            stored = [name.id for name in variables(statement.tree, ast.Store)]
            hints |= {stored[position]: hint for position, hint in statement.hints.items()}
            is_step = len(stored) == len(read) == 1 and counts[read[0].id] == 1
            if is_step and _SHARED.fullmatch(hints.get(stored[0], "")):
                hints[read[0].id] = hints[stored[0]]
    return hints
