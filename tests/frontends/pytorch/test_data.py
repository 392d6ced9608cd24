"""`--data` gives a PyTorch model its shapes, its dtypes and values that run."""

import json

import helpers
import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

import irconv
from irconv.driver.load import Importer
from irconv.options import CheckOptions

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 2)

    def forward(self, ids, extra):
        return self.embed(ids) * extra["gains"][0]


class Remainder(nn.Module):
    def forward(self, x, divisors):
        return x % divisors  # made-up integers are 0


def entered(source, **options):
    return Importer(source, CheckOptions.of(options)).enter()


def ports(model):
    return [(x.name, x.dtype.numpy().name, *map(str, x.shape)) for x in model.graph.inputs]


def test_a_mapping_gives_the_ports_and_stays_private(tmp_path):
    gains = np.full((1, 3, 2), 0.123456789)
    data = {"extra": {"gains": [gains]}, "ids": torch.tensor([[1, 8, 3]], dtype=torch.int32)}
    report = irconv.build(source := Tagger(), target="onnx", output=tmp_path / "built", data=data)
    assert [(x.source_name, x.dtype, x.shape) for x in report.inputs] == [
        ("ids", "int32", (1, 3)),
        ("extra.gains.0", "float32", (1, 3, 2)),
    ]
    assert (report.verification.data, report.verification.framework) == ("given", "torch")
    for path in report.folder.glob("*.json"):
        assert "0.12345" not in path.read_text()
    assert (
        json.loads((report.folder / "report.json").read_text())["options"]["data"] == "<withheld>"
    )
    assert irconv.verify(source, report.folder).status == "passed"  # the folder has the shapes


def test_data_completes_what_input_leaves_out(tmp_path):
    np.savez(path := tmp_path / "data.npz", tokens=[[1, 8, 3]], **{"extra.gains.0": np.ones(2)})
    model = entered(
        Tagger(), data=path, inputs=["ids:NxL", "extra.gains.0"], rename={"ids": "tokens"}
    )
    assert ports(model) == [("ids", "int64", "N", "L"), ("extra.gains.0", "float32", "2")]


def test_real_values_stand_in_where_made_up_ones_do_not_run():
    inputs = ["x:NxL:int64", "divisors:NxL:int64"]
    with pytest.raises(irconv.UsageError, match="--data"):
        entered(Remainder(), inputs=inputs)
    model = entered(Remainder(), inputs=inputs, data={"x": [[7, 9, 4]], "divisors": [[2, 5, 3]]})
    x, divisors = np.arange(10).reshape(5, 2), np.arange(1, 11).reshape(5, 2)[::-1].copy()
    (got,) = helpers.run(ir.to_proto(model), {"x": x, "divisors": divisors})
    np.testing.assert_array_equal(got, x % divisors)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"ids": [[1]], "labels": [0]}, r"'labels', which forward\(ids, extra\) does not take"),
        ({"ids": [[1]]}, "--input extra"),
        ({"ids": object()}, "'ids' is a object, not an array"),
        (np.ones(3), "a mapping from the inputs' names"),
    ],
)
def test_data_that_does_not_fit_is_refused(data, cause):
    with pytest.raises(irconv.UsageError, match=cause):
        entered(Tagger(), data=data)
