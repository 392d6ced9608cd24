"""Finds a graph's outputs where they are obvious, and otherwise suggests flags."""

from __future__ import annotations

import re
from collections.abc import Mapping

import tensorflow as tf

from irconv.core.errors import UsageError
from irconv.core.wording import listed
from irconv.frontends.tensorflow.body import Body, NodeDef, node_name, operands, short
from irconv.frontends.tensorflow.graph import functions
from irconv.frontends.tensorflow.graph.freezing import BRANCHES, VARIABLES
from irconv.frontends.tensorflow.graph.training_ops import ADD, is_random

_PIPELINES = ("IteratorGetNext", "QueueDequeue")
_UPDATE = re.compile(r"^(Resource)?(Sparse)?(Assign|Apply|Scatter(?!Nd$))")
_UPKEEP = re.compile(rf"{_UPDATE.pattern}|^(Save|Restore)|Summary")
_GRADIENT = re.compile(r"(^|/)gradients?(_\d+|_tape)?/")
_LOSS = re.compile(r"(?i)(^|[/_])(loss(es)?|(cross_?|x)entropy|accuracy|metrics)([/_]|$)")
_LAYERS = ("Conv", "DepthwiseConv", "MatMul", "BatchMatMul", "Einsum", "Gather", "ResourceGather")
_SIZES = ("Shape", "ShapeN", "Size", "Rank")
_FLOW = ("Switch", "RefSwitch", "Enter", "Exit", "NextIteration")
_SCORING = ("ArgMax", "Cast", "ClipByValue", "ExpandDims", "Log", "Reshape", "Squeeze")
_MOST = 8

Readers = Mapping[str, list[NodeDef]]


def obvious_outputs(body: Body) -> dict[str, str]:
    """All sinks of a frozen graph, or the only sink of a graph without a loss."""
    readers = body.readers()
    starts = [n for n in body.nodes.values() if n.op.startswith(("Placeholder", *_PIPELINES))]
    starts = [node for node in starts if not _is_setting(node) or node.op == "Placeholder"]
    upkeep = [n for n in body.nodes.values() if _UPKEEP.search(n.op) or _GRADIENT.search(n.name)]
    live = body.downstream(starts) - body.downstream(upkeep)
    live -= {node.name for node in starts}
    is_trained = any(_GRADIENT.search(node.name) or "Apply" in node.op for node in upkeep)
    ends = _ends(body, live, readers, through_sizes=not body.find(*VARIABLES))
    losses = [n for n in body.nodes.values() if "CrossEntropy" in n.op or _LOSS.search(n.name)]
    if ends and not is_trained and not body.find(*VARIABLES):
        return {name: f"{name}:0" for name in ends}

    layers = [n for n in body.nodes.values() if n.name in live and n.op.startswith(_LAYERS)]
    before = body.upstream(node.name for node in layers)
    labels = [n for n in starts if layers and n.name not in before and not _is_setting(n)]
    model = live - body.downstream([*losses, *labels])
    model &= body.downstream(layers, skipping=_SIZES) if layers else model
    likely = [_before_scoring(body, name, readers) for name in _ends(body, model, readers)]
    if len(likely) == 1 and not (is_trained or losses or labels):
        return {name: f"{name}:0" for name in _ends(body, model, readers)}
    options = [("--output-tensor", name) for name in dict.fromkeys(likely[::-1] or ends)]
    cause = "The graph does not tell which tensors are its outputs."
    if not options:
        raise UsageError(f"{cause}\nName them with --output-tensor, and the inputs with --input.")
    raise _advising(f"{cause} Add the ones you want, likely of:", options[:_MOST], "\n  ")


def _advising(message: str, flags: list[tuple[str, str]], gap: str = " ") -> UsageError:
    return UsageError(gap.join([message, *map(" ".join, flags)]), suggestions=flags)


