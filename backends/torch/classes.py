"""Prints a model as `nn.Module` classes: one for each kind of block, and `Model`."""

from __future__ import annotations

import ast
import collections
import itertools
import math
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import onnx_ir as ir

from irconv.backends import conditions
from irconv.backends.printer.definitions import Definition, Outliner, substitute
from irconv.backends.printer.function import RESERVED
from irconv.backends.printer.literals import parsed, tidy
from irconv.backends.printer.nesting import MEMBER, Member, Routine, add_member
from irconv.backends.printer.source_file import SourceFile
from irconv.backends.printer.statements import Statement
from irconv.backends.torch import containers, freezing, norms
from irconv.backends.torch.attributes import Attributes
from irconv.backends.torch.containers import ITSELF, Containers
from irconv.backends.torch.parameters import may_train
from irconv.backends.torch.precision import KEEPER
from irconv.backends.torch.printer import Job, Printer
from irconv.backends.torch.state import TAKEN, State, is_usable, prefixes
from irconv.core import modules, provenance, weights
from irconv.core.blocks import Block
from irconv.core.graph import rank
from irconv.core.names import Namespace

_ARGUMENTS = {
    r"Conv(Transpose)?\dd": ("in_channels", "out_channels", "kernel_size"),
    r"Linear": ("in_features", "out_features"),
    r"Embedding": ("count", "dim"),
    r"GroupNorm": ("groups", "channels"),
    r"(Batch|Instance)Norm\dd|PReLU": ("channels",),
    r"(Layer|RMS)Norm": ("dim",),
    r"LSTM|GRU|RNN": ("input_size", "hidden_size"),
    r"\w*Dropout(\dd)?": ("dropout",),
    r"DropPath": ("drop_rate",),
    r"GaussianNoise": ("stddev",),
    r"(Max|Avg)Pool\dd": ("pool",),
    r"(max|avg)_pool\dd": ("x", "pool"),
    r"pad": ("x", "pads"),
    r"range": ("depth",),
    r"tensor|stored": ("values",),
}
_ALIAS = "alias"  # a member that is only another name for a layer


