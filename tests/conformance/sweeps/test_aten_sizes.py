"""ATen operators whose translation depends on sizes, at fixed and free ones that do not divide."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from aten_cases import Case, outcomes

SIZES = [(32, 33), (52, 98), (480, 7), (2, 3), (1, 1), (100, 75)]
RESULTS = [{"size": (14, 41)}, {"size": (224, 1)}, *({"scale_factor": n} for n in (3, 1.7, 1.1))]


def images(sizes):
    generator = torch.Generator().manual_seed(0)
    return [[torch.randn(1, 2, *size, generator=generator)] for size in sizes]


def at_all_sizes(name, function, sizes=SIZES):
    feeds = images(sizes)
    fixed = [Case(f"{name} at {[*feed[0].shape]}", function, [feed], True) for feed in feeds[1:]]
    return outcomes([Case(f"{name}, free", function, feeds, True)]) + outcomes(fixed)


@pytest.mark.parametrize("result", RESULTS, ids=str)
@pytest.mark.parametrize(
    "how",
    [
        {"mode": "nearest"},
        {"mode": "nearest-exact"},
        {"mode": "bilinear"},
        {"mode": "bilinear", "align_corners": True},
        {"mode": "bilinear", "antialias": True},
        {"mode": "bicubic"},
        {"mode": "area"},
    ],
    ids=str,
)
def test_resizing(how, result):
    if how.get("antialias") and result == {"size": (224, 1)}:
        pytest.skip("PyTorch's own kernel repeats one pixel where the result is one pixel wide")
    assert not at_all_sizes("interpolate", functools.partial(F.interpolate, **how, **result))


OTHERS = {
    "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (7, None)),
    "adaptive maximum": lambda x: F.adaptive_max_pool2d(x, (3, 5), return_indices=True),
    "average, ceil mode": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "average, own divisor": lambda x: F.avg_pool2d(x, 3, 2, 1, True, divisor_override=5),
    "maximum, ceil mode": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "cumulative": lambda x: (x.cummax(2), x.logcumsumexp(3)),
    "diagonal": lambda x: x.diagonal(1, 2, 3),
    "median": lambda x: x.median(2),
    "roll": lambda x: x.roll(x.shape[2] // 2, 2),
    "rounded sizes": lambda x: x.new_ones(math.ceil(x.shape[2] / 7), math.floor(x.shape[3] * 0.35)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_operator(name):
    assert not at_all_sizes(name, OTHERS[name])
