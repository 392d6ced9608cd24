"""Makes one trace of a function's two: in inference and in training.

Tensors that are computed alike get one number. The training trace is kept, and where it has a
tensor that inference lacks, the next hole or the result reads a `Choice` between the two.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

import tensorflow as tf

from irconv.frontends.tensorflow.body import Body, NodeDef, node_name, operands
from irconv.frontends.tensorflow.graph import functions
from irconv.frontends.tensorflow.graph.freezing import LOOPS
from irconv.frontends.tensorflow.graph.training_ops import is_random
from irconv.frontends.tensorflow.tracing import noise_idioms
from irconv.frontends.tensorflow.tracing.holes import HOLE, Hole, Trace

Number = tuple[int, int]  # of a node, and the index of its result

_COPIES = ("Identity", "IdentityN", "StopGradient")


class Choice:
    """A hole whose operands are its results in training, and then those in inference."""


class NotMerged(Exception):
    """The argument says what a choice cannot hold, as a noun phrase."""


class _Numbering:
    def __init__(self, trace: Trace, table: dict[Hashable, int]) -> None:
        self._trace, self._table = trace, table
        self._draws: Counter[Hashable] = Counter()
        self.nodes: dict[str, int] = {}
        self.copies: dict[str, Number] = {}

    def of(self, tensor: str) -> Number:
        name, _, index = tensor.partition(":")
        return self.copies[tensor] if tensor in self.copies else (self.nodes[name], int(index))

    def visit(self, node: NodeDef) -> int | None:
        """The node's number. None if it only hands its operands on in inference."""
        hole, given = self._trace.holes.get(node.name), tuple(map(self.of, operands(node)))
        if node.op in _COPIES or (hole is not None and hole.is_idle):
            self.copies |= {f"{node.name}:{index}": x for index, x in enumerate(given)}
            return None
        key: Hashable
        if f"{node.name}:0" in (inputs := self._trace.body.inputs):
            key = "input", inputs.index(f"{node.name}:0")
        elif node.op == "Placeholder":
            key = "variable", node.name
        else:
            key = node.op, self._settings(node) if hole is None else hole.key, given
        if hole is not None or is_random(node):
            self._draws[key] += 1
            key = key, self._draws[key]
        self.nodes[node.name] = self._table.setdefault(key, len(self._table))
        return self.nodes[node.name]

    def _settings(self, node: NodeDef) -> Hashable:
        found: list[Hashable] = []
        for name, item in sorted(node.attr.items()):
            if called := [item.func] if item.HasField("func") else list(item.list.func):
                found += [name, *(self._function(function.name) for function in called)]
            elif not name.startswith(("_", "seed")):
                found += [name, item.SerializeToString(deterministic=True)]
        return tuple(found)

    def _function(self, name: str) -> Hashable:
        body = functions.opened(name, self._trace.body.library)
        functions.inline_calls(body)
        inner = _Numbering(Trace(body, ()), self._table)
        for node in body.upstream(body.outputs).values():
            inner.visit(node)
        return tuple(map(inner.of, body.outputs))


def merge(inference: Trace, training: Trace, may_choose: bool) -> Trace:
    """Unless it `may_choose`, the result does as in inference where a choice would be."""
    return _Merger(inference, training.copy(), may_choose).run()


