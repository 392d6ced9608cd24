"""The inverse short-time Fourier transform. PyTorch's own would fix the signal's length."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from irconv.frontends.pytorch.aten.helpers import Size
from irconv.frontends.pytorch.aten.registry import TAKE_COMPLEX, aten, decomposition, expansion


@decomposition(aten.istft)
@expansion(torch.istft, Tensor.istft, aten.istft)
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size | None = None,
    return_complex: bool = False,
) -> Any:
    """Add up the windowed frames, and divide by the sum of the squared windows."""
    hop, width = hop_length or n_fft // 4, win_length or n_fft
    norm = "ortho" if normalized else None
    spectra = input.transpose(-1, -2)
    if return_complex:
        frames = torch.fft.ifft(spectra, norm=norm)
    else:
        frames = torch.fft.irfft(spectra, n_fft, norm=norm)
    window = torch.ones(width, dtype=input.dtype.to_real()) if window is None else window
    if width < n_fft:
        window = F.pad(window, [left := (n_fft - width) // 2, n_fft - width - left])
    count, start = frames.shape[-2], n_fft // 2 if center else 0
    signal = _overlap_add(frames * window, hop)
    envelope = _overlap_add((window * window).expand(count, n_fft), hop)
    total = n_fft + hop * (count - 1)
    if length is None:
        signal, envelope = (x.narrow(-1, start, total - 2 * start) for x in (signal, envelope))
        return signal / envelope
    # The length may be free, and longer or shorter than the signal. Past its end come zeros.
    places = torch.arange(length) + start
    is_inside = places < total
    signal, envelope = (x.index_select(-1, places * is_inside) for x in (signal, envelope))
    return signal * is_inside / torch.where(is_inside, envelope, 1)


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    """Cut each frame into pieces of one hop. The n-th pieces form a signal, n hops late."""
    count = -(-frames.shape[-1] // hop)
    if missing := count * hop - frames.shape[-1]:
        frames = F.pad(frames, [0, missing])
    pieces = enumerate(frames.split(hop, -1))
    first, *others = (F.pad(piece, [0, 0, n, count - 1 - n]) for n, piece in pieces)
    return sum(others, first).flatten(-2)


TAKE_COMPLEX.add(istft)