def _ends(body: Body, among: set[str], readers: Readers, through_sizes: bool = False) -> list[str]:
    """The nodes in `among` that no other node in it reads, without control-flow leftovers."""
    waited = {node_name(t) for node in body.nodes.values() for t in node.input if t[0] == "^"}
    idle = _FLOW if through_sizes else (*_FLOW, *_SIZES)
    return [
        name
        for name, node in body.nodes.items()
        if name in among
        and not any(reader.name in among for reader in readers[name])
        and not (readers[name] and all(_UPDATE.search(reader.op) for reader in readers[name]))
        and functions.result_count(node, body.library)
        and node.op not in idle
        and not (node.op == "Identity" and body.producer(f"{name}:0").op in _FLOW[:2])
        and (name not in waited or readers[name])
    ]


def _before_scoring(body: Body, name: str, readers: Readers) -> str:
    """Step back over the reshapes, logarithms and ArgMax that start a loss or metric."""
    while body.nodes[name].op in _SCORING and readers[name]:
        name = node_name(body.nodes[name].input[0])
    return name


def check_inputs(body: Body, rest: Mapping[str, str], are_named: bool) -> None:
    """Refuse needed placeholders (`rest`) that --input omits or that switch on training."""
    values = {name: inference_value(body, tensor) for name, tensor in rest.items()}
    flags = {k: ("--fix", f"{k}={str(v).lower()}") for k, v in values.items() if v is not None}
    if rest and are_named:
        raise _advising(
            f"The outputs also depend on {listed(rest)}.\n"
            "Name every input with --input, or make it a constant with --fix. Likely:",
            [flags.get(name, ("--input", name)) for name in rest],
        )
    if flags:
        raise _advising(
            f"The outputs depend on {listed(flags)}, which only training should vary.\n"
            "For inference, add:",
            list(flags.values()),
        )


def refuse_pipelines(body: Body) -> None:
    """Refuse a model that reads from a queue or dataset, and suggest where to cut it."""
    read = (tensor for node in body.upstream(body.outputs).values() for tensor in node.input)
    if fed := [t for t in read if body.nodes[node_name(t)].op.startswith(_PIPELINES)]:
        raise _advising(
            "The model reads its data from a queue or a dataset.\nName its inputs, likely:",
            [("--input", short(tensor)) for tensor in dict.fromkeys(fed)],
        )


def _is_setting(placeholder: NodeDef) -> bool:
    """Whether the node is a placeholder that may be a scalar."""
    is_stated = placeholder.op.startswith("Placeholder")
    return is_stated and not tf.TensorShape(placeholder.attr["shape"].shape).rank


def inference_value(body: Body, placeholder: str) -> float | bool | None:
    """The inference value of a scalar that controls dropout, noise or a branch, or None."""
    start = body.nodes[node_name(placeholder)]
    if not _is_setting(start):
        return None
    readers = body.readers()
    pending = [(start, False)]  # a node, and whether it computes 1 - placeholder
    while pending:
        node, is_flipped = pending.pop()
        for reader in readers[node.name]:
            others = [tensor for tensor in operands(reader) if node_name(tensor) != node.name]
            if reader.op in ("Switch", "RefSwitch", *BRANCHES):
                condition = reader.input[0 if reader.op in BRANCHES else 1]
                if node_name(condition) == node.name and start.attr["dtype"].type == tf.bool:
                    return bool(re.search("(?i)test|infer|eval", start.name))
            elif reader.op in ("Identity", "Squeeze", "Cast", "LogicalNot"):
                pending.append((reader, is_flipped))
            elif reader.op == "Sub" and others and body.constant(others[0]) is not None:
                pending.append((reader, not is_flipped))
            elif others and _is_noise(body, others[0]):
                if reader.op in ("Mul", "GreaterEqual"):
                    return float(is_flipped)
                if reader.op in ADD and any(item.op == "Floor" for item in readers[reader.name]):
                    return float(not is_flipped)
    return None


def _is_noise(body: Body, tensor: str, depth: int = 2) -> bool:
    node = body.producer(tensor)
    if node.op in ("Mul", *ADD) and depth:
        return _is_noise(body, node.input[0], depth - 1)
    return is_random(node)
