"""ATen operators on hard values and sizes, against eager PyTorch. The sweeps have all others."""

import helpers
import pytest
import torch
import torch.nn.functional as F
from aten_cases import FINITE, INF, INTEGERS, Case, drawn, outcomes, pairs
from torch import nn

import irconv


def cases(feeds, **functions):
    return [Case(name, function, feeds) for name, function in functions.items()]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_floats_do_not_overflow_or_cancel():
    assert not outcomes(
        cases(
            [pairs([*FINITE, INF, -INF])],
            logsigmoid=lambda a, b: F.logsigmoid(a),
            logaddexp=torch.logaddexp,
            atan2=torch.atan2,
            copysign=torch.copysign,
            near_zero=lambda a, b: (a.log1p() * 1e8, a.expm1()),
            erfc=lambda a, b: a.erfc(),
            clamp=lambda a, b: (a.clamp(min=0.5), a.clamp(max=0.5)),
        )
        + cases(
            [[drawn(FINITE, 9, 7)]],
            logcumsumexp=lambda x: x.logcumsumexp(1),
            cumprod=lambda x: x.cumprod(1),
            floored=lambda x: (x % 0.1, x // 0.1, x % -7),
            logits=lambda x: F.binary_cross_entropy_with_logits(x, x.sigmoid(), reduction="none"),
        )
    )


def test_integers_stay_exact():
    a, b = pairs(INTEGERS)
    assert not outcomes(
        cases(
            [[a, torch.where(b == 0, 3, b)]],
            truncated=lambda a, b: torch.div(a, b, rounding_mode="trunc"),
            floored=lambda a, b: (a // b, a // 7, a // -7),
            remainders=lambda a, b: (a % b, torch.fmod(a, b)),
            power=lambda a, b: (a % 100003) ** 3,
            shifted=lambda a, b: (a >> 3, a << 2),
        )
    )


def test_operands_of_two_dtypes_are_promoted():
    names = "divide", "true_divide", "multiply", "subtract", "greater", "not_equal", "max", "min"
    functions = {name: getattr(torch, name) for name in names}
    functions["reversed"] = lambda a, b: (1.0 - b, b.abs() ** a, b**0.5)
    functions["concat"] = lambda a, b: torch.concat([a, b])
    functions["numbers"] = lambda a, b: (b.multiply(0.5), b.greater(0.5), b.subtract(0.5, alpha=3))
    assert not outcomes(cases([[noise(5), torch.tensor([-2, -1, 1, 2, 7])]], **functions))


def test_a_query_that_sees_no_key_gives_zeros():
    seen = torch.ones(4, 4, dtype=torch.bool).tril() & (torch.arange(4) >= 2)
    masks = seen, torch.where(seen, 0.0, -INF)
    attention = lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask)  # noqa: E731
    assert not outcomes([Case(str(m.dtype), attention, [[noise(1, 2, 4, 3), m]]) for m in masks])


def test_free_sizes_need_not_divide():
    assert not outcomes(
        cases(
            [[noise(1, 1, *size)] for size in [(32, 33), (52, 98), (480, 5), (2, 3)]],
            nearest=lambda x: F.interpolate(x, size=(14, 224)),
            average=lambda x: F.adaptive_avg_pool2d(x, (3, 7)),
            ceiling=lambda x: x.new_ones(-(-x.shape[2] // 8)),
        )
    )


def test_exact_spellings_are_printed_as_stock_calls(tmp_path):
    def forward(x):
        y = x.flip(1)
        elementwise = F.logsigmoid(x), x.log1p(), x.expm1(), x.erfc(), x.atan2(y), x.logaddexp(y)
        resized = F.interpolate(x, (14, 41)), F.interpolate(x, (9, 5), mode="nearest-exact")
        return *elementwise, *resized, F.adaptive_avg_pool2d(x, (7, 3))

    x, dumps = noise(2, 2, 52, 98), tmp_path / "dumps"
    for shape in ("Nx2xHxW", "Nx2x52x98"):
        options = {"inputs": [f"x:{shape}"], "dump_passes": dumps / shape}
        built = helpers.build(Function(forward), "torch", tmp_path / shape, **options)
        for name in ("logsigmoid", "log1p", "expm1", "erfc", "atan2", "logaddexp"):
            assert f".{name}(x" in built.source
        assert "F.interpolate(x, size=(14, 41))" in built.source
        assert "F.adaptive_avg_pool2d(x, (7, 3))" in built.source
        last = helpers.onnx.load(max((dumps / shape).glob("*.onnx")))
        for results in (built.runner()({"x": x.numpy()})[0], helpers.run(last, {"x": x.numpy()})):
            for got, want in zip(results, forward(x), strict=True):
                helpers.assert_close(got, want.numpy())


def test_functions_that_read_values_are_traced():
    start, places = torch.tensor(1), torch.tensor([1, 3])
    assert not outcomes(
        cases(
            [[noise(3, 5)]],
            cov=lambda x: torch.cov(x, aweights=x[0].abs()),
            corrcoef=torch.corrcoef,
            combinations=lambda x: torch.combinations(x[0], 3),
            cuts=lambda x: (x.narrow(1, start, 2), x.tensor_split(places, 1)),
            gaussian=lambda x: F.gaussian_nll_loss(x, x.flip(0), x[:, 0].abs(), full=True),
        )
    )


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (torch.linalg.svdvals, "no ONNX translation of aten._linalg_svd"),
        (lambda x: x.view(torch.int32), "bits of float read as int32"),
        (lambda x: (torch.manual_seed(0), F.dropout(x))[1], "seed of its own"),
    ],
)
def test_what_has_no_exact_form_is_refused(function, cause, tmp_path):
    with pytest.raises(irconv.SourceError, match=cause):
        helpers.build(Function(function), "onnx", tmp_path, inputs=["x:3x3"])
