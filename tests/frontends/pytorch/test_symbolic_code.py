"""Python that would fix a free size computes with it instead."""

import helpers
import pytest
import torch
import torch.nn.functional as F
from pytorch_training import net

import irconv


def pads_odd_lengths(self, x):
    y, padding = F.max_pool1d(x, 2).repeat_interleave(2, -1), [0, 0]
    if y.shape[-1] != x.shape[-1]:
        padding[1] = 1
    return x + F.pad(y, padding, "replicate")


def pads_short_inputs(self, x):
    if x.size(-1) < 20:
        x = F.pad(x, (1, 20 - x.size(-1)), value=-1.5)
    return x * 2


def picks_numbers(self, x):
    length = x.shape[-1]
    if length % 3:
        length += 3 - length % 3
    if length > 20:  # noqa: SIM108
        extra = 5
    else:
        extra = 2
    extra = extra + (length == 6) + (1 if length > 40 else 4)
    return F.pad(x, (extra, length - x.shape[-1]))


def rounds(self, x):
    def scaled(size):  # a closure, and a factor at which float32 would round 90 differently
        return int(float(size) * factor)

    factor = 0.7
    return x[..., : scaled(x.shape[-1])]


def wraps_short_inputs(self, x):
    if (length := x.shape[-1]) > 2:
        return F.pad(x, (2, 2), "reflect")
    period = 2 * length - 2 + (length == 1)
    places = torch.arange(-2, length + 2) % period
    return x.index_select(-1, torch.minimum(places, period - places))


@pytest.mark.parametrize(
    "forward", [pads_odd_lengths, pads_short_inputs, picks_numbers, rounds, wraps_short_inputs]
)
def test_the_build_is_right_at_every_length(forward, tmp_path):
    source, code = net(forward).eval(), forward.__code__
    built = helpers.build(source, "torch", tmp_path, inputs=["x:2x3xL"], verify=False)
    assert not built.report.conditions
    assert forward.__code__ is code and "_irconv_symbolic" not in globals()
    run = built.runner()
    for length in (*range(1 + (forward in (pads_odd_lengths, rounds)), 45), 90, 170):
        x = torch.randn(2, 3, length)
        helpers.assert_close(run({"x": x.numpy()})[0][0], source(x).numpy())


def test_a_tensor_that_is_changed_in_place_is_still_a_branch(tmp_path):
    def forward(self, x):
        y = alias = x * 2
        if x.shape[-1] > 20:
            y += 1
        return alias

    with pytest.raises(irconv.UsageError, match="--assume 'L > 20'"):
        helpers.build(net(forward), "torch", tmp_path, inputs=["x:2xL"], verify=False)
