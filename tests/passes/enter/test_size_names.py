"""The symbols of PyTorch's exporter, such as `s77`, are shown under readable names."""

import json
import re

import onnx
import pytest
import torch

import irconv

SYMBOL = re.compile(r"(?<![a-z0-9])[su]\d+\b")


class Net(torch.nn.Module):
    def forward(self, x):
        return x.relu(), torch.cat([x, x], 1), torch.nonzero(x > 0)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, auto = tmp_path_factory.mktemp("exports"), torch.export.Dim.AUTO
    example = (torch.ones(2, 3, 4),)
    program = torch.export.export(Net(), example, dynamic_shapes=[dict.fromkeys(range(3), auto)])
    torch.export.save(program, folder / "net.pt2")
    sizes = [{0: auto, 1: auto, 2: "width"}]
    torch.onnx.export(Net().eval(), example, folder / "net.onnx", dynamic_shapes=sizes)
    return folder


@pytest.mark.parametrize(("name", "last"), [("net.onnx", "width"), ("net.pt2", "d2")])
def test_symbols_get_readable_names(files, name, last, tmp_path):
    options = {"trust": True, "assume": ["N <= 8", "d1 > 1"]}
    report = irconv.build(files / name, target="torch", output=tmp_path, verify=False, **options)
    assert report.inputs[0].shape == report.outputs[0].shape == ("N", "d1", last)
    stored = json.loads((tmp_path / "report.json").read_text())
    assert "N <= 8" in stored["conditions"]
    inspected = irconv.inspect(files / name, inputs=["x:Nx5xW"], **{**options, "assume": ["N > 1"]})
    assert inspected.inputs[0].shape == ("N", 5, "W")
    for shown in (stored["outputs"], (tmp_path / "model.py").read_text(), inspected.outputs):
        assert not SYMBOL.search(str(shown))


def relu_model(shape, producer):
    text = f"<ir_version: 10, opset_import: ['': 18]> g (float{shape} x) => (float{shape} y)"
    model = onnx.parser.parse_model(text.replace("'", '"') + " { y = Relu(x) }")
    model.producer_name = producer
    return model


@pytest.mark.parametrize(
    ("shape", "producer", "expected"),
    [
        ("[s77, s1]", "pytorch", ("N", "s1")),
        ("[s77, N]", "pytorch", ("N_2", "N")),
        ("[s77, s53]", "by hand", ("s77", "s53")),
    ],
)
def test_an_authors_name_stays(shape, producer, expected):
    assert irconv.inspect(relu_model(shape, producer)).inputs[0].shape == expected


def test_a_folder_that_has_the_symbols_still_verifies(tmp_path):
    irconv.build(relu_model("[s77, 3]", "by hand"), target="onnx", output=tmp_path, verify=False)
    assert "s77" in (tmp_path / "report.json").read_text()
    assert irconv.verify(relu_model("[s77, 3]", "pytorch"), tmp_path).status == "passed"