class Classes(Outliner):
    argument_names, member_names, makes_classes = _ARGUMENTS, TAKEN, True

    def __init__(
        self, model: ir.Model, tree: Block, input_names: Sequence[str], is_channels_last: bool
    ) -> None:
        super().__init__()
        self.job = Job(model)
        self.unwanted, self._reused = self.job.unwanted, set[str]()
        self._tree, self._names = (
            tree,
            Namespace([*RESERVED, KEEPER, "Model", "Path", "None", "load"]),
        )
        self._printer = Printer(self.job, tree, model.graph.inputs, input_names)
        for check in conditions.checks(model):
            self._printer.body.add(check.statement(self._input_size))
        self._printer.print_items(tree.items)
        results = [self._result(value, is_channels_last) for value in model.graph.outputs]
        self._printer.body.add(f"return {', '.join(results)}")
        self.root = self._printer.routine(tree)
        self.member_names = [*TAKEN, *self.job.methods]
        for name in self.job.snippets - {KEEPER}:
            self._names.claim(name)
        if not self.unwanted:
            self.outline(self.root, "Model")

    def _result(self, value: ir.Value, is_channels_last: bool) -> str:
        """An output has the usual memory format, and the dtype of the input that it comes from."""
        like = self.job.precision.source.get(value)
        code = self._printer.with_dtype_of(value, like) if like else self._printer[value]
        return f"{code}.contiguous()" if is_channels_last and rank(value) > 2 else code

    def _input_size(self, value: ir.Value, axis: int) -> str:
        return self._printer.axis_size(self._printer[value], axis)

    def claim(self, kind: str) -> str:
        numbered = (f"{kind}{number}" for number in itertools.count(2))
        free = filter(self._names.is_free, itertools.chain([kind], numbered))
        return self._names.claim(next(free))

    def is_required(self, routine: Routine) -> bool:
        return self.job.state.keeps_keys or super().is_required(routine)

    def can_skip(self, statement: Statement) -> bool:
        """TorchScript compiles both sides of a condition, so only a module may be absent.

        Identity then stands for it, so nothing else may call it.
        """
        keys = _members_in(statement.tree)
        return not keys or (_is_plain_call(statement) and keys[0] not in self._reused)

    def prepare(self, routine: Routine) -> None:
        is_root = routine is self.root
        for member in routine.members.values():
            if member.routine and member.routine.definition:
                member.code = member.routine.definition.call(member.routine)
                if self.job.state.keeps_keys:
                    member.name = ".".join(member.routine.block.path[len(routine.block.path) :])
        self._join_twins(routine)
        uses = collections.Counter(k for s in routine.statements for k in _members_in(s.tree))
        self._reused |= {key for key, count in uses.items() if count > 1}
        others = [s for p in self.job.methods.values() for s in p.body.statements if is_root]
        if not self.job.state.keeps_keys:
            Containers(routine, others).gather_runs()
            return
        _make_modules(routine)
        if is_root:
            self._add_idle_state()
        Containers(routine, others).gather_numbered(is_root)

    def _join_twins(self, routine: Routine) -> None:
        """A block that runs twice, on the same weights, is one module."""
        layers = {m.name: key for key, m in routine.members.items() if m.name and not m.routine}
        firsts = dict[object, str](layers.items())  # a block cannot stand where a layer does
        renamed: dict[str, str] = {}
        for key, member in routine.members.items():
            if member.routine and member.code:
                held = tuple(State.identity(weight) for _, weight in _weights(member))
                what = ast.dump(member.code), held or key
                first = firsts.setdefault(member.name or what, key)
                other = routine.members[first]
                if first != key and member.name and not _is_same(member, other):
                    self.unwanted |= {m.routine.block for m in (member, other) if m.routine}
                elif first != key:
                    renamed[key] = first
        for statement in routine.statements if renamed else ():
            substitute(statement.tree, lambda key: renamed.get(key, key))
        for key in renamed:
            del routine.members[key]

    def _add_idle_state(self) -> None:
        """A strict load wants a place for the entries that the outputs do not depend on.

        Floats that went into another tensor get none: loading them would seem to work.
        """
        held, members = dict(_weights(self.root.member)), dict(self.root.member.inside())
        present = set(map(State.identity, held.values()))
        aliases = self._add_aliases(held)
        for key, entry in self.job.state.entries.items():
            layer, _, last = key.rpartition(".")
            is_lost = entry.is_read and (entry.weight, ()) not in present
            if is_lost and entry.tensor.dtype.is_floating_point():
                continue
            if layer in aliases and last in aliases[layer].weights:
                continue
            if key not in held and not (last == "num_batches_tracked" and layer in members):
                self._printer.stored(self.job.state.value(key), key)

    def _add_aliases(self, held: Mapping[str, ir.Value]) -> dict[str, Member]:
        """A BatchNorm's further names. Copies of its statistics would go stale in training."""
        norms = {
            State.identity(member.weights["running_mean"]): member
            for _, member in self.members()
            if "running_mean" in member.weights
        }
        aliases = {}
        for key, entry in self.job.state.entries.items():
            name, _, last = key.rpartition(".")
            norm = norms.get((entry.weight, ())) if last == "running_mean" else None
            keys = {f"{name}.{own}" for own in norm.weights} if norm else set()
            if norm and name and key not in held and keys <= self.job.state.entries.keys():
                alias = Member("", _ALIAS, parsed("nn.Identity()"), norm.weights, name=name)
                aliases[name], self.job.layers[alias] = alias, self.job.layers[norm]
                self._printer.add_member(alias)
        return aliases

    def text(self, file: SourceFile) -> list[str]:
        """Ask for `weights` first."""
        assert self.root.definition is not None
        frozen = freezing.plan(self.root, self.definitions) if self.job.is_trainable else {}
        every = *self.definitions, self.root.definition
        return [self._class(file, item, frozen.get(item, ())) for item in every]

    def members(self) -> Iterator[tuple[str, Member]]:
        """Every layer, block and tensor, under its key."""
        for name, member in self.root.member.inside():
            yield name.removeprefix(f"{ITSELF}."), member

    def weights(self) -> tuple[dict[str, ir.Value], dict[str, str]]:
        """What the file stores, and the keys that are tied to another."""
        stored: dict[str, ir.Value] = {}
        ties = self._shared_norms()
        aliases = tuple(f"{key}." for key in ties)
        holders: dict[object, str] = {}
        for key, weight in _weights(self.root.member):
            if key.startswith(aliases):
                continue
            first = holders.setdefault(State.identity(weight), key)
            if first != key and self._needs_tie(weight, first + key):
                ties[key] = first
            else:
                stored[key] = weight
        return stored, ties

    def _needs_tie(self, weight: ir.Value, keys: str) -> bool:
        is_large = _size(weight) > weights.SMALL
        if self.job.is_trainable:
            return is_large or provenance.is_trained(weight) or may_train(weight)
        return is_large and ".running_" not in keys

    def _shared_norms(self) -> dict[str, str]:
        """A BatchNorm in several places is one module. Tied buffers would part at `to()`."""
        firsts: dict[object, str] = {}
        ties = {}
        members = self.members() if self.job.is_trainable else ()
        for key, member in sorted(members, key=lambda item: item[1].usual == _ALIAS):
            is_norm = "running_mean" in member.weights
            if is_norm and (first := firsts.setdefault(self.job.layers[member], key)) != key:
                ties[key] = first
        return ties

    def _class(
        self, file: SourceFile, definition: Definition, frozen: Sequence[freezing.Call]
    ) -> str:
        is_root = definition is self.root.definition
        access = Attributes([definition.member(key) for key in definition.members])
        optional = {}
        for statement in [s for s in definition.conditions if _is_plain_call(s)]:
            (key,) = _members_in(statement.tree)
            optional[key] = definition.settings[definition.conditions.pop(statement)[0]].name
        file.place(list(definition.places()))

        kept: dict[str, None] = {}

        def in_forward(key: str) -> str:
            if key.startswith(MEMBER):
                return access.code(definition.member(key).name)
            kept[definition.settings[key].name] = None
            return f"self.{definition.settings[key].name}"

        methods = [_method(file, "forward", definition, in_forward, definition.name)]
        for name, printer in reversed(self.job.methods.items()) if is_root else ():
            inner = Definition.of(name, printer.routine(self._tree))
            methods.append(_method(file, name, inner, in_forward, None))
        if is_root:
            self._place_layers(file)

        ties = self.weights()[1] if is_root else {}
        lines = [*_members(definition, access, optional, ties), *(f"self.{n} = {n}" for n in kept)]
        for key, first in ties.items():
            lines.append(access.assignment(key, access.code(first)))
        lines += [f"{access.code(key)}.requires_grad_({flag})" for key, flag in frozen]
        parameters = ", ".join(["self", *definition.parameters()])
        if (parameters, lines) != ("self", ["super().__init__()"]):
            methods.insert(0, "\n    ".join([f"def __init__({parameters}) -> None:", *lines]))
        body = "\n\n".join(methods)
        is_list = any(definition.member(key).name == ITSELF for key in definition.members)
        base = "nn.Sequential" if is_list else "nn.Module"
        return f"class {definition.name}({base}):\n{textwrap.indent(body, '    ')}"

    def _place_layers(self, file: SourceFile) -> None:
        """What a layer in a list gives has no expression of its own, so a hook must fetch it."""
        file.place(
            (value, None, {"layer": key.removeprefix(f"{ITSELF}.")})
            for key, member in self.root.member.inside()
            for value in member.results
        )


