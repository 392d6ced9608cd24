"""A PyTorch model is right at every size that its build claims, or the build is refused."""

import re
import shlex

import helpers
import numpy as np
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import irconv
from irconv.passes.enter import validity

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def net(forward, **parts):
    module = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(module, name, part)
    return module.eval()


@pytest.fixture
def build(tmp_path):
    def build(source, inputs, **options):
        return helpers.build(source, "onnx", tmp_path, inputs=inputs.split(), **options)

    return build


def assert_right(built, source, *shapes):
    tensors = [torch.randn(shape) for shape in shapes]
    feed = {port.name: x.numpy() for port, x in zip(built.report.inputs, tensors, strict=True)}
    helpers.assert_close(built.runner()(feed)[0][0], source(*tensors).detach().numpy())


def test_a_size_is_rounded_as_python_rounds_it(build):
    source = net(lambda self, x: x * round(x.shape[1] / 4))
    built = build(source, "x:NxL")
    for length in (2, 6, 7, 10):
        assert_right(built, source, (1, length))


def by_length(self, x):
    return x.sin() if x.shape[1] > 100 else x.cos()


def padded(self, x):
    return F.pad(x, (0, 8 - x.shape[1] % 8)) if x.shape[1] % 8 else x * 2


def in_levels(self, x):
    for _ in range(2):
        x = x[:, ::2] if x.shape[1] == 2 * (x.shape[1] // 2) else x[:, 1:] * 3
    return x


def in_windows(self, x):
    return torch.cat([part - part.mean() for part in x.split(50, 1)], 1)


@pytest.mark.parametrize(
    ("forward", "condition", "inside", "outside"),
    [
        (by_length, "L <= 100", (1, 100), (1, 101)),
        (padded, "L % 8 == 0", (3, 8), (3, 9)),
        (in_levels, "L % 4 == 0", (1, 12), (1, 6)),
        (in_windows, "L <= 50", (1, 50), (1, 51)),
        (lambda self, x: x.relu().squeeze(1), "L > 1", (1, 2), (2, 1)),
        (lambda self, x: x * 2 if x.shape[0] == 1 else x - x.mean(0), "N > 1", (2, 1), (1, 2)),
    ],
)
def test_a_branch_is_refused_with_flags_that_work(forward, condition, inside, outside, build):
    with pytest.raises(irconv.UsageError) as raised:
        build(net(forward), "x:NxL")
    assert shlex.split(re.search("--assume .*", str(raised.value))[0]) == ["--assume", condition]
    assert raised.value.suggestions == [("--assume", condition)]
    built = build(net(forward), "x:NxL", assume=[condition])
    assert built.report.conditions == [condition]
    assert_right(built, net(forward), inside)
    with pytest.raises(Exception, match=re.escape(condition)):
        built.runner()({"x": np.ones(outside, np.float32)})


def test_an_assumption_picks_the_other_branch(build):
    assert_right(build(net(by_length), "x:NxL", assume=["L > 100"]), net(by_length), (1, 101))
    squeezing = net(lambda self, x: x.relu().squeeze(1))
    assert_right(build(squeezing, "x:NxL", assume=["L == 1"]), squeezing, (3, 1))


def with_positions(self, x):
    if self.table is None or len(self.table) < x.shape[1]:
        self.table = torch.arange(x.shape[1]).sin()
    return x + self.table[: x.shape[1]]


@pytest.mark.parametrize(
    "forward",
    [
        with_positions,
        lambda self, x: (x[:, :50] if x.shape[1] > 50 else x).relu(),
        lambda self, x: x.cumsum(1) if x.shape[1] > 1 else x + 0,
        lambda self, x: x.sum(1, keepdim=True).squeeze().view(-1, 1),
    ],
)
def test_a_harmless_guard_needs_no_word(forward, build):
    source = net(forward, table=None)
    built = build(source, "x:NxL")
    assert source.table is None
    assert not built.report.conditions and not built.report.verification.notes
    for shape in ((1, 1), (3, 500)):
        assert_right(built, source, shape)


def test_a_shared_word_is_checked_where_the_trace_needs_it(build):
    source = net(lambda self, x, y: x + y.sum() if x.shape[1] == y.shape[1] else x * 2)
    built = build(source, "x:NxL y:NxL")
    assert built.report.conditions == ["L == L_y"]
    assert_right(built, source, (2, 3), (5, 3))
    with pytest.raises(Exception, match="L == L_y"):
        assert_right(built, source, (2, 3), (2, 4))


def test_a_program_for_one_image_takes_a_batch(build):
    source = net(
        lambda self, x: self.dense(torch.cat([self.token, x.view(1, 3, 4)], 1)).flatten(1),
        token=nn.Parameter(torch.randn(1, 1, 4)),
        dense=nn.Linear(4, 2),
    )
    program = torch.export.export(source, (torch.zeros(1, 3, 2, 2),))
    built = build(program, "x:Nx3x2x2", verify=True)
    assert built.report.verification.framework == "torch"
    assert_right(built, lambda xs: torch.cat([source(x[None]) for x in xs]), (5, 3, 2, 2))


def test_a_programs_ranges_become_conditions(build):
    free = ({1: 2 * torch.export.Dim("half", min=4, max=20)},)
    program = torch.export.export(nn.ReLU(), (torch.zeros(2, 12),), dynamic_shapes=free)
    built = build(program, "input:2xL")
    assert set(built.report.conditions) == {"L >= 8", "L <= 40", "L % 2 == 0"}


def test_the_guards_of_a_programs_kernels_are_no_conditions(build):
    source = nn.Sequential(nn.Conv1d(2, 2, 3, 2), nn.BatchNorm1d(2), nn.Flatten()).eval()
    free = (dict.fromkeys((0, 2), torch.export.Dim.AUTO),)
    program = torch.export.export(source, (torch.zeros(2, 2, 20),), dynamic_shapes=free)
    built = build(program, "input:Nx2xL")
    assert not built.report.conditions
    assert_right(built, source, (1, 2, 3))


def test_a_second_recurrent_model_keeps_its_length_free(build):
    for _ in range(2):
        source = net(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(2, 2, batch_first=True))
        assert_right(build(source, "x:1xLx2"), source, (1, 7, 2))


def test_state_that_changes_results_is_refused(build):
    def running_total(self, x):
        self.total = self.total + x.sum()
        return x + self.total

    with pytest.raises(irconv.SourceError, match="depends on its earlier calls"):
        build(net(running_total, total=0.0), "x:2x3")


def test_an_invalid_translation_stops_the_build():
    text = "(float[N,3] x) => (float[N,3] y) { y = Concat <axis = 2> (x, x) }"
    with pytest.raises(irconv.SourceError, match=r"from torch is not valid ONNX.*Concat"):
        validity.check_translation(ir.from_proto(helpers.parse(text)), "torch")
