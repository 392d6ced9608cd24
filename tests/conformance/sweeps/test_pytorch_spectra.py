"""Fourier transforms, with complex tensors between them."""

import pytest
import torch
import torch.nn.functional as F
from pytorch_code import check, normal
from pytorch_training import net
from torch import nn

import irconv

SIGNALS = [(normal(2, 200),), (normal(1, 77),), (normal(3, 128),)]


def stft(self, x, **options):
    return torch.stft(x, 32, 8, window=self.window, return_complex=True, **options)


def gated(self, x):
    z = stft(self, x)
    return torch.istft(z * self.gate(z.abs()).sigmoid(), 32, 8, window=self.window)


def by_phase(self, x):
    z = stft(self, x, pad_mode="constant")
    z = torch.polar(self.gate(z.abs() ** 0.5), z.angle())
    return torch.istft(z, 32, 8, window=self.window, length=x.shape[-1]), z.abs()


def phase_itself(self, x):
    return stft(self, x, center=False).angle()


def as_pairs(self, x):
    pairs = torch.view_as_real(stft(self, x, normalized=True))
    z = torch.view_as_complex(pairs.flip(-1).contiguous()) * torch.exp(1j * pairs[..., 0])
    z[:, :2] = 0
    return torch.istft(z, 32, 8, window=self.window, normalized=True, length=150)


def with_odd_settings(self, x):
    settings = {"n_fft": 25, "hop_length": 7, "win_length": 20, "window": torch.hamming_window(20)}
    z = torch.stft(x[0], **settings, onesided=False, return_complex=True)
    return torch.istft(z.conj() / (z.abs() + 1), **settings, onesided=False)


def power(self, x):
    return stft(self, x).abs().pow(2).transpose(1, 2).reshape(-1, 17).log1p()


def convolution(self, x):
    size = 2 * x.shape[-1]
    kernel = torch.fft.rfft(self.window, size)
    return torch.fft.irfft(torch.fft.rfft(x, size) * kernel, size)[:, : x.shape[-1]]


@pytest.mark.parametrize("target", ["torch", "keras"])
@pytest.mark.parametrize(
    "forward", [gated, by_phase, phase_itself, as_pairs, with_odd_settings, power, convolution]
)
def test_at_free_lengths(forward, target, tmp_path):
    source = net(forward, window=nn.Buffer(torch.hann_window(32)), gate=nn.Conv1d(17, 17, 1))
    check(source, "x:NxL", SIGNALS, tmp_path, target, verify=target == "torch")


def test_complex_weights(tmp_path):
    def forward(self, x):
        z = torch.fft.rfft2(x)
        y = torch.zeros(x.shape[0], 3, *z.shape[2:], dtype=torch.cfloat)
        y[:, :, :2, :2] = torch.einsum("bixy,ioxy->boxy", z[:, :, :2, :2], self.modes)
        return torch.fft.irfft2(y, s=x.shape[2:])

    source = net(forward, modes=nn.Parameter(torch.randn(2, 3, 2, 2, dtype=torch.cfloat)))
    check(source, "x:Nx2x6x8", [(normal(3, 2, 6, 8),)], tmp_path, verify=True)


def test_arithmetic(tmp_path):
    def forward(self, x):
        a, b = torch.complex(x, x.flip(1)), torch.complex(x.cos(), x.roll(1, 0))
        results = [
            *(a / b, 2 / b, a + 1, 1j - a, a - x, x * a, a * (1 + 2j), a**2, a**1.5, a.sqrt()),
            *(a.log(), a.sgn(), a @ b.mH, a.conj().imag * b, torch.where(x > 0, a, 0), x.cfloat()),
            *(F.pad(a, [1, 2]), torch.cat([a, x]), a[:, [2, 0]], a.mean(0), a.chunk(2, 1)[1]),
            *(a.masked_fill(x > 0, 2), a.T.reshape(-1), torch.ones_like(a) + a),
        ]
        return [torch.view_as_real(z.resolve_conj()) for z in results]

    check(net(forward), "x:3x4", [(normal(3, 4),)], tmp_path, "onnx")


def test_a_complex_result_is_refused(tmp_path):
    with pytest.raises(irconv.SourceError, match="view_as_real"):
        check(
            net(lambda self, x: torch.fft.rfft(x)),
            "x:2x8",
            [(normal(2, 8),)],
            tmp_path,
            verify=True,
        )


def test_a_size_that_is_no_power_of_two(tmp_path):
    def forward(self, x):
        z = torch.stft(x, 400, 160, window=self.window, return_complex=True)
        return z.abs().square().add(1e-6).log(), torch.istft(z, 400, 160, window=self.window)

    source = net(forward, window=nn.Buffer(torch.hann_window(400)))
    check(source, "x:NxL", [(normal(2, 3000),)], tmp_path, within=1e-3, verify=True)
