"""A fault is planted by building from an altered copy of the text that the reference is made of."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest
from helpers import parse

from irconv import backends
from irconv.passes import manager
from irconv.passes.enter.lift import lift
from irconv.passes.enter.tidy import tidy
from irconv.verification import Settings, Verifier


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
            return verifier.check_files(folder, emitted)

    return verify
