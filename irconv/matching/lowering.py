"""Brings both models into one form: fixed sizes, channels first, and every weight as it is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from irconv.core import provenance, weights
from irconv.core.builder import Builder
from irconv.core.graph import (
    array,
    attribute,
    dims,
    dtype,
    is_constant,
    is_float,
    kind,
    made_only_for,
    operand,
    present,
    rank,
    required,
    scalar,
    static_shape,
)
from irconv.core.names import is_made_up
from irconv.core.onnx_io import saving
from irconv.core.ports import Label, Labels
from irconv.core.provenance import WeightOrigin
from irconv.core.rewriting import attempt, replace
from irconv.matching import movement
from irconv.matching.tags import Tags
from irconv.passes.decompose import DECOMPOSITIONS
from irconv.passes.enter.lift import lift
from irconv.passes.enter.tidy import tidy
from irconv.verification.built import to_built_layout
from irconv.verification.graph_runtime import GraphRuntime, Program
from irconv.verification.result import Inconclusive
from irconv.verification.workers import ChildError

Shapes = Mapping[str, tuple[int, ...]]
RunPasses = Callable[[ir.Model], None]


@dataclass(frozen=True)
class Lowered:
    """A model after the passes, with what is needed to trace its weights back."""

    model: ir.Model
    stored: dict[str, np.ndarray]  # the float constants as they were before the passes
    joined: dict[str, list[str]]  # by weight, all those that it is joined or computed with
    variances: tuple[str, ...] = ()  # the weights that stand in the graph for their own roots

    @property
    def labels(self) -> Labels:
        return Labels.of(self.model)

    @property
    def inputs(self) -> dict[str, tuple[Label, ir.Value]]:
        """The inputs in order, keyed by their names before the passes."""
        pairs = zip(self.labels.inputs, self.model.graph.inputs, strict=True)
        return {label.name: (label, value) for label, value in pairs}

    def names(self, value: ir.Value) -> list[str]:
        """The stored weights that a constant was made from."""
        origin = provenance.weight_origin(value)
        return [] if origin is None else self.joined.get(origin.name, [origin.name])

    def run(
        self, runtime: GraphRuntime, feed: Mapping[str, np.ndarray], wanted: Iterable[ir.Value]
    ) -> dict[ir.Value, np.ndarray]:
        """Compute the wanted values. `feed` has the names and the layout from before the passes."""
        graph, path, given = self.model.graph, runtime.scratch / "lowered.onnx", {}
        for name, (label, x) in self.inputs.items():
            given[x] = np.asarray(to_built_layout(feed[name], label.perm), dtype(x), order="C")
        made = [y for y in dict.fromkeys([*wanted, *graph.outputs]) if y.producer() and y.name]
        count = len(graph.outputs)
        try:
            graph.outputs.extend([y for y in made if not y.is_graph_output()])
            saving.save(self.model, path)
        finally:
            while len(graph.outputs) > count:
                graph.outputs.pop()
        try:
            program = Program(path, [str(y.name) for y in made], data_folder=path.parent)
            found = runtime.run(program, {str(x.name): item for x, item in given.items()})
        except ChildError as error:
            raise Inconclusive(str(error)) from error
        return given | {y: found[str(y.name)] for y in made}


def of_source(entered: ir.Model, shapes: Shapes, run_passes: RunPasses) -> Lowered:
    """Lower a copy of the source's graph at these input shapes."""
    model = _lifted(entered.clone(), shapes)
    constants = model.graph.initializers.items()
    lowered = Lowered(model, {n: array(v) for n, v in constants if is_float(v)}, _joined(model))
    run_passes(model)
    return lowered


def of_user(
    model: ir.Model, feed: Mapping[str, np.ndarray], tags: Tags, run_passes: RunPasses
) -> Lowered:
    """Lower the user's tagged model. Tags are marked as trained, so passes only move them."""
    tidy(model)
    if {x.name for x in model.graph.inputs} != set(feed):  # a Sequential names its own when built
        for value, name in zip(model.graph.inputs, feed, strict=True):
            value.name = name
    _lifted(model, {name: item.shape for name, item in feed.items()})
    _mark_tagged(model, tags)
    variances = [name for weight in _skip_roots(model) for name in tags.names(array(weight))]
    run_passes(model)
    _mark_tagged(model, tags)  # again, as a table that was read at fixed indices has been folded
    _spread_weights(model)
    return Lowered(model, {}, {}, tuple(dict.fromkeys(variances)))


