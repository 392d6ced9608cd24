"""What a model is made of, and what of it a target cannot take."""

from __future__ import annotations

import collections
import dataclasses
import importlib.util
import json
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from irconv import backends
from irconv.core.blocks import Block
from irconv.core.errors import UnsupportedError
from irconv.core.graph import kind, present, subgraphs, walk
from irconv.core.ports import Port, ports
from irconv.debug import flops
from irconv.driver import built_folder, context, likely_ports, load, plugin_operators, quantising
from irconv.driver.compile import Plan, compile
from irconv.driver.likely_ports import LikelyPorts
from irconv.options import SourceOptions, check_choice
from irconv.passes import structure
from irconv.passes.enter.declared import DeclaredOutputs

# Constants of these types are shapes, indices and masks.
_NOT_WEIGHTS = {ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64, ir.DataType.STRING}


@dataclass(frozen=True)
class Part:
    """A recovered block. The counts include the blocks in it."""

    kind: str
    name: str
    nodes: int
    parameters: int
    blocks: list[Part]


@dataclass(frozen=True)
class Obstacle:
    """Something that the target cannot take, with the nodes that have it."""

    problem: str
    nodes: list[str]  # by the source's names; none where the fault is the whole model's


@dataclass
class InspectReport:
    """The result of `irconv.inspect`."""

    source: str
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    operators: dict[str, int] = field(default_factory=dict)  # the commonest first
    parameters: int | None = None
    parameter_bytes: int | None = None
    flops: int | None = None
    flops_at: dict[str, int] = field(default_factory=dict)  # the free sizes that were assumed
    flops_uncounted: int = 0  # nodes in loops, or of sizes that only a run tells
    blocks: list[Part] = field(default_factory=list)
    target: str | None = None
    unsupported: list[Obstacle] | None = None
    likely: LikelyPorts | None = None  # if set, all else describes the model with these ports

    def to_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        return json.loads(json.dumps(dataclasses.asdict(self)))


def run(given: object, target: str | None, options: SourceOptions) -> InspectReport:
    """Import the model, and run the passes far enough to count its work and find its blocks."""
    with context.running(options):
        context.progress("Reading the source")
        if target is not None:
            check_choice("--target", target, backends.names())
        if built_folder.is_built(given):
            given, options = built_folder.as_source(given, options)
        has_graph = target not in (None, "npy")
        chosen = backends.target(target if target and has_graph else "torch")
        options = quantising.in_float(options, chosen)
        importer = load.Importer(given, options, chosen if has_graph else None)
        model, likely = likely_ports.read(given, importer)
        result = InspectReport(importer.source.title, target=target, likely=likely)
        if model is None:
            return result
        result.operators = dict(collections.Counter(map(kind, walk(model.graph))).most_common())
        weights = _weights(walk(model.graph))
        result.parameters = sum(tensor.size for tensor in weights)
        result.parameter_bytes = sum(tensor.nbytes for tensor in weights)
        declared = DeclaredOutputs.of(model)
        untrained = _training_obstacles(importer, model)
        plugin_operators.expand(importer.lift(model), chosen)  # they hide the outputs' shapes
        result.inputs, outputs = ports(model)
        result.outputs = list(map(declared.with_size_names, outputs))
        plan = Plan.of(chosen, trainable=options.trainable, precision=options.precision)
        plan = plan.without("structure")
        early, late = plan.split_before("legalise")  # which spells operators out
        compile(model, early)
        result.flops_at = flops.nominal_sizes(model.graph)
        result.flops, result.flops_uncounted = flops.count(model.graph, result.flops_at)
        result.blocks = _parts(structure.find(model, model.graph))
        if target is not None:
            result.unsupported = _obstacles(model, late) if has_graph else []
            result.unsupported += untrained
    return result


def _training_obstacles(importer: load.Importer, model: ir.Model) -> list[Obstacle]:
    """They are then let go, so that the passes can show what else is in the way."""
    try:
        importer.settle_training(model)
    except UnsupportedError as error:
        importer.settle_training(model, [name for _, name in error.suggestions])
        return [Obstacle(f"{text}, in training", names) for text, names in error.problems.items()]
    return []


def _obstacles(model: ir.Model, plan: Plan) -> list[Obstacle]:
    """Some refusals only come when the files are written, such as TorchScript's."""
    target = plan.goal.target
    try:
        compile(model, plan)
        if all(map(importlib.util.find_spec, target.build_modules)):
            with tempfile.TemporaryDirectory(prefix="irconv-") as folder:
                target.emit(model, Path(folder), "model")
    except UnsupportedError as error:
        return [Obstacle(*item) for item in (error.problems or {str(error): []}).items()]
    return []


def _weights(nodes: Iterable[ir.Node]) -> list[ir.TensorProtocol]:
    read = {value: value.const_value for node in nodes for value in present(node)}
    return [
        t for t in read.values() if t is not None and t.size > 1 and t.dtype not in _NOT_WEIGHTS
    ]


def _parts(block: Block) -> list[Part]:
    parts = []
    for item in block.items:
        if isinstance(item, Block):
            nodes = list(item.nodes())
            nodes += [inner for node in nodes for body in subgraphs(node) for inner in walk(body)]
            size = sum(tensor.size for tensor in _weights(nodes))
            parts.append(Part(item.kind, ".".join(item.path), len(nodes), size, _parts(item)))
    return parts
