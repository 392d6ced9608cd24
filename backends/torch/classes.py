"""Prints the outlined model as `nn.Module` classes: one for each kind of block, and `Model`."""

from __future__ import annotations

import ast
import dataclasses
import keyword
from collections.abc import Collection, Iterator, Mapping, Sequence

from irconv.backends.printer import cache, limits
from irconv.backends.printer.classes import ClassSource
from irconv.backends.printer.definitions import Definition, substitute
from irconv.backends.printer.nesting import MEMBER, Member, Routine, members_in
from irconv.backends.printer.progressions import Progression
from irconv.backends.printer.source_file import SourceFile
from irconv.backends.printer.trees import parsed, simplify
from irconv.backends.torch import constants, freezing, norms
from irconv.backends.torch.containers import SELF
from irconv.backends.torch.outlining import ClassOutliner, is_plain_call
from irconv.backends.torch.state import prefixes


def print_classes(
    model: ClassOutliner, ties: Mapping[str, str], file: SourceFile, written: Sequence[str] = ()
) -> list[str]:
    """The source of each block's class, and then of `Model`.

    `ties` is from `model.weights`, and `written` is the source of further methods of `Model`.
    """
    root = model.definition_of[model.root]
    frozen = freezing.plan(root, model.definitions) if model.context.is_trainable else {}
    found = [_class(file, item, frozen.get(item, ()), {}, {}) for item in model.definitions]
    found.append(_class(file, root, frozen.get(root, ()), ties, model.methods, model.has_cache))
    found[-1].methods += written
    # A layer in a container has no expression of its own, so a hook must fetch its result.
    file.place((y, None, {"layer": key}) for key, layer in model.members() for y in layer.results)
    return list(map(str, found))


def _class(
    file: SourceFile,
    definition: Definition,
    frozen: Sequence[freezing.Call],
    ties: Mapping[str, str],
    methods: Mapping[str, Routine],
    has_cache: bool = False,
) -> ClassSource:
    access = Attributes([definition.member(key) for key in definition.members])
    optional = {}
    for statement in [s for s in definition.conditions if is_plain_call(s)]:
        (key,) = members_in(statement.tree)
        optional[key] = definition.settings[definition.conditions.pop(statement)[0]].name
    file.place(list(definition.places()))
    kept: dict[str, None] = {}  # the settings that the methods read

    def in_forward(key: str) -> str:
        if key.startswith(MEMBER):
            return access.code(definition.member(key).name)
        kept[definition.settings[key].name] = None
        return f"self.{definition.settings[key].name}"

    source = ClassSource(definition.name, "nn.Module", [], definition.parameters())
    body = definition.finish(in_forward, access.loop)
    source.methods.append(file.define(_header("forward", definition, has_cache), body, source.name))
    for name, routine in methods.items():
        body = (method := Definition.of(name, routine)).finish(in_forward, access.loop)
        source.methods.append(file.define(_header(name, method), body, None))
    source.members = definition.preamble()
    _add_members(source, definition, access, optional, ties)
    source.members += [f"self.{name} = {name}" for name in kept]
    source.members += [access.assignment(key, access.code(first)) for key, first in ties.items()]
    source.members += [f"{access.code(key)}.requires_grad_({flag})" for key, flag in frozen]
    return source


def _add_members(
    source: ClassSource,
    definition: Definition,
    access: Attributes,
    optional: Mapping[str, str],
    ties: Collection[str],
) -> None:
    """Add the statements that create the members. `optional` maps a member to its flag, if any."""
    lines, members = source.members, {key: definition.member(key) for key in definition.members}
    parents = {start for member in members.values() for start in prefixes(member.name)[:-1]}
    for key, member in sorted(members.items(), key=lambda item: access.depth(item[1].name)):
        assert member.code is not None
        tree = simplify(substitute(member.code, lambda k: definition.settings[k].name))
        code = limits.named(ast.unparse(norms.choose_classes(tree)), constants.limit)
        if member.name == SELF:
            tree.func = parsed("super().__init__")
            source.base, source.base_init = "nn.Sequential", ast.unparse(tree)
        elif member.is_layer and member.name in ties and member.name not in parents:
            lines += list(access.assign(member.name, code))[:-1]  # its tie replaces the last line
            continue
        elif key in optional:
            lines += access.assign(member.name, f"{code} if {optional[key]} else nn.Identity()")
        else:
            lines += access.assign(member.name, code)
        start = "" if member.name == SELF else f"{member.name}."
        lines += [access.assignment(f"{start}{name}", "None") for name in _lacking(member)]