def _members(
    definition: Definition, access: Attributes, optional: Mapping[str, str], ties: Collection[str]
) -> list[str]:
    """The statements that make the members. `optional` has the flag of those that have one."""
    lines = ["super().__init__()", *definition.preamble()]
    members = {key: definition.member(key) for key in definition.members}
    parents = {start for member in members.values() for start in prefixes(member.name)[:-1]}
    for key, member in sorted(members.items(), key=lambda item: access.depth(item[1].name)):
        assert member.code is not None
        tree = tidy(substitute(member.code, lambda k: definition.settings[k].name))
        code = ast.unparse(norms.choose_classes(tree))
        if member.name == ITSELF:
            lines[0] = code.replace("nn.Sequential", "super().__init__", 1)
        elif member.is_layer and member.name in ties and member.name not in parents:
            lines += list(access.assign(member.name, code))[:-1]  # its tie takes the last's place
            continue
        elif key in optional:
            lines += access.assign(member.name, f"{code} if {optional[key]} else nn.Identity()")
        else:
            lines += access.assign(member.name, code)
        start = "" if member.name == ITSELF else f"{member.name}."
        lines += [access.assignment(f"{start}{name}", "None") for name in _lacking(member)]
    return lines


def _lacking(member: Member) -> Iterator[str]:
    """The parameters to take from a stock layer, or from those in a list."""
    yield from member.lacks
    for index, part in enumerate(member.parts):
        yield from (f"{index}.{name}" for name in _lacking(part))


