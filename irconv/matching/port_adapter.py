"""Adapts the source's inputs to the user's model, and its outputs back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from irconv.core import axes
from irconv.core.axes import Perm
from irconv.core.errors import UsageError, VerificationError
from irconv.core.graph import dims, is_tensor, kind, rank, required
from irconv.core.interfaces.receiver import DoesNotRun, Receiver
from irconv.core.ops import families
from irconv.core.ports import Label, Port
from irconv.matching.lowering import Lowered
from irconv.verification.inputs import roles
from irconv.verification.inputs.values import Feed


class PortAdapter:
    """Make it before the source runs: it fixes the sizes that the user's model fixes."""

    def __init__(self, receiver: Receiver, entered: ir.Model) -> None:
        self.receiver, inputs = receiver, roles.describe(entered)
        if odd := [item.label for item in inputs if item.dtype is None or item.shape is None]:
            raise UsageError(f"The source's input {odd[0]!r} has no shape. Give one with --input.")
        types = ["int32" if x.table_rows else np.dtype(x.dtype).name for x in inputs]
        pairs = zip(inputs, types, strict=True)
        self._wanted = [Port(x.label, x.source_name, dtype, x.shape) for x, dtype in pairs]
        self.ports = receiver.inputs(self._wanted)
        self.perms = [_fitting(a, b) for a, b in zip(self._wanted, self.ports, strict=True)]
        self._output_perms: list[Perm | None] = []
        fixed = {
            word: size
            for given, own, perm in zip(self._wanted, self.ports, self.perms, strict=True)
            for word, size in zip(
                axes.permute(given.shape or (), perm), own.shape or (), strict=False
            )
            if isinstance(word, str) and size is not None
        }
        for value, port in zip(entered.graph.inputs, self._wanted, strict=True):
            value.shape = ir.Shape(fixed.get(dim, dim) for dim in port.shape or ())  # type: ignore[arg-type]

    def feed(self, feed: Feed) -> dict[str, np.ndarray]:
        """The source's inputs in the names, layouts and dtypes of the user's model."""
        return {
            port.name: np.asarray(array.transpose(perm), port.dtype, order="C")
            for array, port, perm in zip(feed, self.ports, self.perms, strict=True)
        }

    def find_layout(self, feed: Feed, source: Lowered) -> None:
        """Find an input layout that the model runs on, trying its framework's usual one first."""
        failures = []
        for perms in self._candidates(source):
            self.perms = perms
            try:
                return self.receiver.try_out(self.feed(feed))
            except DoesNotRun as error:
                shapes = (f"{name} {array.shape}" for name, array in self.feed(feed).items())
                failures.append(f"{', '.join(shapes)}: {error}")
        raise VerificationError(
            f"Your model does not run on the source's inputs, {failures[0]}\n"
            "Check its padding, strides and sizes up to there. If it takes one size only, give "
            "that with --input NAME:SHAPE, in the source's layout."
        )

    def _candidates(self, source: Lowered) -> Iterator[list[Perm]]:
        if all(port.shape is not None for port in self.ports):
            yield self.perms
            return
        graph = source.model.graph
        layers = (node for node in graph if kind(node) in families.CONVOLUTIONS | families.POOLS)
        ranks = {rank(required(node)) for node in layers if is_tensor(required(node))}
        first = [_to_first(*port) for port in source.inputs.values()]
        last = [axes.permute(p, axes.to_last(len(p))) if len(p) in ranks else p for p in first]
        habit = [last, first] if self.receiver.channels_last else [first, last]
        yield from habit[: 1 if first == last else 2]

    def align(self, source: Lowered, user: Lowered) -> None:
        """Derive the ports' permutations from how lowering made both graphs channels first."""
        own = user.inputs
        for index, (label, value) in enumerate(source.inputs.values()):
            own_label, own_value = own[self.ports[index].name]
            if dims(own_value) == dims(value):
                back = axes.inverse(_to_first(own_label, own_value))
                self.perms[index] = axes.permute(_to_first(label, value), back)
        self._output_perms = [
            _between(ours.perm, theirs.perm)
            for ours, theirs in zip(user.labels.outputs, source.labels.outputs, strict=False)
        ]

    def restored(self, index: int, got: np.ndarray, want: np.ndarray) -> np.ndarray:
        """Convert an output to the source's layout and dtype, as far as that is possible."""
        known = self._output_perms[index]
        layouts = [axes.to_last(got.ndim), axes.to_first(got.ndim)] if got.ndim > 2 else []
        for perm in filter(None, (known, axes.identity(got.ndim), *layouts)):
            if len(perm) == got.ndim and axes.permute(got.shape, perm) == want.shape:
                got = got.transpose(perm)
                break
        if got.squeeze().shape == want.squeeze().shape:
            got = got.reshape(want.shape)
        with contextlib.suppress(TypeError):
            got = got.astype(want.dtype, casting="same_kind")
        return got


def _to_first(label: Label, value: ir.Value) -> Perm:
    return label.perm or axes.identity(rank(value))


def _between(ours: Perm | None, theirs: Perm | None) -> Perm | None:
    if ours and theirs:
        return None
    return ours or (theirs and axes.inverse(theirs))


def _fitting(given: Port, own: Port) -> Perm:
    """The layout in which the source's shape agrees best with one that the model states."""
    assert given.shape is not None
    count = len(given.shape)
    if own.shape is None:
        return axes.identity(count)
    scores = {}
    others = [axes.to_last(count), axes.to_first(count)] if count > 2 else []
    for perm in (axes.identity(count), *others) if len(own.shape) == count else ():
        pairs = zip(axes.permute(given.shape, perm), own.shape, strict=True)
        both = [a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int)]
        if all(both):
            scores[perm] = len(both)
    if not scores:
        raise UsageError(
            f"Your model's input {own.name!r} has the shape {own.shape}, and the source's "
            f"{given.name!r} has {given.shape}.\nGive the Input the source's sizes."
        )
    return max(scores, key=scores.__getitem__)
