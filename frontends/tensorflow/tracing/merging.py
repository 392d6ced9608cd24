"""Merges a function's inference trace and training trace into one.

Value numbering finds the tensors that both traces share. The training trace is kept. Where a hole
or a result reads a tensor that differs in inference, it gets a `Choice` between the two.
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
    """Fills a hole that selects by mode. Its operands are the training, then inference, values."""


class NotMerged(Exception):
    """The traces cannot be merged. The message is a noun phrase for the cause."""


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
        """Number a node. Returns None if it is an identity in inference."""
        hole, given = self._trace.holes.get(node.name), tuple(map(self.of, operands(node)))
        if node.op in _COPIES or (hole is not None and hole.is_identity):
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
        body = functions.to_body(name, self._trace.body.library)
        functions.inline_calls(body)
        inner = _Numbering(Trace(body, ()), self._table)
        for node in body.upstream(body.outputs).values():
            inner.visit(node)
        return tuple(map(inner.of, body.outputs))


def merge(inference: Trace, training: Trace, may_choose: bool) -> Trace:
    """Merge the traces. Without `may_choose`, the inference value wins where they differ."""
    return _Merger(inference, training.copy(), may_choose).run()


class _Merger:
    def __init__(self, inference: Trace, merged: Trace, may_choose: bool) -> None:
        self._inference, self._merged, self._may_choose = inference, merged, may_choose
        merged.body.library |= inference.body.library
        table: dict[Hashable, int] = {}
        # The value numbers of the inference trace, and of the merged one.
        self._old, self._new = _Numbering(inference, table), _Numbering(merged, table)
        self._producers: dict[int, NodeDef] = {}  # the nodes of inference, sorted
        for node in inference.ordered().values():
            if (number := self._old.visit(node)) is not None:
                self._producers.setdefault(number, node)
        self._present: dict[int, str] = {}  # those of them that the merged trace has so far

    def run(self) -> Trace:
        body: Body = self._merged.body
        body.nodes = self._merged.ordered()
        readers = body.readers()
        noisy: set[str] = set()
        for node in list(body.nodes.values()):
            number = self._new.visit(node)
            if number in self._producers:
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
        return number if (number := self._new.of(tensor))[0] in self._producers else None

    def _make_noise(self, node: NodeDef, readers: dict[str, list[NodeDef]]) -> bool:
        body = self._merged.body
        if (found := noise_idioms.recognise(body, node, self._known, readers)) is None:
            return False
        x, noise = found
        specs = [tf.TensorSpec(noise_idioms.shape_of(body, x), node.attr["T"].type)]
        self._merged.become_hole(node, Hole(noise, specs, specs, is_identity=True), [x])
        self._new.visit(node)
        return True

    def _pair(self, node: NodeDef) -> None:
        """Match a hole to the next unmatched inference hole of its key, whatever its operands."""
        hole = self._merged.holes[node.name]
        for number, other in self._producers.items():
            twin = self._inference.holes.get(other.name)
            if twin is not None and twin.key == hole.key and number not in self._present:
                node.input[:] = self._chosen(node.input, hole.operands, other.input, twin.operands)
                self._new.nodes[node.name], self._present[number] = number, node.name
                return

    def _chosen(
        self,
        ours: Sequence[str],
        specs: Sequence[tf.TensorSpec],
        theirs: Sequence[str],
        their_specs: Sequence[tf.TensorSpec],
    ) -> list[str]:
        """Tensors that equal `ours` in training and `theirs` in inference."""
        found = list(ours)
        places = [i for i, x in enumerate(ours) if self._new.of(x) != self._old.of(theirs[i])]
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
        """Copy an inference tensor into the merged trace, with any nodes that it needs."""
        lacking, pending = set(), [tensor]
        while pending:
            number, _ = self._old.of(pending.pop())
            if number not in self._present and number not in lacking:
                lacking.add(number)
                pending += operands(self._producers[number])

        def own(name: str) -> str:
            number, index = self._old.of(name)
            return f"{self._present[number]}:{index}"

        body = self._merged.body
        for number, node in self._producers.items():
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
        """Refuse a loop that differs by mode. Two copies would be right but unreadable."""
        for name, node in self._merged.ordered().items() if self._may_choose else ():
            if node.op in LOOPS and self._new.nodes.get(name) not in (None, *self._producers):
                raise NotMerged("a loop that runs otherwise in training")