class _Merger:
    def __init__(self, inference: Trace, merged: Trace, may_choose: bool) -> None:
        self._inference, self._merged, self._may_choose = inference, merged, may_choose
        merged.body.library |= inference.body.library
        table: dict[Hashable, int] = {}
        self._theirs, self._ours = _Numbering(inference, table), _Numbering(merged, table)
        self._makers: dict[int, NodeDef] = {}  # the nodes of inference, sorted
        for node in inference.ordered().values():
            if (number := self._theirs.visit(node)) is not None:
                self._makers.setdefault(number, node)
        self._present: dict[int, str] = {}  # those of them that the merged trace has so far

    def run(self) -> Trace:
        body: Body = self._merged.body
        body.nodes = self._merged.ordered()
        readers = body.readers()
        noisy: set[str] = set()
        for node in list(body.nodes.values()):
            number = self._ours.visit(node)
            if number in self._makers:
                self._present.setdefault(number, node.name)
            elif node.op == HOLE:
                if number is not None:
                    self._pair(node)
            else:
                is_noisy = node.op in noise_idioms.DRAWS or noisy & set(map(node_name, node.input))
                if is_noisy and not self._make_noise(node, readers):
                    noisy.add(node.name)
        theirs = self._inference.body.outputs, self._inference.results
        body.outputs = self._chosen(body.outputs, self._merged.results, *theirs)
        self._refuse_loops()
        return self._merged

    def _known(self, tensor: str) -> Number | None:
        return number if (number := self._ours.of(tensor))[0] in self._makers else None

    def _make_noise(self, node: NodeDef, readers: dict[str, list[NodeDef]]) -> bool:
        body = self._merged.body
        if (found := noise_idioms.recognise(body, node, self._known, readers)) is None:
            return False
        x, noise = found
        specs = [tf.TensorSpec(noise_idioms.shape_of(body, x), node.attr["T"].type)]
        self._merged.become_hole(node, Hole(noise, specs, specs, is_idle=True), [x])
        self._ours.visit(node)
        return True

    def _pair(self, node: NodeDef) -> None:
        """Make it stand for the next such hole of inference too, though their operands differ."""
        hole = self._merged.holes[node.name]
        for number, other in self._makers.items():
            twin = self._inference.holes.get(other.name)
            if twin is not None and twin.key == hole.key and number not in self._present:
                node.input[:] = self._chosen(node.input, hole.operands, other.input, twin.operands)
                self._ours.nodes[node.name], self._present[number] = number, node.name
                return

    def _chosen(
        self,
        ours: Sequence[str],
        specs: Sequence[tf.TensorSpec],
        theirs: Sequence[str],
        their_specs: Sequence[tf.TensorSpec],
    ) -> list[str]:
        """Tensors that are ours in training and theirs in inference."""
        found = list(ours)
        places = [i for i, x in enumerate(ours) if self._ours.of(x) != self._theirs.of(theirs[i])]
        others = [self._copied(theirs[index]) for index in places]
        if places and self._may_choose:
            if not all(specs[index].is_compatible_with(their_specs[index]) for index in places):
                raise NotMerged("a tensor that has another shape or dtype in training")
            results = [their_specs[index] for index in places]
            node, given = self._merged.body.add("choice"), [ours[index] for index in places]
            self._merged.become_hole(node, Hole(Choice(), results * 2, results), [*given, *others])
            others = [f"{node.name}:{index}" for index in range(len(places))]
        for index, tensor in zip(places, others, strict=True):
            found[index] = tensor
        return found

    def _copied(self, tensor: str) -> str:
        """A tensor of inference, with the nodes for it that the merged trace lacks."""
        lacking, pending = set(), [tensor]
        while pending:
            number, _ = self._theirs.of(pending.pop())
            if number not in self._present and number not in lacking:
                lacking.add(number)
                pending += operands(self._makers[number])

        def own(name: str) -> str:
            number, index = self._theirs.of(name)
            return f"{self._present[number]}:{index}"

        body = self._merged.body
        for number, node in self._makers.items():
            if number not in lacking:
                continue
            if node.op == "Placeholder":  # a variable, which has one name in both
                self._present[number] = body.adopt(node).name
                continue
            copy = body.add(f"inference/{node.name}")
            self._present[number] = name = copy.name
            copy.CopyFrom(node)
            copy.name, copy.input[:] = name, [own(x) for x in operands(node)]
            if (hole := self._inference.holes.get(node.name)) is not None:
                self._merged.holes[name] = replace(hole, is_inference=True)
        return own(tensor)

    def _refuse_loops(self) -> None:
        """A choice between two copies of a loop would be right, but no one could read it."""
        for name, node in self._merged.ordered().items() if self._may_choose else ():
            if node.op in LOOPS and self._ours.nodes.get(name) not in (None, *self._makers):
                raise NotMerged("a loop that runs otherwise in training")
