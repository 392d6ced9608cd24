"""Nested inputs and outputs, and Python values. Each graph is compared with a call by hand."""

import collections
import dataclasses
import enum
from typing import NamedTuple

import helpers
import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

import irconv
from irconv.driver.load import Importer
from irconv.options import SourceOptions

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

A, B, C = torch.randn(3, 5, 3, generator=torch.Generator().manual_seed(0))


def net(forward, **parts):
    module = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(module, name, part)
    return module.eval()


def check(source, feed, expected, **options):
    """`feed` and `expected` are by the ports' names, in order."""
    options.setdefault("inputs", [f"{name}:Nx3" for name in feed])
    importer = Importer(source, SourceOptions.of(options))
    model = importer.enter()
    assert [x.name for x in model.graph.inputs] == list(feed)
    assert [y.name for y in model.graph.outputs] == list(expected)
    arrays = {name: x.numpy() for name, x in feed.items()}
    wanted = [y.detach().numpy() for y in expected.values()]
    for results in (helpers.run(ir.to_proto(model), arrays), importer.source.run(arrays, expected)):
        for got, want in zip(results, wanted, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5)


def refusal(source, *inputs, **options):
    with pytest.raises(irconv.UsageError) as caught:
        Importer(source, SourceOptions.of({"inputs": inputs, **options})).enter()
    return str(caught.value)


