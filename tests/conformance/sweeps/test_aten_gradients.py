"""The gradients of PyTorch's functions once built, at zeros, ties and large values too."""

import math

import pytest
import torch
import torch.nn.functional as F
from gradient_cases import build, differences, torch_source

LOWEST = torch.finfo().min


def of_x(space, names, apply=lambda f, x: f(x)):
    return {name: lambda x, y, name=name: apply(getattr(space, name), x) for name in names.split()}


def of_both(space, names):
    return {name: getattr(space, name) for name in names.split()}


def image(x):
    return x.reshape(1, 2, 4, 6)


def heads(x):
    return x.reshape(1, 2, 6, 4)


def square(x):
    return x[:3, :3].tanh() + 4 * torch.eye(3)


def labels(y):
    return (y[:, 0] > 0).long() * 2


def places(y):
    return (y > 0).long() + (y > 1).long()


def shut(y):
    """True where a key is hidden. Some queries see none."""
    return (y[:, :6] <= 0) | (y[:, :1] <= 0)


def fused(x, y, factor, *mask, **options):
    """Each case has its own factor, since attention whose scores are shared stays spelled out."""
    q, k = heads(x.tanh() * factor), heads(y.tanh() * factor)
    return F.scaled_dot_product_attention(q, k, heads(x.tanh()), *mask, **options)


def spelled_out(x, y, factor, masked):
    scores = heads(x.tanh() * factor) @ heads(y.tanh() * factor).mT
    return masked(scores).softmax(-1) @ heads(x.tanh())


def bias(y):
    return torch.zeros(6, 6).masked_fill(shut(y), -math.inf)


