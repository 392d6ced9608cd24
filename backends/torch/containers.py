"""Gathers members into Sequentials and ModuleLists, and their calls into one call or a loop."""

from __future__ import annotations

import ast
import collections
import copy
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from irconv.backends.printer import block_loops, naming, progressions
from irconv.backends.printer.definitions import Definition, substitute
from irconv.backends.printer.nesting import MEMBER, Member, Routine, add_member, members_in
from irconv.backends.printer.statements import Statement, variables
from irconv.backends.printer.trees import parsed, parsed_statements, simplify

SELF = "."  # the name of a container that is the module itself
LONGEST_GAP = 16  # indices without a member, which Identity modules fill

# The module class for each function of one tensor. Both take the same arguments.
_ACTIVATIONS = """
    CELU ELU GELU Hardsigmoid Hardswish Mish ReLU ReLU6 SELU SiLU Sigmoid Softmax Softplus Softsign
    Tanh
"""
_POOLS = {"adaptive_avg": "AdaptiveAvg", "avg": "Avg", "max": "Max"}
_MODULES = {name.lower(): name for name in _ACTIVATIONS.split()}
_MODULES |= {f"{f}_pool{n}d": f"{name}Pool{n}d" for f, name in _POOLS.items() for n in (1, 2, 3)}
_MODULES |= {"interpolate": "Upsample", "leaky_relu": "LeakyReLU", "log_softmax": "LogSoftmax"}
_MODULES |= {"pixel_shuffle": "PixelShuffle", "pixel_unshuffle": "PixelUnshuffle"}
_METHODS = {
    "flatten(1)": "nn.Flatten()",
    "mean((2, 3), keepdim=True)": "nn.AdaptiveAvgPool2d(1)",
}


def as_module(code: ast.expr) -> tuple[ast.expr, ast.Name] | None:
    """The module that is equivalent to a function call, and the variable to call it on."""
    read = list(variables(code))
    if len(read) != 1 or not isinstance(code, ast.Call) or members_in(code):
        return None
    match code:
        case ast.Call(ast.Attribute(ast.Name("F" | "torch"), name), [ast.Name(), *rest]) if (
            name in _MODULES
        ):
            return ast.Call(parsed(f"nn.{_MODULES[name]}"), rest, code.keywords), read[0]
    text = ast.unparse(simplify(copy.deepcopy(code))).removeprefix(f"{read[0].id}.")
    return (parsed(_METHODS[text]), read[0]) if text in _METHODS else None


def _call(statement: Statement) -> tuple[str, str, list[str]] | None:
    """The result, the member and the arguments of `y = member(x, ...)`."""
    match statement.tree:
        case ast.Assign([ast.Name(result)], ast.Call(ast.Name(member), arguments, [])):
            names = [item.id for item in arguments if isinstance(item, ast.Name)]
            if member.startswith(MEMBER) and 0 < len(names) == len(arguments):
                return result, member, names
    return None


def _calls(chain: Sequence[Statement]) -> list[tuple[str, str, list[str]]]:
    return list(filter(None, map(_call, chain)))


