"""Evens out the ways in which two equal models may group their weights into layers."""

from __future__ import annotations

import collections
import dataclasses
import itertools

import numpy as np
import onnx_ir as ir

from irconv.core.graph import attribute, kind, only_reader, static_shape
from irconv.core.interfaces.receiver import Arrays
from irconv.core.ops.operators import LINEAR
from irconv.matching import movement
from irconv.matching.layers import BATCH_NORM, DENSE, SCALE, Layer, Part


def split_fused(ours: list[Layer], theirs: list[Layer]) -> None:
    """Split a projection whose result is cut into query, key and value into three layers."""
    fused = (layer for layer in (*ours, *theirs) if layer.family == DENSE)
    for signature in sorted({layer.signature for layer in fused}, reverse=True):
        sides = [
            {x: _pieces(x) for x in side if x.signature == signature} for side in (ours, theirs)
        ]
        whole = [sum(not pieces for pieces in side.values()) for side in sides]
        if len(sides[0]) == len(sides[1]) and whole[0] != whole[1]:
            continue  # both are fused, and one is cut only further on
        for layers, side in zip((ours, theirs), sides, strict=True):
            layers[:] = [piece for layer in layers for piece in side.get(layer) or [layer]]


def _pieces(layer: Layer) -> list[Layer]:
    y, count = layer.outputs[0], len(layer.main.array)
    shape = static_shape(y)
    if not shape or layer.node is None or attribute(layer.node, "group", 1) != 1:
        return []
    axis = -1 if layer.kind == LINEAR else 1
    if layer.kind == "Einsum" or shape[axis] != count or not _is_cut(y):
        return []
    pending, rows = [(y, movement.along(shape, axis))], {}
    while pending:
        value, labels = pending.pop()
        if len(held := np.unique(labels)) < count:
            rows[value] = held
            continue
        for reader, index in value.uses():
            if index or (results := movement.moved(reader, labels)) is None:
                return []
            pending += results.items()
    if not rows or not np.array_equal(np.sort(np.concatenate([*rows.values()])), range(count)):
        return []
    return [
        dataclasses.replace(
            layer,
            parts={role: part.picked(held) for role, part in layer.parts.items()},
            outputs=[value],
        )
        for value, held in sorted(rows.items(), key=lambda item: item[1][0])
    ]


def _is_cut(value: ir.Value) -> bool:
    return any(
        kind(node) in movement.PICK
        or (kind(node) in movement.KEEP_ALL and _is_cut(node.outputs[0]))
        for node in value.consumers()
    )


def unfold_norms(theirs: list[Layer], stored: Arrays) -> None:
    """Recover each BatchNorm that TensorFlow spells as arithmetic and lowering has folded."""
    for layer in theirs:
        if layer.family != SCALE or layer.is_stock or len(layer.weights) != 4:
            continue
        if "bias" not in layer.parts or len(layer.main.names) != 2:
            continue
        others = [name for name in layer.weights if name not in layer.main.names]
        for gain, variance in itertools.permutations(layer.main.names):
            for shift, mean in itertools.permutations(others):
                roles = {"scale": gain, "bias": shift, "mean": mean, "variance": variance}
                parts = {role: Part(stored[name].ravel(), [name]) for role, name in roles.items()}
                if layer.epsilon is None and (epsilon := _epsilon(layer, parts)) is not None:
                    layer.parts, layer.epsilon = parts, epsilon


def _epsilon(folded: Layer, parts: dict[str, Part]) -> float | None:
    """The epsilon with which the parts give the folded scale and bias, if there is one."""
    scale, offset = (part.array.astype(np.float64) for part in folded.parts.values())
    gain, shift, mean, variance = (part.array.astype(np.float64) for part in parts.values())
    if {item.shape for item in (gain, shift, mean, variance)} != {scale.shape}:
        return None
    with np.errstate(all="ignore"):
        epsilon = float(f"{np.nanmedian((gain / scale) ** 2 - variance):.2g}")
        fits = np.allclose(gain / np.sqrt(variance + epsilon), scale, rtol=1e-5, atol=0)
    fits &= np.allclose(shift - mean * scale, offset, rtol=1e-4, atol=1e-5 * np.abs(offset).max())
    return epsilon if fits and 0 <= epsilon < 1 else None


def absorb_folded_norms(ours: list[Layer], theirs: list[Layer]) -> None:
    """Exporters fold BatchNorm into the layer before, and then do so wherever they can.

    One that follows only a few of the user's layers is more likely a mistake, and is left for one.
    """
    normed, counts = _norms_after(ours), collections.Counter(layer.kind for layer in ours)
    usual = collections.Counter(layer.kind for layer in normed)
    folded = {operator for operator in usual if 3 * usual[operator] >= counts[operator]}
    folded -= {layer.kind for layer in _norms_after(theirs)}
    spare = collections.Counter(layer.signature for layer in ours)
    spare.subtract(layer.signature for layer in theirs)
    for layer, norm in normed.items():
        if norm.kind == BATCH_NORM and layer.kind in folded and spare[norm.signature] > 0:
            layer.norm, layer.outputs = norm, norm.outputs
            ours.remove(norm)


def _norms_after(layers: list[Layer]) -> dict[Layer, Layer]:
    """Map each layer whose only reader is a norm to that norm."""
    norms = {
        layer.node: layer for layer in layers if layer.family == SCALE and "bias" in layer.parts
    }
    return {
        layer: norms[reader]
        for layer in layers
        if layer.family in (DENSE, "ConvTranspose")
        and (reader := only_reader(layer.outputs[0])) in norms
    }