ACTIVATIONS = {
    **of_x(F, "relu relu6 hardtanh hardswish hardsigmoid leaky_relu elu celu selu gelu silu mish"),
    **of_x(F, "softplus softsign logsigmoid tanhshrink softshrink hardshrink glu"),
    "hardtanh_0_1": lambda x, y: F.hardtanh(x, 0, 1),
    "hardtanh_in_place": lambda x, y: F.hardtanh(x * 1, 0, 6, inplace=True),
    "steep_leak": lambda x, y: F.leaky_relu(x, 2.0),
    "elu_half": lambda x, y: F.elu(x, 0.5),
    "celu_half": lambda x, y: F.celu(x, 0.5),
    "gelu_tanh": lambda x, y: F.gelu(x, approximate="tanh"),
    "softplus_beta": lambda x, y: F.softplus(x, 2.0),
    "softplus_threshold": lambda x, y: F.softplus(x, 1, 5),
    "threshold": lambda x, y: F.threshold(x, 0.5, -1.0),
    "prelu": lambda x, y: F.prelu(x, y[3]),
    "softmax": lambda x, y: x.softmax(-1),
    "log_softmax": lambda x, y: x.log_softmax(0),
    "clamp": lambda x, y: x.clamp(-1, 1),
    "clamp_0_1": lambda x, y: x.clamp(0, 1),
    "clamp_0_6": lambda x, y: x.clamp(0, 6),
    "clamp_min": lambda x, y: x.clamp(min=0),
    "clamp_max": lambda x, y: x.clamp_max(0),
    "clamp_tensor": lambda x, y: x.clamp(min=y),
    "clamp_tensors": lambda x, y: x.clamp(y, y.abs() * 2 + 1),
    "capped_relu": lambda x, y: x.relu().clamp(max=6),
    "max_zeros": lambda x, y: torch.max(x, torch.zeros_like(x)),
    "max_number": lambda x, y: torch.maximum(torch.tensor(0.0), x),
}
ELEMENTWISE = {
    **of_x(
        torch, "abs sign sqrt rsqrt exp exp2 expm1 log log2 log10 log1p reciprocal sigmoid tanh"
    ),
    **of_x(torch, "atan asin acos asinh atanh sinh cosh erf erfc erfinv sinc logit square"),
    **of_x(torch, "floor round trunc frac nan_to_num deg2rad"),
    **of_x(torch.special, "erfcx ndtr ndtri entr"),
    **of_both(torch, "maximum minimum fmax fmin atan2 hypot logaddexp logaddexp2 xlogy copysign"),
    **of_both(torch, "pow div"),
    "remainder": lambda x, y: torch.remainder(x, y + 0.37),
    "fmod": lambda x, y: torch.fmod(x, y + 0.37),
    "log_ndtr": lambda x, y: torch.special.log_ndtr(x.clamp(min=-30)),
    "acosh": lambda x, y: torch.acosh(x.abs() + 1.5),
    "xlog1py": torch.special.xlog1py,
    "small_erfinv": lambda x, y: torch.erfinv(x.tanh() * 0.9),
    "small_ndtri": lambda x, y: torch.special.ndtri(x.sigmoid() * 0.9 + 0.05),
    "logit_eps": lambda x, y: torch.logit(x, 1e-3),
    "pow_0": lambda x, y: x**0,
    "powers": lambda x, y: x.tanh() ** torch.arange(8),
    "pow_2": lambda x, y: x**2,
    "pow_1_5": lambda x, y: x.abs() ** 1.5,
    "pow_of_2": lambda x, y: 2**x,
    "lerp": lambda x, y: torch.lerp(x, y, x.sigmoid()),
    "floored": lambda x, y: torch.div(x, y + 0.1, rounding_mode="floor") + x,
    "remainder_number": lambda x, y: x % 1.5,
    "remainder_of_2": lambda x, y: x % 2,
    "copysign_number": lambda x, y: torch.copysign(x, -1.0),
}
REDUCTIONS = {
    **of_x(torch, "sum mean prod amax amin std var logsumexp cumsum cumprod", lambda f, x: f(x, 1)),
    **of_x(torch, "nansum nanmean", lambda f, x: f(x, 1)),
    **of_x(torch, "max min cummax cummin std_mean var_mean", lambda f, x: f(x, 1)[0]),
    "max_of_all": lambda x, y: x.max(),
    **of_x(torch, "norm trace"),
    **{f"norm_{p}": lambda x, y, p=p: x.norm(p, 1) for p in (0.5, 1, 1.5, 2, 3, 4, math.inf)},
    **of_x(F, "normalize pdist"),
    **of_both(F, "cosine_similarity pairwise_distance"),
    "normalize_1": lambda x, y: F.normalize(x, 1),
    "matrix_norm": lambda x, y: torch.linalg.matrix_norm(x.reshape(6, 2, 4)),
    "aminmax": lambda x, y: x.aminmax(dim=1)[1],
    "cdist": torch.cdist,
    "cdist_1": lambda x, y: torch.cdist(x, y, 1),
    "cdist_product": lambda x, y: torch.cdist(
        x.sign() * x.abs().clamp(max=3), y.tanh() * 0, compute_mode="use_mm_for_euclid_dist"
    ),
    "dist": lambda x, y: torch.dist(x[0], y[0]),
    "renorm": lambda x, y: x.renorm(2, 0, 1.5),
    "masked_logsumexp": lambda x, y: x[:, :6].masked_fill(shut(y), -math.inf).logsumexp(1),
    "masked_logaddexp": lambda x, y: torch.logaddexp(x.masked_fill(y > 0, -math.inf), y),
    "sort": lambda x, y: x.sort(dim=1, stable=True)[0],
    "topk": lambda x, y: (x + torch.arange(8) / 64).topk(3)[0],
    "median": lambda x, y: (x + torch.arange(8) / 64).median(1)[0],
    "layer_norm": lambda x, y: F.layer_norm(x, [8], y[3], y[4]),
    "rms_norm": lambda x, y: F.rms_norm(x, [8], eps=1e-5),
    "group_norm": lambda x, y: F.group_norm(image(x), 2),
    "instance_norm": lambda x, y: F.instance_norm(image(x)),
    "local_response": lambda x, y: F.local_response_norm(image(x), 3),
    "inverse": lambda x, y: torch.linalg.inv(square(x)),
    "det": lambda x, y: torch.linalg.det(square(x)),
    "slogdet": lambda x, y: torch.linalg.slogdet(square(x))[1],
    "solve": lambda x, y: torch.linalg.solve(square(x), y[:3]),
    "cholesky": lambda x, y: torch.linalg.cholesky(square(x) @ square(x).T),
    "logcumsumexp": lambda x, y: x.clamp(-200, 200).logcumsumexp(1),
    "root_of_relu": lambda x, y: x.relu().sqrt(),
    "generalised_mean": lambda x, y: x.relu().pow(3).mean(1).pow(1 / 3),
}
LOSSES = {
    **of_both(F, "mse_loss l1_loss smooth_l1_loss huber_loss"),
    "soft_margin": lambda x, y: F.soft_margin_loss(x.clamp(-9, 9), (y > 0) * 2.0 - 1),
    **of_both(F, "binary_cross_entropy_with_logits multilabel_soft_margin_loss"),
    "binary_cross_entropy": lambda x, y: F.binary_cross_entropy(
        x.where(x.abs() > 99, x.clamp(min=-25)).sigmoid(), (y > 0).float()
    ),
    "cross_entropy": lambda x, y: F.cross_entropy(
        x, labels(y), ignore_index=2, label_smoothing=0.1
    ),
    "soft_labels": lambda x, y: F.cross_entropy(x, y.softmax(1)),
    "kl_div": lambda x, y: F.kl_div(x.log_softmax(1), y.relu(), reduction="sum"),
    "poisson": lambda x, y: F.poisson_nll_loss(x.tanh(), y),
    "gaussian": lambda x, y: F.gaussian_nll_loss(x, y, y.abs(), eps=0.1),
    "triplet": lambda x, y: F.triplet_margin_loss(x, y, -y),
    "ranking": lambda x, y: F.margin_ranking_loss(x[1], y[1], torch.ones(8)),
    "hinge": lambda x, y: F.hinge_embedding_loss(x, (y > 0).float() * 2 - 1),
    "cosine": lambda x, y: F.cosine_embedding_loss(x, y, labels(y) - 1),
}
ATTENTION = {
    "attention": lambda x, y: fused(x, y, 1.1, ~shut(y)),
    "attention_bias": lambda x, y: fused(x, y, 1.2, bias(y)),
    "attention_lowest": lambda x, y: fused(x, y, 1.3, shut(y) * LOWEST),
    "attention_rows": lambda x, y: F.scaled_dot_product_attention(*[x.tanh()] * 3, ~shut(y)),
    "causal": lambda x, y: fused(x, y, 1.4, is_causal=True),
    "added": lambda x, y: spelled_out(x, y, 1.5, lambda scores: scores + shut(y) * LOWEST),
    "added_1e9": lambda x, y: spelled_out(x, y, 1.6, lambda scores: scores + shut(y) * -1e9),
    **{
        f"filled_{fill}": lambda x, y, i=i, fill=fill: spelled_out(
            x, y, 0.9 - i / 10, lambda scores: scores.masked_fill(shut(y), fill)
        )
        for i, fill in enumerate([-1e4, -1e9, LOWEST, -math.inf])
    },
}
SPATIAL = {
    "max_pool": lambda x, y: F.max_pool2d(image(x), 2),
    "max_pool_padded": lambda x, y: F.max_pool2d(image(x), 3, 2, 1),
    "max_pool_same": lambda x, y: F.max_pool2d(image(x), 3, 1, 1),
    "max_pool_dilated": lambda x, y: F.max_pool2d(image(x), 2, 1, dilation=2),
    "max_pool_ceil": lambda x, y: F.max_pool2d(image(x), 3, 2, ceil_mode=True),
    "max_pool_1d": lambda x, y: F.max_pool1d(x[None], 3, 2),
    "max_pool_3d": lambda x, y: F.max_pool3d(x.reshape(1, 1, 2, 4, 6), 2),
    "unpool": lambda x, y: F.max_unpool2d(*F.max_pool2d(image(x), 2, return_indices=True), 2),
    "global_max": lambda x, y: F.adaptive_max_pool2d(image(x), 1),
    "adaptive_max": lambda x, y: F.adaptive_max_pool2d(image(x), (3, 4)),
    "adaptive_average": lambda x, y: F.adaptive_avg_pool2d(image(x), (3, 4)),
    "average": lambda x, y: F.avg_pool2d(image(x), 3, 2, 1, count_include_pad=False),
    "lp_pool": lambda x, y: F.lp_pool2d(image(x), 2, 2),
    **{
        f"{mode}_{size}": lambda x, y, mode=mode, size=size: F.interpolate(
            image(x), size, mode=mode
        )
        for mode in ("nearest", "bilinear", "bicubic")
        for size in ((8, 12), (3, 7))
    },
    "corners": lambda x, y: F.interpolate(image(x), (5, 7), mode="bilinear", align_corners=True),
    "antialias": lambda x, y: F.interpolate(image(x), (2, 3), mode="bilinear", antialias=True),
    **{
        f"sample_{mode}": lambda x, y, mode=mode: F.grid_sample(
            image(x),
            (y.reshape(1, 4, 6, 2) + 0.1).tanh() * 1.3,
            padding_mode=mode,
            align_corners=False,
        )
        for mode in ("zeros", "border", "reflection")
    },
    **{
        f"pad_{mode}": lambda x, y, mode=mode: F.pad(image(x), (1, 2, 2, 0), mode)
        for mode in ("constant", "reflect", "replicate", "circular")
    },
    "unfold": lambda x, y: F.unfold(image(x), 2),
    "fold": lambda x, y: F.fold(x.T[None], (3, 4), 2),
    "shuffle": lambda x, y: F.pixel_shuffle(x.reshape(1, 4, 3, 4), 2),
    "conv": lambda x, y: F.conv2d(image(x), y.reshape(6, 2, 2, 2), stride=2, padding=1),
    "depthwise": lambda x, y: F.conv2d(image(x), y.reshape(12, 1, 2, 2), groups=2),
    "grouped": lambda x, y: F.conv2d(x.reshape(1, 4, 3, 4), y.reshape(6, 2, 2, 2), groups=2),
    "transposed": lambda x, y: F.conv_transpose2d(image(x), y.reshape(2, 6, 2, 2), stride=2),
    "gather": lambda x, y: x.gather(1, places(y)),
    "index": lambda x, y: x[places(y)[:, 0], places(y)[:, 1]],
    "masked_select": lambda x, y: x[y > 0].sum(),
    "scatter": lambda x, y: x.scatter(1, places(y)[:, :1], y[:, :1]),
    "scatter_add": lambda x, y: x.scatter_add(1, places(y), y),
    **{
        f"scatter_{how}": lambda x, y, how=how: x.scatter_reduce(1, places(y), y, how)
        for how in ("mean", "prod", "amax", "amin")
    },
    "index_add": lambda x, y: x.index_add(0, labels(y), y),
    "masked_scatter": lambda x, y: x.masked_scatter(y > 0, y),
    "slice_scatter": lambda x, y: x.slice_scatter(y[:, :3], 1, 2, 5),
    "triangle": lambda x, y: x.tril() + y.roll(1, 0).flip(1),
    "diagonal": lambda x, y: x.diagonal().diag_embed(),
    "repeat": lambda x, y: x.repeat_interleave(2, 0).repeat(1, 2),
}
FAMILIES = {
    "activations": ACTIVATIONS,
    "elementwise": ELEMENTWISE,
    "reductions": REDUCTIONS,
    "losses": LOSSES,
    "attention": ATTENTION,
    "spatial": SPATIAL,
}
# The frameworks' own layers take other sides at 0 and at a tie. In a row that a finite mask covers,
# PyTorch's fused attention gives a multiple of the true gradient.
DIFFERENT_IN_KERAS = {"selu", "max_pool_3d", "attention_lowest"}


@pytest.mark.parametrize("target", ["torch", "keras"])
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients(family, target, tmp_path):
    source = torch_source(FAMILIES[family])
    found = differences(FAMILIES[family], source, build(source, target, tmp_path)[0])
    expected = DIFFERENT_IN_KERAS & FAMILIES[family].keys() if target == "keras" else set()
    assert {name for name, _ in found} == expected, found
