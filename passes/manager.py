"""Which passes exist, in what order they run, and running them."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from irconv.core import work_limits
from irconv.core.errors import UsageError
from irconv.core.graph import walk
from irconv.core.interfaces.target import Target
from irconv.core.ops.formulas import FORMULAS
from irconv.core.ops.operators import ADAPTIVE_POOL, NEAREST, STANDARDISE
from irconv.core.shapes import infer_model
from irconv.passes import legalise, structure
from irconv.passes.clean import clean_up, fold_constants, simplify_shapes
from irconv.passes.fuse import carry_biases, fold_batchnorm, fuse_pad, pointwise_to_dense
from irconv.passes.idioms import (
    activations,
    adaptive_pool,
    attention,
    functions,
    group_norm,
    layer_norm,
    linear,
    nearest,
    pixel_shuffle,
    reductions,
    standardise,
)
from irconv.passes.layout import channels_last, engine, move_ports, reshape_to_flatten
from irconv.passes.training import keep_gradients, keep_trainable


@dataclass(frozen=True)
class Goal:
    target: Target
    native_ports: bool = True
    trainable: bool = False


@dataclass(frozen=True)
class Pass:
    name: str
    summary: str
    run: Callable[[ir.Model, Goal], object]
    required: bool = False  # without it the result would break a promise
    applies: Callable[[Goal], bool] = lambda goal: True


@dataclass(frozen=True)
class PassRecord:
    name: str
    nodes_before: int
    nodes_after: int
    changed: bool = True


def _simple(name: str, summary: str, run: Callable[[ir.Model], object]) -> Pass:
    return Pass(name, summary, lambda model, goal: run(model))


PASSES = {
    item.name: item
    for item in (
        Pass(
            "keep-trainable",
            "Protect the weights and the training behaviour from later passes",
            lambda model, goal: keep_trainable.run(model, goal.target),
            required=True,
            applies=lambda goal: goal.trainable,
        ),
        _simple("fold-constants", "Compute what depends on no input", fold_constants.run),
        _simple("simplify-shapes", "Replace shape arithmetic by constants", simplify_shapes.run),
        _simple("clean-up", "Drop dead, idle and repeated nodes", clean_up.run),
        Pass(
            "expand-composites",
            "Spell out the fused and quantised operators that the target lacks",
            lambda model, goal: legalise.expand_composites(model, goal.target),
        ),
        Pass(
            "move-ports",
            "Give feature-map ports the target's layout",
            lambda model, goal: move_ports.run(model, goal.target.layout == "last"),
            required=True,
            applies=lambda goal: goal.native_ports and goal.target.layout is not None,
        ),
        _simple("layout", "Choose layouts so that the least data is transposed", engine.run),
        _simple("raise-linear", "Gemm, and MatMul with Add, become Linear", linear.run),
        Pass(
            "raise-group-norm",
            "Recognise a spelled-out GroupNorm, for targets that have the layer",
            lambda model, goal: group_norm.run(model),
            applies=lambda goal: (
                goal.target.layout is not None and "GroupNormalization" in goal.target.table.entries
            ),
        ),
        _simple("raise-activations", "Recognise spelled-out activations", activations.run),
        Pass(
            "raise-layer-norm",
            "Recognise a spelled-out LayerNorm or RMSNorm, for targets that have the layer",
            lambda model, goal: layer_norm.run(model, goal.target),
        ),
        Pass(
            "raise-standardise",
            "Recognise Keras's Normalization, for a trainable build that has the layer",
            lambda model, goal: standardise.run(model),
            applies=lambda goal: goal.trainable and STANDARDISE in goal.target.table.entries,
        ),
        Pass(
            "raise-attention",
            "Recognise scaled dot-product attention",
            lambda model, goal: attention.run(model, goal.target),
        ),
        Pass(
            "raise-pixel-shuffle",
            "Recognise pixels that move between space and channels",
            lambda model, goal: pixel_shuffle.run(model),
            applies=lambda goal: goal.target.layout is not None,
        ),
        _simple(
            "reshape-to-flatten", "A Reshape that flattens becomes one", reshape_to_flatten.run
        ),
        Pass(
            "fold-batchnorm",
            "Fold BatchNorm and per-channel Mul and Add into the layer before",
            lambda model, goal: fold_batchnorm.run(model),
            applies=lambda goal: not goal.trainable,
        ),
        Pass(
            "carry-biases",
            "Move a linear bottleneck's bias into the next convolution, for Keras",
            lambda model, goal: carry_biases.run(model),
            applies=lambda goal: goal.target.name == "keras" and not goal.trainable,
        ),
        _simple("raise-reductions", "Recognise a spelled-out mean or Softmax", reductions.run),
        _simple("fuse-pad", "Fuse Pad into convolutions and pools", fuse_pad.run),
        Pass(
            "keep-gradients",
            "Keep gradients finite at zeros and in masked rows, where the source's are",
            lambda model, goal: keep_gradients.run(model),
            required=True,
            applies=lambda goal: goal.trainable and bool(goal.target.trains),
        ),
        Pass(
            "legalise",
            "Rewrite what the target lacks into what it has",
            lambda model, goal: legalise.run(model, goal.target),
            required=True,
        ),
        Pass(
            "channels-last",
            "Run convolutions, pools and their kin channels last",
            lambda model, goal: channels_last.run(model),
            required=True,
            applies=lambda goal: goal.target.layout == "last",
        ),
        Pass(
            "pointwise-to-dense",
            "A Keras model's many pointwise convolutions become Dense layers, which run sooner",
            lambda model, goal: pointwise_to_dense.run(model),
            applies=lambda goal: goal.target.name == "keras" and not goal.trainable,
        ),
        Pass(
            "raise-functions",
            "Recognise log1p, atan2 and others that ONNX lacks, for targets that have them",
            lambda model, goal: functions.run(model, goal.target),
            applies=lambda goal: any(name in goal.target.table.entries for name in FORMULAS),
        ),
        Pass(
            "raise-nearest",
            "Recognise PyTorch's nearest resizing, for targets that have it",
            lambda model, goal: nearest.run(model),
            applies=lambda goal: NEAREST in goal.target.table.entries,
        ),
        Pass(
            "raise-adaptive-pool",
            "Recognise an adaptive average pool, for targets that have it",
            lambda model, goal: adaptive_pool.run(model),
            applies=lambda goal: ADAPTIVE_POOL in goal.target.table.entries,
        ),
        Pass(
            "structure",
            "Find repeated blocks, which become classes or functions",
            lambda model, goal: structure.run(model),
            applies=lambda goal: goal.target.has_blocks,
        ),
    )
}

DEFAULT_ORDER = (
    "keep-trainable",
    "fold-constants",
    "simplify-shapes",
    "clean-up",
    "expand-composites",
    "move-ports",
    "raise-standardise",
    "raise-linear",
    "raise-reductions",
    "raise-group-norm",
    "raise-layer-norm",
    "raise-attention",
    "raise-pixel-shuffle",
    "simplify-shapes",
    "clean-up",
    "reshape-to-flatten",
    "layout",
    "raise-activations",
    "fold-batchnorm",
    "fuse-pad",
    "carry-biases",
    "keep-gradients",
    "legalise",
    "channels-last",
    "layout",
    "clean-up",
    "pointwise-to-dense",
    "raise-functions",
    "raise-nearest",
    "raise-adaptive-pool",
    "structure",
)


def plan(
    goal: Goal, chosen: Sequence[str] | None = None, skipped: Sequence[str] = ()
) -> list[Pass]:
    """The default pipeline, or the chosen passes and then the required ones, less the skipped."""
    for name in (*(chosen or ()), *skipped):
        if name not in PASSES:
            nearest = difflib.get_close_matches(name, PASSES, n=1)
            hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
            raise UsageError(f"There is no pass {name!r}. {hint}`irconv passes` lists them.")
    for name in skipped:
        if PASSES[name].required:
            hint = " Use --io-layout keep to leave the ports alone." * (name == "move-ports")
            raise UsageError(f"The pass {name!r} cannot be skipped: targets rely on it.{hint}")
    names = list(DEFAULT_ORDER if chosen is None else chosen)
    if chosen is not None:
        last = ["structure"] * ("structure" in names)  # any other pass would outdate its blocks
        names = _completed([name for name in names if name != "structure"]) + last
    return [PASSES[name] for name in names if name not in skipped and PASSES[name].applies(goal)]


def _completed(names: list[str]) -> list[str]:
    """Add the required passes. `legalise` follows whatever could make a node that it must see."""
    harmless = {"fold-constants", "simplify-shapes", "clean-up", "layout", "channels-last"}
    harmless.add("pointwise-to-dense")
    start = [
        name for name in ("keep-trainable", "keep-gradients", "move-ports") if name not in names
    ]
    cut = max((i + 1 for i, name in enumerate(names) if name not in harmless), default=len(names))
    early = [name for name in names[:cut] if name != "channels-last"]
    late = names[cut:] if "channels-last" in names[cut:] else ["channels-last", *names[cut:]]
    return [*start, *early, *([] if early[-1:] == ["legalise"] else ["legalise"]), *late]


def run(model: ir.Model, passes: Sequence[Pass], goal: Goal) -> Iterator[PassRecord]:
    """Run the passes one by one. At each record the model is as that pass left it."""
    count, stored = node_count(model), work_limits.stored_bytes(model)
    for index, item in enumerate(passes):
        try:
            changed = item.run(model, goal) is not False
            infer_model(model)
        except Exception as error:
            earlier = ", ".join(done.name for done in passes[:index]) or "none"
            error.add_note(f"In the pass {item.name}. Passes before it: {earlier}.")
            raise
        if index == len(passes) - 1:
            work_limits.check_growth(model, stored)
        before, count = count, node_count(model)
        yield PassRecord(item.name, before, count, changed)


def node_count(model: ir.Model) -> int:
    return sum(1 for _ in walk(model.graph))
