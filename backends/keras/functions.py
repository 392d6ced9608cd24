"""Prints a model as functions: one for each kind of block, and `build`."""

from __future__ import annotations

import ast
import collections
import itertools
from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir

from irconv.backends.keras import models, ties
from irconv.backends.keras.script import Script
from irconv.backends.printer import naming, progressions
from irconv.backends.printer.definitions import Definition, Outliner
from irconv.backends.printer.nesting import MEMBER, Member, Routine
from irconv.backends.printer.source_file import SourceFile
from irconv.backends.printer.trees import parsed_statements
from irconv.core import provenance, weights
from irconv.core.blocks import Block
from irconv.core.graph import is_constant, present
from irconv.core.names import LONGEST, identifier, words

_POSITIONAL_NAMES = {
    r"(Separable)?Conv\dD(Transpose)?": ("filters", "kernel_size"),
    r"DepthwiseConv\dD": ("kernel_size",),
    r"Dense|LSTM|GRU|SimpleRNN": ("units",),
    r"Embedding": ("count", "dim"),
    r"GroupNormalization": ("groups",),
    r"\w*Dropout(\dD)?": ("dropout",),
    r"GaussianNoise": ("noise",),
    r"L1|L2": ("decay",),
    r"\w+Pooling\dD": ("pool",),
    r"ZeroPadding\dD": ("pads",),
    r"Activation": ("activation",),
}


def inline_unfit_blocks(tree: Block) -> None:
    """Inline the blocks that share weights or are too deep. A function's layers are always new."""
    readers = collections.defaultdict(set)
    for node in tree.nodes():
        for value in filter(is_constant, present(node)):
            assert value.const_value is not None
            if provenance.is_trained(value) or value.const_value.size > weights.SMALL:
                readers[_shared(value)].add(node)

    def is_unfit(block: Block) -> bool:
        nodes = dict.fromkeys(block.nodes())
        held = (_shared(v) for node in nodes for v in present(node) if is_constant(v))
        shares = any(not nodes.keys() >= readers.get(weight, set()) for weight in held)
        return shares or models.depth(nodes, {}) > models.DEEPEST

    tree.dissolve(is_unfit)


def _shared(weight: ir.Value) -> object:
    return ties.source(weight) if provenance.is_trained(weight) else weights.identity(weight)


class FunctionOutliner(Outliner):
    """One attempt to outline a model. It stands only if `to_inline` is empty afterwards."""

    argument_names = _POSITIONAL_NAMES

    def __init__(self, script: Script, keeps_names: bool) -> None:
        """With `keeps_names`, every layer keeps the full name that it has in the source."""
        super().__init__()
        self.script, self._keeps_names = script, keeps_names
        self.weights: dict[str, list[ir.Value]] = {}  # by layer, in Keras's order
        self._roots = [self.outline(routine, name) for name, routine in script.models.items()]
        for routine in script.models.values():
            for member in routine.members.values():
                self._register(member, member.name, None)

    def claim(self, kind: str) -> str:
        wanted = identifier(naming.snake_case(kind), "block")
        ports = (name for own in self.script.models.values() for name in own.parameters.values())
        is_hidden = wanted in (*ports, "mask", "other")
        return self.script.definitions.claim(f"{wanted}_block" if is_hidden else wanted)

    def prepare(self, routine: Routine) -> None:
        for statement in routine.statements:
            match statement.tree:
                case ast.Assign(value=ast.Call(ast.Name(key), tensors)) if key in routine.members:
                    inner = routine.members[key].routine
                    assert inner is not None
                    given = map(ast.unparse, tensors)
                    statement.tree.value = self.definition_of[inner].call(inner, *given, name=key)

    def name_members(self, definition: Definition, is_root: bool) -> None:
        for group in definition.members.values() if self._keeps_names else ():
            own = [naming.relative(member.path, routine.path) for routine, member in group.items()]
            for member in group.values() if own[0] else ():
                member.name = identifier(own[0], member.default_name) if is_root else words(own[0])
        super().name_members(definition, is_root)
        for key in definition.members if is_root else ():
            member = definition.member(key)
            claim = self.script.layers.claim if member.routine else self.script.name
            member.name = claim(member.name)

    def _register(self, member: Member, name: str, outermost: Block | None) -> None:
        """Record the weights by full layer name. A block is inlined if one of its names clashes."""
        if outermost is not None and member.routine is None:
            wanted = identifier(member.path, name)
            is_renamed = member.weights and name != wanted and len(name) < LONGEST
            if (self._keeps_names and is_renamed) or not self.script.is_free(name):
                self.to_inline.add(outermost)
            self.script.name(name)
        if member.routine is None:
            self.weights[name] = list(member.weights.values())
            return
        for inner in member.routine.members.values():
            self._register(inner, f"{name}_{inner.name}", outermost or member.routine.block)

    def text(self, file: SourceFile) -> Iterator[str]:
        names = [definition.name for definition in (*self.definitions, *self._roots)]
        for definition in self.definitions:
            inputs = definition.routines[0].parameters.values()
            tensors = [f"{name}: keras.KerasTensor" for name in inputs]
            listed = ", ".join([*tensors, *definition.parameters(), "*", "name: str"])
            returned = definition.statements[-1].tree.value  # type: ignore[attr-defined]
            several = isinstance(returned, ast.Tuple)
            result = "tuple[keras.KerasTensor, ...]" if several else "keras.KerasTensor"
            header = f"def {definition.name}({listed}) -> {result}:"
            yield _function(file, header, definition, "f'{{name}}_{}'".format, names)
        for definition in self._roots:
            header = f"def {definition.name}() -> keras.Model:"
            yield _function(file, header, definition, repr, names)


def _function(
    file: SourceFile,
    header: str,
    definition: Definition,
    spelled: Callable[[str], str],
    functions: Sequence[str],
) -> str:
    def code(key: str) -> str:
        if key.startswith(MEMBER):
            return spelled(definition.member(key).name)
        return definition.settings[key].name

    file.place(list(definition.places()))
    taken = [*functions, "name", "i", *(setting.name for setting in definition.settings.values())]
    trees = _with_loops(definition.finish(code, taken), functions)
    return file.define(header, [*parsed_statements("\n".join(definition.preamble())), *trees])


def _with_loops(trees: Sequence[ast.stmt], functions: Sequence[str]) -> Iterator[ast.stmt]:
    def is_block(tree: ast.stmt) -> bool:
        match tree:
            case ast.Assign(value=ast.Call(ast.Name(function))):
                return function in functions
        return False

    names = {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
    candidates = (f"i{number or ''}" for number in itertools.count())
    variable = next(name for name in candidates if name not in names)
    for are_blocks, group in itertools.groupby(trees, is_block):
        row = list(group)
        codes = [ast.unparse(ast.fix_missing_locations(tree)) for tree in row if are_blocks]
        yield from () if are_blocks else row
        for run in progressions.find(codes, 2, variable):
            loop = f"{run.header}: {run.code}"
            yield parsed_statements(loop)[0] if run.header else row[run.start]