def _mark_tagged(model: ir.Model, tags: Tags) -> None:
    for name, value in model.graph.initializers.items():
        if tags.names(array(value)):
            provenance.set_weight_origin(value, WeightOrigin(name, trained=True))


def _skip_roots(model: ir.Model) -> list[ir.Value]:
    """Let a stored variance stand for `max(sqrt(variance), epsilon)`, as Normalization has it."""
    variances = []
    for node in model.graph:
        root = made_only_for(operand(node, 0), "Sqrt") if kind(node) == "Max" else None
        if root is None or not 0 < (scalar(operand(node, 1)) or 0) < 1e-6:
            continue
        weight = x = required(root)
        while moving := made_only_for(weight, "Cast", "Reshape"):
            weight = required(moving)
        if provenance.is_trained(weight) and {use.node for use in x.uses()} == {root}:
            replace(Builder(model, node), node, x)
            variances.append(weight)
    return variances


def _lifted(model: ir.Model, shapes: Shapes) -> ir.Model:
    model.meta.clear()
    for value in model.graph.inputs:
        value.shape = ir.Shape(shapes[str(value.name)])
    return lift(model, strict=False)


def clear_paths(model: ir.Model) -> None:
    """Remove the nodes that would hide which layer reads which."""
    for node in model.graph:
        # PyTorch exports `split` and `chunk` as a sequence, through which nothing can be followed.
        is_sequence = kind(node) in ("ConcatFromSequence", "SequenceAt")
        if is_sequence and not DECOMPOSITIONS.objection(node):
            attempt(model, node, DECOMPOSITIONS.call)
        elif kind(node) == "Where" and _has_one_choice(node):
            replace(Builder(model, node), node, required(node, 1))


def _has_one_choice(where: ir.Node) -> bool:
    """A Keras build ties a tensor to a check or to an input so, and its condition means nothing."""
    _, x, y = present(where)
    is_same = x is y or (is_constant(x) and is_constant(y) and np.array_equal(array(x), array(y)))
    return is_same and dims(x) == dims(where.outputs[0])


def _spread_weights(model: ir.Model) -> None:
    """Repeat a class token for the batch, as folding has done in the source."""
    for node in model.graph:
        if not (node.inputs and node.inputs[0]) or any(y.is_graph_output() for y in node.outputs):
            continue
        y = node.outputs[0]
        if kind(node) == "ConstantOfShape" and static_shape(y) == ():  # folding skips these
            fill = np.reshape(attribute(node, "value", np.float32(0)), ())
            replace(Builder(model, node), node, weights.from_array(fill, y.name))
        elif (results := _moved_weights(node)) is not None:
            constants = [
                weights.from_array(np.asarray(results[y], dtype(y)), y.name) for y in node.outputs
            ]
            for value in constants:
                provenance.set_weight_origin(value, WeightOrigin(str(value.name), trained=True))
            replace(Builder(model, node), node, constants)


def _moved_weights(node: ir.Node) -> dict[ir.Value, np.ndarray] | None:
    """The results of a node that only moves the user's weights, or masks some of them."""
    operands = present(node)
    if kind(node) == "Where" and any(map(provenance.is_trained, operands)):
        is_known = all(map(is_constant, operands))
        return {node.outputs[0]: np.where(*map(array, operands))} if is_known else None
    return movement.moved(node, array(operands[0])) if provenance.is_trained(operands[0]) else None


def _joined(model: ir.Model) -> dict[str, list[str]]:
    """Group the weights that folding will combine, since the result keeps only one name."""
    behind = {
        value: [name] if is_float(value) and rank(value) > 0 and not is_made_up(name) else []
        for name, value in model.graph.initializers.items()
    }
    groups: dict[str, list[str]] = {}
    for node in model.graph:
        known = [behind[value] for value in present(node) if value in behind]
        if len(known) < len(present(node)) and kind(node) != "Shape":  # all sizes are fixed
            groups = {name: names for names in known if names[1:] for name in names} | groups
        else:
            names = list(dict.fromkeys(name for names in known for name in names))
            behind |= dict.fromkeys(node.outputs, [] if kind(node) == "Shape" else names)
    return groups
