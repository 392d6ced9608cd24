"""Refuses what is left after legalisation, with every cause in one message."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.errors import UnsupportedError
from irconv.core.graph import attribute, kind, made_by, present, walk
from irconv.core.interfaces.target import Target
from irconv.core.ops import support
from irconv.core.ops.operators import plain_kind
from irconv.core.precision import main_float
from irconv.core.provenance import NodeOrigin, node_origin
from irconv.core.training import Behaviour, Kind, Training, drop_flag

MOST_NAMES = 12  # more nodes than this are counted, and their names are merged into ranges
Problems = Mapping[str, Sequence[NodeOrigin]]  # the source's nodes, by what is wrong with them
_NUMBER = re.compile(r"(?<!\d)(0|[1-9]\d{0,8})(?!\d)")
# The operators that can hold each training behaviour. Their decompositions cannot.
_CARRIERS = {
    **dict.fromkeys([Kind.BATCH_STATISTICS, Kind.CUMULATIVE_STATISTICS], ("BatchNormalization",)),
    **dict.fromkeys([Kind.STEP_DROPOUT, Kind.RECURRENT_DROPOUT], ("GRU", "LSTM", "RNN")),
    Kind.PADDING_ROW: ("Gather",),
}


def check(model: ir.Model, target: Target) -> None:
    """Raise an `UnsupportedError` for nodes that the target lacks, or for lost training modes."""
    if problems := _unsupported(model, target):
        advice = "Cut the graph short of them with --output-tensor or --input."
        if any(map(_rank_depends_on_sizes, walk(model.graph))):
            advice += "\nWhere a rank depends on a free size, fix that with --input NAME:SHAPE."
        if is_for_floats := _is_for_floats(model, target):
            advice += "\nOr build it with --precision float32."
        if owners := _unsupported_training_branches(model, target):
            flags = " ".join(map(drop_flag, owners))
            advice += f"\nSome run only in training. To train without that code, add:\n  {flags}"
        refusal = error(f"The {target.name} target cannot take:", problems, advice)
        refusal.suggestions = [("--drop-training", owner) for owner in owners]
        refusal.suggestions += [("--precision", "float32")] if is_for_floats else []
        raise refusal
    Training.of(model).drop_or_refuse(_lost_behaviours(model), target.name)


def error(heading: str, problems: Problems, advice: str) -> UnsupportedError:
    """An error whose message has a line for each problem, and whose field names every node."""
    unique = {text: {x.name: x for x in origins} for text, origins in problems.items()}
    lines = [f"  {text}: {_described([*nodes.values()])}" for text, nodes in unique.items()]
    names = {text: list(nodes) for text, nodes in unique.items()}
    return UnsupportedError("\n".join([heading, *lines, advice]), problems=names)


def _unsupported(model: ir.Model, target: Target) -> Problems:
    """Unknown ranks are reported only if nothing else is, since they usually follow from it."""
    causes: dict[str, list[NodeOrigin]] = {}
    consequences: dict[str, list[NodeOrigin]] = {}
    for node in walk(model.graph):
        if (objection := target.objection(node)) is None:
            continue
        from irconv.passes.decompose import DECOMPOSITIONS

        if kind(node) in DECOMPOSITIONS.entries:
            usual = support.Limit("these operands") if objection is support.NO_ENTRY else objection
            objection = DECOMPOSITIONS.objection(node) or usual
        origin, problem = node_origin(node), kind(node)
        if objection is not support.NO_ENTRY:
            problem += f" with {objection.description}"
        if origin.operator != kind(node):
            problem = f"{origin.operator}, which needs {problem}"
        found = consequences if objection is support.UNKNOWN_RANK else causes
        found.setdefault(problem, []).append(origin)
    return causes or consequences


def _is_for_floats(model: ir.Model, target: Target) -> bool:
    """Whether the target has the operator of a refused node that has floats of another width."""
    is_double = main_float(model) == ir.DataType.DOUBLE
    return any(
        target.objection(node) not in (None, support.NO_ENTRY)
        for node in walk(model.graph)
        if any(dtypes.is_half(x.dtype) for x in (*present(node), *node.outputs))
        or (is_double and any(x.dtype == ir.DataType.DOUBLE for x in present(node)))
    )


def _described(nodes: Sequence[NodeOrigin]) -> str:
    """Such as `24 nodes in layers.0-11.attention`. Nodes outside any module go by their names."""
    is_short = len(nodes) <= MOST_NAMES
    names, paths = [], []
    for node in nodes:
        if not node.module_path or (is_short and node.label == node.name):
            names.append(node.name)
        else:
            paths.append(".".join(node.module_path))
    parts = []
    if paths:
        parts.append(f"{len(paths)} {'nodes' if paths[1:] else 'node'} in {_with_ranges(paths)}")
    if len(names) > MOST_NAMES:
        parts.append(f"{len(names)} nodes named {_with_ranges(names)}")
    elif names:
        parts.append(", ".join(map(repr, names)))
    return "; ".join(parts)


def _with_ranges(names: Iterable[str]) -> str:
    """List the names, and merge those that differ in one number only: `a.0-2.b`, `a.{0,5-7}.b`."""
    rows = [tuple(_NUMBER.split(name)) for name in dict.fromkeys(names)]  # numbers at odd indices
    for index in reversed(range(1, max(map(len, rows)), 2)):
        groups: dict[tuple, list[int]] = collections.defaultdict(list)
        for row in rows:
            groups[row[:index], row[index + 1 :]].extend(map(int, row[index : index + 1]))
        rows = [(*a, _ranges(numbers), *b) if numbers else a for (a, b), numbers in groups.items()]
    return ", ".join(text if text.isprintable() else repr(text) for text in map("".join, rows))


def _ranges(numbers: Iterable[int]) -> str:
    groups = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in groups]
    text = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"{{{text}}}" if runs[1:] else text


def _unsupported_training_branches(model: ir.Model, target: Target) -> list[str]:
    """The layers whose training-only branch holds a node that the target lacks."""
    owners = []
    for node in walk(model.graph):
        mode = made_by(node.inputs[0], Kind.MODE) if kind(node) == "If" else None
        if mode and any(map(target.objection, walk(attribute(node, "then_branch")))):
            owners += [item.owner for item in node_origin(mode).behaviours]
    return list(dict.fromkeys(owners))


def _rank_depends_on_sizes(node: ir.Node) -> bool:
    """Exporters write `squeeze` of a free axis as an If, or as a Squeeze without axes."""
    unranked = any(isinstance(y.type, ir.TensorType) and y.shape is None for y in node.outputs)
    return kind(node) in ("If", "Squeeze") and unranked


def _lost_behaviours(model: ir.Model) -> list[Behaviour]:
    """The training behaviours whose node was decomposed into operators that cannot hold them."""
    is_kept: dict[Behaviour, bool] = {}
    for node in walk(model.graph):
        for item in node_origin(node).behaviours:
            if item.kind in _CARRIERS:
                is_kept[item] = is_kept.get(item, False) or plain_kind(node) in _CARRIERS[item.kind]
    return [item for item, kept in is_kept.items() if not kept]
