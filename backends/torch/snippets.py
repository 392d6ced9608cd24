"""Small modules and functions that PyTorch lacks. `model.py` gets those that it uses."""

from __future__ import annotations

from irconv.backends.torch.precision import FLOAT32_BUFFER, FLOAT32_BUFFER_SOURCE

_MASK_SHAPE = "[1 if axis in self.shared else size for axis, size in enumerate(x.shape)]"

_DROP_PATH = '''
class DropPath(nn.Module):
    """Stochastic depth: dropout of whole samples."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        return x * F.dropout(x.new_ones([x.shape[0]] + [1] * (x.dim() - 1)), self.p)
'''
_SHARED_DROPOUT = f'''
class SharedDropout(nn.Module):
    """Dropout with one draw for all positions along the `shared` axes."""

    def __init__(self, p: float, shared: list[int]) -> None:
        super().__init__()
        self.p, self.shared = p, shared

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        shape = {_MASK_SHAPE}
        return x * F.dropout(x.new_ones(shape), self.p)
'''
_SHARED_ALPHA_DROPOUT = f'''
class SharedAlphaDropout(nn.Module):
    """Alpha dropout with one draw for all positions along the `shared` axes."""

    def __init__(self, p: float, shared: list[int]) -> None:
        super().__init__()
        self.p, self.shared = p, shared

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        shape = {_MASK_SHAPE}
        floor = -1.7580993408473766  # SELU's lower limit
        x = x.masked_fill(torch.rand(shape, device=x.device) < self.p, floor)
        return (x - self.p * floor) / ((1 - self.p) * (1 + self.p * floor**2)) ** 0.5
'''
_GAUSSIAN_DROPOUT = '''
class GaussianDropout(nn.Module):
    """Multiplies by normal noise that has the mean and the variance of dropout's."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        return x * (1 + (self.p / (1 - self.p)) ** 0.5 * torch.randn_like(x))
'''
_GAUSSIAN_NOISE = '''
class GaussianNoise(nn.Module):
    """Adds normal noise in training."""

    def __init__(self, stddev: float) -> None:
        super().__init__()
        self.stddev = stddev

    def forward(self, x: Tensor) -> Tensor:
        return x + self.stddev * torch.randn_like(x) if self.training else x
'''
_FROZEN_BATCH_NORM = '''
class FrozenBatchNorm{0}d(nn.BatchNorm{0}d):
    """Normalises by its running statistics in training too, and leaves them as they are."""

    def forward(self, x: Tensor) -> Tensor:
        mean, variance = self.running_mean, self.running_var
        return F.batch_norm(x, mean, variance, self.weight, self.bias, eps=self.eps)
'''
_GROUPED_LINEAR = '''
def grouped_linear(x: Tensor, weight: Tensor, sizes: Tensor) -> Tensor:
    """Each expert's linear layer on its own rows. `sizes` has their counts, in order."""
    counts: list[int] = sizes.tolist()
    return torch.cat([F.linear(rows, weight[i]) for i, rows in enumerate(x.split(counts))])
'''

_ROTARY = """
def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin
"""

_ROTARY_PAIRS = """
def apply_rotary_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1)
    return x * cos + turned.flatten(-2) * sin
"""

_POSITION_BUCKETS = '''
def position_buckets(distance: Tensor, buckets: int, max_distance: int) -> Tensor:
    """Half the buckets hold one distance each. The others widen, up to `max_distance`."""
    exact = buckets // 2
    share = torch.log(distance.float() / exact) / math.log(max_distance / exact)
    far = exact + (share * (buckets - exact)).to(distance.dtype)
    return torch.where(distance < exact, distance, far.clamp(max=buckets - 1))
'''

_QUANTIZE = '''
def quantize(x: Tensor, scale: float, zero: int, low: int = 0, high: int = 255) -> Tensor:
    """The integers that stand for `x`, as floats."""
    return (torch.round(x / scale) + zero).clamp(low, high)
'''

_QUANTIZE_DYNAMIC = '''
def quantize_dynamic(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` as uint8, with the scale and the zero point that cover its range."""
    low, high = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = torch.where(high == low, 1, (high - low) / 255)
    zero = torch.round(-low / scale).clamp(0, 255)
    return (torch.round(x / scale) + zero).clamp(0, 255).byte(), scale, zero.byte()
'''

SOURCES = {
    "apply_rotary": _ROTARY,
    "apply_rotary_pairs": _ROTARY_PAIRS,
    "position_buckets": _POSITION_BUCKETS,
    "quantize": _QUANTIZE,
    "quantize_dynamic": _QUANTIZE_DYNAMIC,
    "grouped_linear": _GROUPED_LINEAR,
    FLOAT32_BUFFER: FLOAT32_BUFFER_SOURCE,
    "DropPath": _DROP_PATH,
    "SharedDropout": _SHARED_DROPOUT,
    "SharedAlphaDropout": _SHARED_ALPHA_DROPOUT,
    "GaussianDropout": _GAUSSIAN_DROPOUT,
    "GaussianNoise": _GAUSSIAN_NOISE,
    **{f"FrozenBatchNorm{count}d": _FROZEN_BATCH_NORM.format(count) for count in (1, 2, 3)},
}