def _lacking(member: Member) -> Iterator[str]:
    """The parameters to set to None in a stock layer, or in the layers of a container."""
    yield from member.lacks
    for index, part in enumerate(member.parts):
        yield from (f"{index}.{name}" for name in _lacking(part))


def _header(name: str, definition: Definition, has_cache: bool = False) -> str:
    returned = definition.statements[-1].tree.value  # type: ignore[attr-defined]
    count = len(returned.elts) if isinstance(returned, ast.Tuple) else 1
    result = "Tensor" if count == 1 else f"tuple[{', '.join(['Tensor'] * count)}]"
    tensors = list(definition.routines[0].parameters.values())
    if has_cache:
        tensors, result = [*tensors, f"*{cache.PAST}"], "tuple[Tensor, ...]"
    return f"def {name}(self{''.join(f', {x}: Tensor' for x in tensors)}) -> {result}:"


class Attributes:
    """Writes the code that reads or assigns a member by its dotted name."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._own = {member.name for member in members}
        self._lists: dict[str, int] = {}  # the length of each container
        self._present: set[str] = set()  # names that exist already
        for member in members:
            start = "" if member.name == SELF else f"{member.name}."
            for name, inner in [("", member), *member.inside()]:
                whole = f"{start}{name}".rstrip(".")
                self._lists |= {whole: len(inner.parts)} if inner.parts else {}
                self._present |= {f"{whole}.{weight}" for weight in inner.weights if weight}
                self._present |= {p for p in prefixes(whole) if name and p.startswith(start)}

    def depth(self, name: str) -> int:
        """How many other members must be created before this one."""
        return sum(start in self._own for start in prefixes(name)[:-1]) - (name == SELF)

    def code(self, name: str) -> str:
        """The expression for a member, such as `self.layers[0].norm`."""
        start, _, last = name.rpartition(".")
        if not last:
            return "self"
        if start in self._lists and last.isdigit():
            return f"{self.code(start)}[{last}]"
        owner = self.code(start)
        return f"{owner}.{last}" if _is_attribute(last) else f"getattr({owner}, {last!a})"

    def loop(self, run: Progression) -> Progression | None:
        """Write a loop over a whole container. TorchScript cannot index one with a variable."""
        counter = run.header.split()[1]
        for name, length in self._lists.items():
            item = f"= {self.code(name)}[{counter}]("
            if item in run.code and run.header.endswith(f" range({length})"):
                header = f"for {counter}, layer in enumerate({self.code(name)})"
                return dataclasses.replace(
                    run, code=run.code.replace(item, "= layer("), header=header
                )
        return None

    def assignment(self, name: str, code: str) -> str:
        """The statement that sets a member."""
        start, _, last = name.rpartition(".")
        if not _is_attribute(last) and not (start in self._lists and last.isdigit()):
            return f"setattr({self.code(start)}, {last!a}, {code})"
        return f"{self.code(name)} = {code}"

    def assign(self, name: str, code: str) -> Iterator[str]:
        """The statements that create a member, after an `nn.Module()` for each missing parent."""
        for start in prefixes(name):
            if start not in self._present:
                self._present.add(start)
                yield self.assignment(start, code if start == name else "nn.Module()")


def _is_attribute(name: str) -> bool:
    """Whether `self.name` works. Python would mangle a name with two leading underscores."""
    is_identifier = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return is_identifier and not name.startswith("__")
