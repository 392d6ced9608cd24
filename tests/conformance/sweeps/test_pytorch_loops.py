"""A Python loop over a free size stays a loop, or the build is refused."""

import helpers
import pytest
import torch
from pytorch_training import net
from torch import nn

import irconv


def stacked(self, x):
    h, outputs = x.new_zeros(x.shape[0], 4), []
    for t in range(x.shape[1]):
        h = torch.tanh(self.a(x[:, t]) + self.b(h))
        outputs.append(h)
    return torch.stack(outputs, dim=1) + h[:, None]


def written_in_place(self, x):
    y, h = torch.zeros_like(x), x[:, 0]
    for t in reversed(range(x.shape[1])):
        h = h * 0.5 + x[:, t]
        y[:, t] = h
    return y


def tuple_state(self, x):
    state = x[:, 0] * 0, x[:, 0] * 0.5
    for t in range(x.shape[1]):
        state = self.cell(x[:, t], state)
    return state[0]


def special_first_step(self, x):
    h, outputs = None, []
    for t in range(x.shape[1]):
        h = x[:, t] if t == 0 else self.a(h).tanh() + x[:, t]
        outputs.append(h[:, None])
    return torch.cat(outputs, 1)


def from_the_second(self, x):
    outputs = [x[:, 0]]
    for t in range(1, x.shape[1]):
        outputs.append(outputs[-1] * 0.5 + x[:, t])
    return torch.stack(outputs, 1)


def chunks(self, x):
    outputs, total = [], x.new_zeros(x.shape[0], 1, 4)
    for start in range(0, x.shape[1], 8):
        part = x[:, start : start + 8]
        outputs.append(part.softmax(1) + total)
        total = total + part.mean(1, keepdim=True)
    return torch.cat(outputs, dim=1)


def over_the_batch(self, x):
    return torch.stack([self.a(x[i]).softmax(0) for i in range(x.shape[0])])


def last_value(self, x):
    a, b = x[:, 0], x[:, 0].cos()
    for _ in range(x.shape[1]):
        y = a.sin()
        a, b = b, y + a * 0.5
    return y


def beside_a_fixed_loop(self, x):
    table = x[:, 0].repeat(1, 10)
    for i in range(1, 40):
        table[:, i] = table[:, :i].clone().sin().mean(1)
    h = table[:, -4:]
    for t in range(x.shape[1]):
        h = h * 0.5 + x[:, t]
    return h


def model(forward):
    return net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4), cell=nn.LSTMCell(4, 4)).eval()


REGULAR = [stacked, written_in_place, tuple_state, special_first_step, from_the_second, chunks]
REGULAR += [over_the_batch, last_value, beside_a_fixed_loop]


@pytest.mark.parametrize(
    ("forward", "target"),
    [
        *((f, "torch") for f in REGULAR),
        *((f, "keras") for f in (stacked, written_in_place, chunks)),
    ],
)
def test_a_loop_is_right_at_every_length(tmp_path, forward, target):
    source = model(forward)
    built = helpers.build(source, target, tmp_path, inputs=["x:NxLx4"], verify=False)
    assert "range" not in globals()
    for shape in (1, 1, 4), (3, 2, 4), (2, 43, 4):
        x = torch.randn(shape)
        helpers.assert_close(built.runner()({"x": x.numpy()})[0][0], source(x).detach().numpy())


def counts_in_python(self, x):
    h, count = x[:, 0], 0
    for t in range(x.shape[1]):
        count = count + 1
        h = h * 0 if count == 100 else h + x[:, t]
    return h


def counts_in_an_attribute(self, x):
    h, self.count = x[:, 0], 0
    for t in range(x.shape[1]):
        self.count += 1
        h = h * 0 if self.count == 100 else h + x[:, t]
    return h


def slices_its_list(self, x):
    outputs = []
    for t in range(x.shape[1]):
        outputs.append(x[:, t].sin())
    return torch.stack(outputs[-100:]).sum(0)


def lags_behind(self, x):
    old = older = oldest = x[:, 0]
    for t in range(x.shape[1]):
        old, older, oldest = oldest + x[:, t], old, older
    return old


def branches_on_the_index(self, x):
    h = x[:, 0]
    for t in range(x.shape[1]):
        h = h * 0 if t == 100 else h + x[:, t]
    return h


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (counts_in_python, "changes count"),
        (counts_in_an_attribute, "changes an attribute"),
        (slices_its_list, "fills the list outputs"),
        (lags_behind, "changes oldest"),
        (branches_on_the_index, "cannot be traced for any index"),
    ],
)
def test_iterations_that_may_differ_are_refused(tmp_path, forward, cause):
    with pytest.raises(irconv.UsageError, match=rf"test_pytorch_loops.py:\d+ .* {cause}"):
        helpers.build(model(forward), "onnx", tmp_path, inputs=["x:NxLx4"], verify=False)
