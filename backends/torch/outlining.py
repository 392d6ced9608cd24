"""Decides which classes a PyTorch model has, what their members are, and which weights are tied."""

from __future__ import annotations

import ast
import collections
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from irconv.backends import conditions
from irconv.backends.parameters import is_parameter
from irconv.backends.printer import cache
from irconv.backends.printer.definitions import Outliner, substitute
from irconv.backends.printer.function import RESERVED
from irconv.backends.printer.nesting import Member, Routine, add_member, members_in
from irconv.backends.printer.statements import Statement
from irconv.backends.printer.trees import parsed
from irconv.backends.torch import containers, size_checks
from irconv.backends.torch.containers import SELF, Containers
from irconv.backends.torch.precision import FLOAT32_BUFFER
from irconv.backends.torch.printer import Context, Printer
from irconv.backends.torch.state import TAKEN, StateDict, is_usable, prefixes
from irconv.core import modules, provenance, weights
from irconv.core.blocks import Block
from irconv.core.graph import rank
from irconv.core.names import Namespace

_POSITIONAL_NAMES = {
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


class ClassOutliner(Outliner):
    """One attempt to outline a model. It stands only if `to_inline` is empty afterwards."""

    argument_names, member_names, makes_classes = _POSITIONAL_NAMES, TAKEN, True

    def __init__(
        self,
        model: ir.Model,
        tree: Block,
        input_names: Sequence[str],
        is_channels_last: bool,
        lists_cache: bool,
    ) -> None:
        super().__init__()
        self.context = Context(model)
        self.to_inline, self._reused = self.context.to_inline, set[str]()
        self._names = Namespace([*RESERVED, FLOAT32_BUFFER, "Model", "Path", "None", "load"])
        self._printer = Printer(self.context, tree, model.graph.inputs, input_names)
        past, present = cache.ports(model) if lists_cache else ((), ())
        self.has_cache = bool(past)
        self._printer.list_inputs(cache.PAST, past)
        size_checks.print_checks(self._printer, conditions.checks(model), self.has_cache)
        self._printer.print_items(tree.items)
        results = [self._result(value, is_channels_last) for value in model.graph.outputs]
        returned = [results[0], f"*{cache.PRESENT}"] if present else results
        self._printer.body.add(f"return {', '.join(returned)}")
        self.root = self._printer.routine(tree)
        if present:
            cache.collect(self.root.statements, results[1:])
        self.methods = {name: p.routine(tree) for name, p in reversed(self.context.methods.items())}
        for method in self.methods.values():
            method.may_repeat()
            self.root.children += method.children
        self.member_names = [*TAKEN, *self.context.methods]
        for name in self.context.snippets - {FLOAT32_BUFFER}:
            self._names.claim(name)
        if not self.to_inline:
            self.outline(self.root, "Model")

    def _result(self, value: ir.Value, is_channels_last: bool) -> str:
        """An output in contiguous format, and in the dtype of the input that it derives from."""
        like = self.context.precision.source.get(value)
        code = self._printer.with_dtype_of(value, like) if like else self._printer[value]
        return f"{code}.contiguous()" if is_channels_last and rank(value) > 2 else code

    def claim(self, kinds: Sequence[str]) -> str:
        numbered = (f"{kinds[0]}{number}" for number in itertools.count(2))
        free = filter(self._names.is_free, itertools.chain(kinds, numbered))
        return self._names.claim(next(free))

    def is_required(self, routine: Routine) -> bool:
        return self.context.state.keeps_keys or super().is_required(routine)

    def can_skip(self, statement: Statement) -> bool:
        """Allow a member to be optional only if it is a module that is called once.

        TorchScript compiles both sides of a condition, so an Identity must replace the member.
        """
        keys = members_in(statement.tree)
        return not keys or (is_plain_call(statement) and keys[0] not in self._reused)

    def prepare(self, routine: Routine) -> None:
        is_root = routine is self.root
        for member in routine.members.values():
            if member.routine in self.definition_of:
                member.code = self.definition_of[member.routine].call(member.routine)
                if self.context.state.keeps_keys:
                    member.name = ".".join(member.routine.block.path[len(routine.block.path) :])
        functions = [routine, *(self.methods.values() if is_root else ())]

        def beside(own: Routine | None) -> list[Statement]:
            return [item for other in functions if other is not own for item in other.statements]

        self._merge_repeated_blocks(routine, beside(None))
        uses = collections.Counter(k for s in routine.statements for k in members_in(s.tree))
        self._reused |= {key for key, count in uses.items() if count > 1}
        if not self.context.state.keeps_keys:
            for own in functions:
                Containers(own, beside(own), self.definition_of).gather_lists()
                Containers(own, beside(own), self.definition_of).gather_runs()
            return
        _make_modules(routine)
        if is_root:
            self._add_unused_state()
        Containers(routine, beside(routine), self.definition_of).gather_numbered(is_root)

    def _merge_repeated_blocks(self, routine: Routine, statements: Sequence[Statement]) -> None:
        """Turn a block that runs twice on the same weights into one module."""
        layers = {m.name: key for key, m in routine.members.items() if m.name and not m.routine}
        firsts = dict[object, str](layers.items())  # a block cannot stand where a layer does
        renamed: dict[str, str] = {}
        for key, member in routine.members.items():
            if member.routine and member.code:
                held = tuple(StateDict.identity(weight) for _, weight in _weights(member))
                what = ast.dump(member.code), held or key
                first = firsts.setdefault(member.name or what, key)
                other = routine.members[first]
                if first != key and member.name and not _is_same(member, other):
                    self.to_inline |= {m.routine.block for m in (member, other) if m.routine}
                elif first != key:
                    renamed[key] = first
        for statement in statements if renamed else ():
            substitute(statement.tree, lambda key: renamed.get(key, key))
        for key in renamed:
            del routine.members[key]

    def _add_unused_state(self) -> None:
        """Add the state-dict entries that no output depends on, which a strict load expects.

        Floats that were folded into another tensor are left out: loading them would have no effect.
        """
        held, members = dict(_weights(self.root.member)), dict(self.root.member.inside())
        present = set(map(StateDict.identity, held.values()))
        aliases = self._add_aliases(held)
        for key, entry in self.context.state.entries.items():
            layer, _, last = key.rpartition(".")
            is_lost = entry.is_read and (entry.weight, ()) not in present
            if is_lost and entry.tensor.dtype.is_floating_point():
                continue
            if layer in aliases and last in aliases[layer].weights:
                continue
            if key not in held and not (last == "num_batches_tracked" and layer in members):
                self._printer.stored(self.context.state.value(key), key)

    def _add_aliases(self, held: Mapping[str, ir.Value]) -> dict[str, Member]:
        """Add the other names of each shared BatchNorm. Copied statistics would go stale."""
        norms = {
            StateDict.identity(member.weights["running_mean"]): member
            for _, member in self.members()
            if "running_mean" in member.weights
        }
        aliases = {}
        for key, entry in self.context.state.entries.items():
            name, _, last = key.rpartition(".")
            norm = norms.get((entry.weight, ())) if last == "running_mean" else None
            keys = {f"{name}.{own}" for own in norm.weights} if norm else set()
            if norm and name and key not in held and keys <= self.context.state.entries.keys():
                alias = Member("", _ALIAS, parsed("nn.Identity()"), norm.weights, name=name)
                aliases[name], self.context.layers[alias] = alias, self.context.layers[norm]
                self._printer.add_member(alias)
        return aliases

    def members(self) -> Iterator[tuple[str, Member]]:
        """Every layer, block and tensor, with its state-dict key."""
        for name, member in self.root.member.inside():
            yield name.removeprefix(f"{SELF}."), member

    def weights(self) -> tuple[dict[str, ir.Value], dict[str, str]]:
        """The tensors to store by key, and for each tied key the key that it shares."""
        stored: dict[str, ir.Value] = {}
        ties = self._shared_norms()
        aliases = tuple(f"{key}." for key in ties)
        holders: dict[object, str] = {}
        for key, weight in _weights(self.root.member):
            if key.startswith(aliases):
                continue
            first = holders.setdefault(StateDict.identity(weight), key)
            if first != key and self._needs_tie(weight, first + key):
                ties[key] = first
            else:
                stored[key] = weight
        return stored, ties

    def _needs_tie(self, weight: ir.Value, keys: str) -> bool:
        is_large = math.prod(weights.shape_of(weight)) > weights.SMALL
        if self.context.is_trainable:
            return is_large or provenance.is_trained(weight) or is_parameter(weight)
        return is_large and ".running_" not in keys

    def _shared_norms(self) -> dict[str, str]:
        """Tie shared BatchNorms as whole modules, because `to()` would untie their buffers."""
        firsts: dict[object, str] = {}
        ties = {}
        members = self.members() if self.context.is_trainable else ()
        for key, member in sorted(members, key=lambda item: item[1].default_name == _ALIAS):
            is_norm = "running_mean" in member.weights
            if is_norm and (first := firsts.setdefault(self.context.layers[member], key)) != key:
                ties[key] = first
        return ties


def _weights(member: Member) -> Iterator[tuple[str, ir.Value]]:
    for name, inner in member.inside():
        for key, weight in inner.weights.items():
            yield f"{name}.{key}".removeprefix(f"{SELF}.").removesuffix("."), weight


def _is_same(a: Member, b: Member) -> bool:
    own, other = ([StateDict.identity(weight) for _, weight in _weights(m)] for m in (a, b))
    return bool(a.code and b.code and ast.dump(a.code) == ast.dump(b.code)) and own == other


def is_plain_call(statement: Statement) -> bool:
    """Whether the statement has the form `y = member(x)`."""
    match statement.tree:
        case ast.Assign([ast.Name()], ast.Call(ast.Name(), [ast.Name()], [])):
            return len(members_in(statement.tree)) == 1
    return False


def _make_modules(routine: Routine) -> None:
    """Turn activations and pools back into modules where the source had them in a Sequential."""
    nodes = {id(tree): v.producer() for v, (tree, _) in reversed(routine.expressions.items())}
    taken = {start for member in routine.members.values() for start in prefixes(member.name)}
    for statement in routine.statements:
        code = getattr(statement.tree, "value", None)
        if code is None or (node := nodes.get(id(code))) is None:
            continue
        path, depth = modules.path(node), len(routine.block.path)
        name = ".".join(path[depth:])
        is_listed = name and path[-1].isdigit() and path[:depth] == routine.block.path
        is_free = name not in taken and is_usable(name)
        if is_listed and is_free and (found := containers.as_module(code)):
            key = add_member(routine.members, Member("", "layer", found[0], name=name))
            code.func, code.args, code.keywords = ast.Name(key, ast.Load()), [found[1]], []
            taken.add(name)
