"""Which passes run, in what order, and what they report."""

import os
import random

import onnx_ir as ir
import pytest
from helpers import parse
from random_graphs import generate

from irconv import backends, plugins
from irconv.core import blocks
from irconv.core.rewriting import Rules
from irconv.debug.dumps import text
from irconv.passes import manager
from irconv.passes.enter.lift import lift
from irconv.passes.enter.tidy import tidy

EXAMPLES = int(os.environ.get("IRCONV_EXAMPLES", 15))
SMALL = "(float[2] x) => (float[2] y) { a = Neg(x)  y = Relu(a) }"


def lifted(proto):
    tidy(model := ir.from_proto(proto))
    return lift(model)


def state(model):
    return text(model), len(model.graph.initializers)


def names(goal, *arguments):
    return [item.name for item in manager.plan(goal, *arguments)]


def test_every_declared_pass_is_in_the_default_order():
    assert set(manager.PASSES) == set(manager.DEFAULT_ORDER)


@pytest.mark.parametrize(
    ("chosen", "completed"),
    [
        ("", "move-ports legalise channels-last"),
        ("clean-up", "move-ports clean-up legalise channels-last"),
        ("fuse-pad layout", "move-ports fuse-pad legalise channels-last layout"),
        (
            "structure channels-last fuse-pad",
            "move-ports fuse-pad legalise channels-last structure",
        ),
        ("legalise layout channels-last", "move-ports legalise layout channels-last"),
        ("legalise move-ports", "legalise move-ports legalise channels-last"),
    ],
)
def test_chosen_passes_are_completed(chosen, completed):
    assert names(manager.Goal(backends.target("keras")), chosen.split()) == completed.split()


def test_a_target_asks_for_opt_in_passes(monkeypatch):
    goal = manager.Goal(backends.target("tf"))
    usual = names(goal)
    monkeypatch.setattr(goal.target, "extra_passes", frozenset({"carry-biases"}))
    assert set(names(goal)) - set(usual) == {"carry-biases"}


@pytest.mark.parametrize(("target", "trainable"), [("keras", False), ("torch", True)])
def test_a_pass_says_whether_it_changed_the_graph(target, trainable):
    goal = manager.Goal(backends.target(target), trainable=trainable)
    for seed in range(EXAMPLES):
        model = lifted(generate(random.Random(seed))[0])
        before = state(model)
        for record in manager.run(model, manager.plan(goal), goal):
            expected = before != (before := state(model))
            if record.name == "structure":
                expected = any(blocks.of(model).blocks())
            elif record.name == "keep-trainable":
                expected = model.meta["trainable"]
            assert record.changed is expected, (seed, record.name)


def test_a_plugins_pass_need_not_say_whether_it_changed_the_graph(tmp_path):
    (plugin := tmp_path / "plugin.py").write_text("""
def register(plugin):
    plugin.graph_pass("idle")(lambda model: None)
    plugin.graph_pass("busy")(lambda model: setattr(model.graph[0], "op_type", "Abs"))
""")
    goal = manager.Goal(backends.target("onnx"))
    with plugins.loaded(plugin):
        records = manager.run(lifted(parse(SMALL)), plugins.plan(goal, None, ()), goal)
        changed = {record.name: record.changed for record in records}
    assert (changed["idle"], changed["busy"]) == (False, True)


@pytest.mark.parametrize("copies", [1, 2])
def test_a_rule_that_never_settles_is_named(copies):
    rules = Rules()

    @rules.on("Relu")
    def restless(b, node):
        return b.Relu(b.Relu(*node.inputs)) if copies == 2 else b.Relu(*node.inputs)

    with pytest.raises(RuntimeError, match="Still matching: restless"):
        rules.apply(lifted(parse(SMALL)))