class Containers:
    """Rewrites one routine in place, so that its members lie in containers."""

    def __init__(
        self, routine: Routine, others: Sequence[Statement], classes: Mapping[Routine, Definition]
    ) -> None:
        """`others` are the statements of the class's other methods."""
        self._routine, self._classes = routine, classes
        self._uses: dict[str, list[ast.Name]] = collections.defaultdict(list)
        for statement in (*routine.statements, *others):
            for node in ast.walk(statement.tree):
                if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
                    self._uses[node.id].append(node)
        self._others, self._indexed = others, dict[str, str]()
        self._made = collections.defaultdict(list)
        for value, (tree, _) in routine.expressions.items():
            self._made[id(tree)].append(value)

    def _chains(self, belong: Callable[[Member, Member], bool]) -> Iterator[list[Statement]]:
        """Runs of calls that each take the previous result, and the same other arguments."""
        members, chain = self._routine.members, list[Statement]()
        for statement in self._routine.statements:
            found, last = _call(statement), chain and _call(chain[-1])
            if found and len(self._uses[found[1]]) > 1:
                found = None
            follows = (
                found
                and last
                and found[2] == [last[0], *last[2][1:]]
                and len(self._uses[last[0]]) == 1
                and belong(members[last[1]], members[found[1]])
            )
            if chain and not follows:
                yield chain
                chain = []
            chain += [statement] if found else []

    def gather_lists(self) -> None:
        """Put a row of blocks into a ModuleList, if each takes a cache or a mask of its own."""
        members = self._routine.members
        for chain in list(block_loops.chains(self._routine.statements)):
            keys = [ast.unparse(step.code.func) for step in chain]
            pairs = zip(keys, chain, strict=True)
            for _, group in itertools.groupby(pairs, lambda pair: _stem(members[pair[0]])):
                own, steps = zip(*group, strict=True)
                is_plain = len({tuple(step.arguments[1:]) for step in steps}) == 1
                is_long = steps[0].collect or len(steps) >= block_loops.FEWEST_LISTED
                is_numbered = all(members[key].path[-1:].isdigit() for key in own)
                if (
                    is_long
                    and is_numbered
                    and not is_plain
                    and all(len(self._uses[k]) == 1 for k in own)
                ):
                    name = self._add(self._container_of(own), "nn.ModuleList")
                    self._indexed |= {key: f"{name}[{index}]" for index, key in enumerate(own)}
        self._replace({})

    def gather_runs(self) -> None:
        """Put consecutive blocks of one kind into a container."""

        def belong(a: Member, b: Member) -> bool:
            is_same_kind = a.default_name == b.default_name and _stem(a) == _stem(b)
            return bool(a.routine and b.routine) and is_same_kind

        replaced: dict[Statement, list[Statement]] = {}
        for chain in self._chains(belong):
            if len(chain) > 1:
                whole = self._container_of([key for _, key, _ in _calls(chain)])
                replaced |= self._chained(chain, whole)
        self._replace(replaced)

    def _container_of(self, keys: Sequence[str]) -> Member:
        parts = [self._routine.members.pop(key) for key in keys]
        path = re.sub(r"\b(block|layer)$", r"\1s", _stem(parts[0]))
        others = [member.path for member in self._routine.members.values() if member.path]
        if len(others) > 1 and all(other.startswith(path) for other in others):
            path = ""  # it is the whole model's name
        is_layer = naming.snake_case(parts[0].default_name).endswith("layer")
        return Member(path, "layers" if is_layer else "blocks", parts=parts)

    def gather_numbered(self, may_be_root: bool) -> None:
        """Rebuild the containers that keys such as `features.0` imply."""
        done: set[str] = set()
        members = self._routine.members
        while starts := {_parent(m) for m in members.values() if _index(m) is not None} - done:
            depth = max(start.count(".") + bool(start) for start in starts)
            chains = {frozenset(key for _, key, _ in _calls(c)): c for c in self._chains(_is_next)}
            replaced: dict[Statement, list[Statement]] = {}
            for start in sorted(s for s in starts if s.count(".") + bool(s) == depth):
                done.add(start)
                inside = {
                    key: m
                    for key, m in members.items()
                    if f"{m.name}.".startswith(f"{start}.") or (not start and m.is_layer)
                }
                if start or may_be_root:
                    replaced |= self._numbered(start, inside, chains.get(frozenset(inside)))
            self._replace(replaced)

    def _numbered(
        self, start: str, inside: dict[str, Member], chain: list[Statement] | None
    ) -> dict[Statement, list[Statement]]:
        own = {_index(m): m for m in inside.values() if m.is_layer and _parent(m) == start}
        indices = [index for index in own if index is not None]
        if len(indices) != len(inside) or max(indices) >= len(indices) + LONGEST_GAP:
            return {}
        parts = [
            own.get(i) or Member("", "identity", parsed("nn.Identity()"))
            for i in range(max(indices) + 1)
        ]
        whole = Member(start, "layers", parts=parts, name=start or SELF)
        for key in inside:
            del self._routine.members[key]
        found = chain and _call(chain[0])
        if chain and found and (len(found[2]) == 1 or len(parts) == len(inside)):
            return self._chained(chain, whole)
        name = self._add(whole, "nn.ModuleList")
        for key, member in inside.items():
            self._indexed[key] = f"{name}[{parts.index(member)}]"
        return {}

    def _add(self, whole: Member, container: str) -> str:
        codes = [ast.unparse(part.code) for part in whole.parts if part.code]
        definition = whole.parts[0].routine and self._classes.get(whole.parts[0].routine)
        names = [setting.name for setting in definition.arguments()] if definition else []
        found = list(progressions.find(codes, 3, names[0] if len(names) == 1 else "i"))
        items = [f"*[{run.code} {run.header}]" if run.header else run.code for run in found]
        if container == "nn.Sequential" or whole.name == SELF:
            code = f"nn.Sequential({', '.join(items)})"
        elif found[0].count == len(codes) > 1:
            code = f"{container}({items[0].removeprefix('*')})"
        else:
            code = f"{container}([{', '.join(items)}])"
        whole.code = parsed(code)
        return add_member(self._routine.members, whole)

    def _chained(
        self, chain: Sequence[Statement], whole: Member
    ) -> dict[Statement, list[Statement]]:
        calls = _calls(chain)
        result, (first, *rest) = calls[-1][0], calls[0][2]
        is_loop = bool(rest) or whole.name == SELF
        name = self._add(whole, "nn.ModuleList" if is_loop else "nn.Sequential")
        code = f"{result} = {name}({first})"
        if is_loop:
            step = f"{result} = layer({', '.join([result, *rest])})"
            code = f"{result} = {first}\nfor layer in {name}: {step}"
        new = [Statement(tree, may_inline=not is_loop) for tree in parsed_statements(code)]
        new[0].values = chain[-1].values
        new[-1].calls_layer = new[-1].calls_block = True
        for node in ast.walk(new[-1].tree):
            if isinstance(node, ast.Name) and node.id == name:
                self._uses[name].append(node)
        kept = [part for part in whole.parts if part.default_name != "identity"]
        for statement, part in zip(chain, kept, strict=True):
            part.results += self._made.pop(id(statement.tree.value), ())  # type: ignore[attr-defined]
        return {statement: [] for statement in chain} | {chain[-1]: new}

    def _replace(self, replaced: dict[Statement, list[Statement]]) -> None:
        statements = self._routine.statements
        statements[:] = [new for old in statements for new in replaced.get(old, [old])]
        for statement in (*statements, *self._others) if self._indexed else ():
            substitute(statement.tree, lambda name: self._indexed.get(name, name))
        self._indexed.clear()


def _stem(member: Member) -> str:
    return re.sub(r"[._]*\d+$", "", member.path)


def _parent(member: Member) -> str:
    return member.name.rpartition(".")[0]


def _index(member: Member) -> int | None:
    last = member.name.rpartition(".")[2]
    return int(last) if re.fullmatch(r"0|[1-9]\d{0,5}", last) else None


def _is_next(a: Member, b: Member) -> bool:
    first, second = _index(a), _index(b)
    return _parent(a) == _parent(b) and first is not None and second is not None and first < second
