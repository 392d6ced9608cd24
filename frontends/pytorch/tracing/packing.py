"""Traces packed sequences as padded tensors with lengths, which is how ONNX has them.

A `PackedSequence` keeps its real fields, since a model may read them. But where one goes untouched
from packing through recurrent layers to padding, each step reads the padded tensor of the step
before. The fields are then dead code, and the graph neither sorts nor gathers.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.utils import rnn
from torch.nn.utils.rnn import PackedSequence

from irconv.core.host.patching import redirected, replaced
from irconv.frontends.pytorch.aten import recurrent
from irconv.frontends.pytorch.aten.helpers import along, always, is_fixed, is_traced


class _Batch(NamedTuple):
    """What one `batch_sizes` tensor stands for."""

    batch_sizes: Tensor  # held, so that its id stays its own
    lengths: Tensor  # longest first
    mask: Tensor  # by time and sequence, in that order too


class _Padded(NamedTuple):
    """A packed sequence in its padded form: time first, and in the batch's own order."""

    steps: Tensor
    lengths: Tensor
    has_zeros: bool = False  # whether the padding is known to be 0


@contextlib.contextmanager
def tracing(module: nn.Module) -> Iterator[None]:
    """Inside, the module's packed sequences can be traced."""
    packer = _Packer()
    with contextlib.ExitStack() as stack:
        stack.enter_context(redirected(rnn.pack_padded_sequence, packer.pack))
        stack.enter_context(redirected(rnn.pad_packed_sequence, packer.pad))
        if any(isinstance(part, nn.RNNBase) for part in module.modules()):
            stack.enter_context(_keeping_lengths())
            for kind in (nn.RNN, nn.GRU, nn.LSTM):
                stack.enter_context(replaced(kind, "forward", packer.forward(kind.forward)))
        yield


class _Packer:
    def __init__(self) -> None:
        self._batches: dict[int, _Batch] = {}
        self._known: dict[tuple[int, ...], tuple[PackedSequence, _Padded]] = {}

    def pack(
        self, input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
    ) -> Any:
        if not is_traced(input):
            return NotImplemented
        if isinstance(lengths, _Lengths):
            lengths = lengths.tensor
        lengths = (lengths if torch.is_tensor(lengths) else torch.tensor(lengths)).long()
        steps = (input.transpose(0, 1) if batch_first else input).clone()
        ranked, order, inverse = lengths, None, None
        if not enforce_sorted:
            ranked, order = lengths.sort(descending=True)
            inverse = order.argsort()
        mask = _mask(steps, ranked)
        batch_sizes = _up_to_longest(mask.sum(1), lengths)
        self._batches[id(batch_sizes)] = _Batch(batch_sizes, ranked, mask)
        return self._packed(_Padded(steps, lengths), batch_sizes, order, inverse)

    def pad(
        self,
        sequence: PackedSequence,
        batch_first: bool = False,
        padding_value: float = 0.0,
        total_length: Any = None,
    ) -> Any:
        if not is_traced(sequence.data):
            return NotImplemented
        steps, lengths, has_zeros = self._padded(sequence)
        if padding_value or not has_zeros:
            steps = steps.masked_fill(~along(_mask(steps, lengths), 1, steps.ndim), padding_value)
        if total_length is None:
            steps = _up_to_longest(steps, lengths)
        elif not always(total_length == steps.shape[0]):
            margins = [0, 0] * (steps.ndim - 1) + [0, total_length]
            steps = F.pad(steps, margins, value=padding_value).narrow(0, 0, total_length)
        return (steps.transpose(0, 1) if batch_first else steps).clone(), lengths.clone()

    def forward(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        """A recurrent layer's `forward` that also takes a traced packed sequence."""

        def forward(layer: nn.RNNBase, input: Any, hx: Any = None) -> Any:
            if not isinstance(input, PackedSequence) or not is_traced(input.data):
                return stock(layer, input, hx)
            steps, lengths, _ = self._padded(input)
            steps, *finals = recurrent.run_layer(layer, steps, hx, lengths)
            output = self._packed(_Padded(steps, lengths, has_zeros=True), *input[1:])
            return output, tuple(finals) if finals[1:] else finals[0]

        return forward

    def _packed(self, padded: _Padded, batch_sizes: Tensor, *orders: Any) -> PackedSequence:
        steps = padded.steps if orders[0] is None else padded.steps.index_select(1, orders[0])
        rows = steps[self._batches[id(batch_sizes)].mask]
        sequence = PackedSequence(rows, batch_sizes, *orders)
        self._known[_identity(sequence)] = sequence, padded
        return sequence

    def _padded(self, sequence: PackedSequence) -> _Padded:
        if known := self._known.get(_identity(sequence)):
            return known[1]
        if (batch := self._batches.get(id(sequence.batch_sizes))) is None:
            raise ValueError("a PackedSequence must keep the batch_sizes that packing gave it")
        rows = batch.mask.flatten().cumsum(0).reshape(batch.mask.shape) - 1
        steps, lengths = sequence.data[rows], batch.lengths
        if (inverse := sequence.unsorted_indices) is not None:
            steps, lengths = steps.index_select(1, inverse), lengths[inverse]
        return _Padded(steps, lengths)


def _identity(sequence: PackedSequence) -> tuple[int, ...]:
    """Changes if a field is replaced, or if the data is written to."""
    return *map(id, sequence), 0 if sequence.data.is_inference() else sequence.data._version


def _mask(steps: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(steps.shape[0]).unsqueeze(1) < lengths


def _up_to_longest(steps: Tensor, lengths: Tensor) -> Tensor:
    longest: Any = lengths.max().item()
    torch._check(longest >= 1)
    torch._check(longest <= steps.shape[0])
    return steps.narrow(0, 0, longest)


class _Lengths:
    """Stands for `lengths.tolist()` or `lengths.numpy()`, which only packing can then take."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def tolist(self) -> _Lengths:
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter([item.item() for item in self.tensor])

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, index: Any) -> Any:
        return self.tensor[index].tolist()


@contextlib.contextmanager
def _keeping_lengths() -> Iterator[None]:
    stock = FakeTensor.tolist

    def tolist(x: FakeTensor) -> Any:
        return _Lengths(x) if _is_vector(x) and not is_fixed(*x.shape) else stock(x)

    def numpy(x: FakeTensor, **named: Any) -> Any:
        return _Lengths(x) if _is_vector(x) else Tensor.numpy(x, **named)

    with replaced(FakeTensor, "tolist", tolist), replaced(FakeTensor, "numpy", numpy):
        yield


def _is_vector(x: Tensor) -> bool:
    return is_traced(x) and x.ndim == 1 and not x.is_floating_point()
