"""A fault is planted by building from an altered copy of the text that the reference is made of."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from irconv import backends
from irconv.passes import manager
from irconv.passes.enter.lift import lift
from irconv.passes.enter.tidy import tidy
from irconv.verification import Settings, Verifier


def parse(text, opset=21):
    """A graph in ONNX's text form. A float tensor declared without values gets seeded ones."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "acme": 1]> main '
    model = onnx.parser.parse_model(header + text)
    for seed, info in enumerate(model.graph.value_info):
        shape = [dim.dim_value for dim in info.type.tensor_type.shape.dim]
        values = np.random.default_rng(seed).standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, info.name))
    model.graph.ClearField("value_info")
    return model


def tidied(text, opset=21):
    model = ir.from_proto(parse(text, opset))
    tidy(model)
    return model


@pytest.fixture(name="parse")
def _parse():
    return parse


@pytest.fixture(name="tidied")
def _tidied():
    return tidied


@pytest.fixture
def verify(tmp_path):
    """`verify(text, (old, new), ...)` checks a build in which each `old` became its `new`."""
    numbers = itertools.count()

    def verify(
        text, *edits, target="onnx", opset=21, data=None, damage=None, source=None, **settings
    ):
        (folder := tmp_path / str(next(numbers))).mkdir()
        if isinstance(data, dict):
            np.savez(tmp_path / "data.npz", **data)
            data = tmp_path / "data.npz"
        goal = manager.Goal(backends.target(target))
        with Verifier(goal.target, Settings(data=data, **settings)) as verifier:
            verifier.set_reference(tidied(text, opset), source)
            for old, new in edits:
                assert old in text
                text = text.replace(old, new)
            model = lift(tidied(text, opset))
            list(manager.run(model, manager.plan(goal), goal))
            emitted = goal.target.emit(model, folder, "test")
            if damage:
                damage(folder, emitted)
            return verifier.check(folder, emitted)

    return verify