class Pair(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


@dataclasses.dataclass
class Batch:
    pairs: list[Pair]
    scale: float = 1.0


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    extra: object = None


class Memory:
    def __init__(self, x):
        self.last = x + 1


def test_dicts_and_lists_are_rebuilt_whatever_the_order_of_the_flags():
    def forward(self, features, extra, *, last):
        return features.pop("user") * 2 - features["item"][0] + extra[0] / 3 - extra[1] * last

    feed = {"last": C, "extra.1": A, "features.item.0": B, "extra.0": C, "features.user": A}
    check(net(forward), feed, {"output": A * 2 - B + C / 3 - A * C})


def test_annotations_give_dataclasses_and_named_tuples():
    def forward(self, batch: Batch | None):
        assert isinstance(batch, Batch)
        left, right = batch.pairs[0]
        return (left - right) * batch.scale

    feed = {"batch.pairs.0.right": A, "batch.pairs.0.left": B}
    check(net(forward), feed, {"output": (B - A) * 3}, fix={"batch.scale": "3"})
    assert "right" in refusal(net(forward), "batch.pairs.0.left:Nx3")


@pytest.mark.parametrize(
    ("forward", "names"),
    [
        (lambda self, x: x.a - x.b, "x.a x.b"),
        (lambda self, x: x["0"] - x["1"], "x.0 x.1"),
        (lambda self, x: x[3] - x[5], "x.3 x.5"),
        (lambda self, *args: args[0] - args[1], "args.0 args.1"),
        (lambda self, x, **more: x - more["y"]["z"], "x y.z"),
    ],
)
def test_containers_without_annotations_are_found_by_running(forward, names):
    check(net(forward), dict(zip(names.split(), (A, B), strict=True)), {"output": A - B})


def nested_results(self, x):
    first = collections.OrderedDict({"a.b": x * 2, "none": None, "text": "word"})
    return [first, Result(x * 3, Memory(x)), x.max(1)]


def test_chosen_outputs_keep_their_paths():
    expected = {"1.scores": A * 3, "2.indices": A.argmax(1), "0.a.b": A * 2, "1.extra.last": A + 1}
    check(net(nested_results), {"x": A}, expected, output_tensors=list(expected))


def test_default_names_stay_and_mix_with_paths():
    source = net(lambda self, x: {"a": x * 2, "b": None, "c": Result(x * 3)})
    check(source, {"x": A}, {"output_0": A * 2, "output_1": A * 3})
    check(source, {"x": A}, {"output_1": A * 3, "a": A * 2}, output_tensors=["output_1", "a"])


def test_returned_numbers_are_outputs_whether_they_are_free_or_not():
    source = net(lambda self, x: (x * 2, *x.shape, 0.5))
    expected = [A * 2, *map(torch.tensor, (5, 3, 0.5))]
    check(source, {"x": A}, {f"output_{i}": y for i, y in enumerate(expected)})


def test_outputs_that_cannot_be_chosen_name_those_that_can():
    source = net(nested_results)
    assert "Memory at '1.extra'" in refusal(source, "x:Nx3")
    assert "'2.values', '2.indices'" in refusal(source, "x:Nx3", output_tensors=["2"])
    assert "returns None" in refusal(source, "x:Nx3", output_tensors=["0.none"])
    assert "Nearest: '1.scores'" in refusal(source, "x:Nx3", output_tensors=["1.score"])
    echo = net(lambda self, x: {"x": x * 2, "output_0": x * 3})
    assert "an input" in refusal(echo, "x:Nx3", output_tensors=["x"])
    assert "another output" in refusal(echo, "x:Nx3", output_tensors=["output_0"])
    check(echo, {"x": A}, {"0": A * 2}, output_tensors=["0"])


class Scripted(nn.Module):
    def forward(self, xs: dict[str, torch.Tensor], steps: int | None = None):
        return {"same": xs["a"], "sum": xs["a"] - xs["b"] * (1 if steps is None else steps)}


def test_scripts_and_fx_graphs_take_paths():
    feed, options = {"xs.b": B, "xs.a": A}, {"output_tensors": ["sum"]}
    check(torch.jit.script(Scripted()), feed, {"sum": A - B * 2}, fix={"steps": "2"}, **options)
    graph = torch.fx.symbolic_trace(net(lambda self, xs: {"a": -xs["a"], "sum": xs["a"] - xs["b"]}))
    check(graph, feed, {"sum": A - B}, **options)


def test_a_program_takes_paths_for_its_outputs():
    source = net(lambda self, x: {"none": None, "a": x * 2, "b": [x * 3]})
    options = {"inputs": [], "output_tensors": ["b.0", "a"]}
    check(torch.export.export(source, (A,)), {"x": A}, {"b.0": A * 3, "a": A * 2}, **options)


def test_fix_hands_over_python_values():
    def forward(self, x, flag=None, mask=1, mode="mean", top=None, size=None, **more):
        assert (flag, mask, mode, more) == (False, None, "none", {"word": "true_false", "k": 2})
        assert flag is False
        return x.topk(top).values.reshape(-1, *size)

    fix = {"flag": "false", "mask": "None", "mode": "none", "top": "2", "size": "(2, 1)"}
    fix |= {"word": "true_false", "k": 2}
    check(net(forward), {"x": A}, {"output": A.topk(2).values[..., None]}, fix=fix)


class Speed(enum.Enum):
    SLOW = 1
    FAST = 2


def test_fix_keeps_to_the_type_of_the_parameter():
    def forward(self, x, later: "Speed | None", version="1", speed=Speed.SLOW):
        return x + (version == "2") + 2 * (speed is Speed.FAST) + 4 * (later is Speed.FAST)

    fix = {"version": "2", "speed": "FAST", "later": "2"}
    check(net(forward), {"x": A}, {"output": A + 7}, fix=fix)
    assert "SLOW, FAST" in refusal(net(forward), "x:Nx3", fix={**fix, "speed": "quick"})


def test_fix_gives_a_tensor_where_only_that_runs():
    def forward(self, x, step, double=None):
        return x * step.sin() * (2 if double is True else 1)

    expected = {"output": A * np.sin(0.5) * 2}
    check(net(forward), {"x": A}, expected, fix={"step": "0.5", "double": "True"})


def test_fix_refuses_what_it_cannot_tell():
    source = net(lambda self, x, mask=None: x * ~mask)
    assert "both as a tensor and as a bool" in refusal(source, "x:Nx3", fix={"mask": "true"})
    check(source, {"x": A}, {"output": A}, fix={"mask": np.array(False)})
    source = net(lambda self, x, flag=True, **more: x.relu() + flag)
    assert "'Flase' is not" in refusal(source, "x:Nx3", fix={"flag": "Flase"})
    assert "Did you mean 'flag'" in refusal(source, "x:Nx3", fix={"flags": "false"})
    assert "inner tensor" in refusal(source, "x:Nx3", fix={"relu": "0"})
