"""Prints a model as functions: one for each kind of block, and `build`."""

from __future__ import annotations

import ast
import collections
from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir

from irconv.backends.keras import models, ties
from irconv.backends.keras.script import Script
from irconv.backends.printer import naming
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
    r"UpSampling\dD": ("factor",),
    r"Cropping\dD": ("crops",),
    r"Resizing": ("height", "columns"),
    r"ZeroPadding\dD": ("pads",),
    r"Activation": ("activation",),
}


def inline_unfit_blocks(tree: Block) -> None:
    """Inline the blocks that share weights or are too deep. A function's layers are always new."""
    readers = collections.defaultdict(set)
    for node in (node for part in (tree, *tree.bodies) for node in part.nodes()):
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

    def claim(self, kinds: Sequence[str]) -> str:
        models = self.script.models.values()
        routines = (routine for model in models for routine in (model, *model.descendants()))
        hiding = {name for routine in routines for name in routine.parameters.values()}
        names = (identifier(naming.snake_case(kind), "block") for kind in kinds)
        wanted = [f"{name}_block" if name in hiding else name for name in names]
        functions = self.script.definitions
        return functions.claim(next(filter(functions.is_free, wanted), wanted[0]))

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
            if member not in self.script.outputs:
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
            settings = definition.parameters(annotated=False)
            header = f"def {definition.name}({', '.join([*inputs, *settings, '*', 'name'])}):"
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
    taken = [*functions, "name", *(setting.name for setting in definition.settings.values())]
    trees = definition.finish(code, lambda loop: loop, taken)
    return file.define(header, [*parsed_statements("\n".join(definition.preamble())), *trees])
