"""Turns a row of calls to blocks into a loop.

y = layer(x, a, past[0], name="layer_0")      masks = [a, b] * 2
z = layer(y, b, past[2], name="layer_1")  ->  for i in range(3):
x = layer(z, a, past[4], name="layer_2")          x = layer(x, masks[i], past[2 * i], name=...)
"""

from __future__ import annotations

import ast
import collections
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from irconv.backends.printer import progressions, trees
from irconv.backends.printer.progressions import Progression
from irconv.backends.printer.statements import PREFIX, Statement, count_variables, variables

FEWEST_LISTED = 3  # calls that are worth a list of their arguments

# Gives the loop as the target writes it, or None to leave the calls as they are.
Spelling = Callable[[Progression], Progression | None]


@dataclass
class Step:
    """A block's call, with the statement that collects its further results."""

    call: Statement
    collect: Statement | None = None

    @property
    def statements(self) -> list[Statement]:
        return list(filter(None, [self.call, self.collect]))

    @property
    def results(self) -> list[str]:
        return [name.id for name in variables(self.call.tree, ast.Store)]

    @property
    def code(self) -> ast.Call:
        return self.call.tree.value  # type: ignore[attr-defined]

    @property
    def arguments(self) -> list[str]:
        return list(map(ast.unparse, self.code.args))


def chains(statements: Sequence[Statement]) -> Iterator[list[Step]]:
    """The rows of calls in which each takes the result of the one before, and only that."""
    reads, chain = count_variables(statements), list[Step]()
    for statement, following in itertools.pairwise([*statements, None]):
        if chain and statement is chain[-1].collect:
            continue
        step = _step(statement, following, reads) if statement else None
        follows = (
            step
            and chain
            and step.arguments[0] == chain[-1].results[0]
            and reads[step.arguments[0]] == 1
            and len(step.arguments) == len(chain[-1].arguments)
            and len(step.results) == len(chain[-1].results)
        )
        if not follows:
            yield from [chain] if chain[1:] else []
            chain = []
        chain += [step] if step else []


def _step(
    statement: Statement, following: Statement | None, reads: collections.Counter[str]
) -> Step | None:
    match statement.tree:
        case ast.Assign(value=ast.Call(args=[ast.Name(first), *_])) if statement.calls_block:
            step = Step(statement)
        case _:
            return None
    if not step.results or not first.startswith(PREFIX):
        return None
    if following and isinstance(following.tree, ast.AugAssign):
        is_own = [name.id for name in variables(following.tree)] == step.results[1:]
        step.collect = following if is_own else None
    return step if all(reads[name] == bool(step.collect) for name in step.results[1:]) else None


def reroll(statements: Sequence[Statement], spell: Spelling) -> list[Statement]:
    """The statements, with a loop for each row of calls that differ only in even steps."""
    names = {name for item in statements for name in trees.names(item.tree)}
    counter = next(x for x in (f"i{n or ''}" for n in itertools.count()) if x not in names)
    replaced: dict[Statement, list[Statement]] = {}
    for chain in chains(statements):
        for _, group in itertools.groupby(chain, lambda step: _callee(step.code)):
            steps = list(group)
            listed = _varying(steps) if len(steps) >= FEWEST_LISTED else []
            runs = list(progressions.find(_codes(steps, listed), 2, counter))
            if listed and runs[1:]:
                runs = list(progressions.find(_codes(steps, listed := []), 2, counter))
            for run in runs:
                if run.header and (loop := spell(run)):
                    own = steps[run.start : run.start + run.count]
                    replaced |= {item: [] for step in own for item in step.statements}
                    replaced[own[0].call] = _loop(own, loop, steps, listed)
    return [new for old in statements for new in replaced.get(old, [old])]


def _callee(code: ast.Call) -> str:
    return ast.unparse(code.func.value if isinstance(code.func, ast.Subscript) else code.func)


def _varying(steps: Sequence[Step]) -> list[int]:
    """The places at which the calls take different variables."""
    columns = enumerate(zip(*(step.arguments for step in steps), strict=True))
    return [
        i for i, codes in columns if i and len(set(codes)) > 1 and all(map(_is_variable, codes))
    ]


def _is_variable(code: str) -> bool:
    return code.startswith(PREFIX) and code.isidentifier()


def _list_name(steps: Sequence[Step], place: int) -> str:
    return f"{steps[0].results[0]}_list{place}"


def _codes(steps: Sequence[Step], listed: Sequence[int]) -> list[str]:
    """Each call as it would stand in the loop, with the first one's variables."""
    codes, shared = [], steps[0].results
    for index, step in enumerate(steps):
        tree = ast.Module(copy.deepcopy([item.tree for item in step.statements]), [])
        own = dict(zip([step.arguments[0], *step.results], [shared[0], *shared], strict=True))
        arguments = tree.body[0].value.args  # type: ignore[attr-defined]
        for name in (
            arguments[0],
            *variables(tree, ast.Store),
            *variables(ast.Module(tree.body[1:], [])),
        ):
            name.id = own[name.id]
        for place in listed:
            arguments[place] = trees.parsed(f"{_list_name(steps, place)}[{index}]")
        codes.append(ast.unparse(ast.fix_missing_locations(tree)))
    return codes


def _loop(
    own: Sequence[Step], loop: Progression, steps: Sequence[Step], listed: Sequence[int]
) -> list[Statement]:
    def statement(code: str) -> Statement:
        return Statement(trees.parsed_statements(code)[0], may_inline=False)

    lists = []
    for place in listed:
        items = [step.arguments[place] for step in steps]
        lists.append(statement(f"{_list_name(steps, place)} = {_repeating(items)}"))
    start = statement(f"{own[-1].results[0]} = {own[0].arguments[0]}")
    start.values = own[-1].call.values
    whole = statement(f"{loop.header}: {'; '.join(loop.code.splitlines())}")
    whole.calls_block, whole.values = True, {i: x for i, x in own[0].call.values.items() if i}
    renamed = dict(zip(steps[0].results, [own[-1].results[0], *own[0].results[1:]], strict=True))
    for name in (*variables(whole.tree), *variables(whole.tree, ast.Store)):
        name.id = renamed.get(name.id, name.id)
    return [*lists, start, whole]


def _repeating(items: list[str]) -> str:
    """A list that starts with these items."""
    count = len(items)
    period = next(n for n in range(1, count + 1) if items == (items[:n] * count)[:count])
    return f"[{', '.join(items[:period])}] * {-(-count // period)}".removesuffix(" * 1")