def _method(
    file: SourceFile,
    name: str,
    definition: Definition,
    code: Callable[[str], str],
    owner: str | None,
) -> str:
    returned = definition.statements[-1].tree.value  # type: ignore[attr-defined]
    count = len(returned.elts) if isinstance(returned, ast.Tuple) else 1
    result = "torch.Tensor" if count == 1 else f"tuple[{', '.join(['torch.Tensor'] * count)}]"
    tensors = "".join(f", {p}: torch.Tensor" for p in definition.routines[0].parameters.values())
    return file.define(f"def {name}(self{tensors}) -> {result}:", definition.finish(code), owner)


def _size(weight: ir.Value) -> int:
    return math.prod(weights.shape_of(weight))


def _weights(member: Member) -> Iterator[tuple[str, ir.Value]]:
    for name, inner in member.inside():
        for key, weight in inner.weights.items():
            yield f"{name}.{key}".removeprefix(f"{ITSELF}.").removesuffix("."), weight


def _is_same(a: Member, b: Member) -> bool:
    own, other = ([State.identity(weight) for _, weight in _weights(m)] for m in (a, b))
    return bool(a.code and b.code and ast.dump(a.code) == ast.dump(b.code)) and own == other


def _members_in(tree: ast.AST) -> list[str]:
    return [n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and n.id.startswith(MEMBER)]


def _is_plain_call(statement: Statement) -> bool:
    match statement.tree:
        case ast.Assign([ast.Name()], ast.Call(ast.Name(), [ast.Name()], [])):
            return len(_members_in(statement.tree)) == 1
    return False


def _make_modules(routine: Routine) -> None:
    """An activation or a pool that stood in a Sequential stands there again."""
    nodes = {
        id(tree): value.producer() for value, (tree, _) in reversed(routine.expressions.items())
    }
    taken = {start for member in routine.members.values() for start in prefixes(member.name)}
    for statement in routine.statements:
        code = getattr(statement.tree, "value", None)
        if code is None or (node := nodes.get(id(code))) is None:
            continue
        path, depth = modules.path(node), len(routine.block.path)
        name = ".".join(path[depth:])
        is_listed = name and path[-1].isdigit() and path[:depth] == routine.block.path
        if (
            is_listed
            and name not in taken
            and is_usable(name)
            and (found := containers.as_module(code))
        ):
            key = add_member(routine.members, Member("", "layer", found[0], name=name))
            code.func, code.args, code.keywords = ast.Name(key, ast.Load()), [found[1]], []
            taken.add(name)
