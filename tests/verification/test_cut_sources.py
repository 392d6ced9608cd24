"""A framework cannot run an edited graph, so the import is checked as it was before."""

import torch

import irconv
from irconv.driver.load import Importer
from irconv.options import SourceOptions


def test_an_edited_source_is_imported_once(tmp_path, monkeypatch):
    def edit(graph):
        for constant in graph.tensors().values():
            if hasattr(constant, "values"):
                constant.values = constant.values * 2

    net, inputs, calls = torch.nn.Linear(3, 2).eval(), ["input:Nx3"], []
    kind = type(Importer(net, SourceOptions(inputs=inputs)).source)
    lower = kind.lower
    monkeypatch.setattr(kind, "lower", lambda self: calls.append(self) or lower(self))
    result = irconv.build(net, "onnx", tmp_path / "built", inputs=inputs, edit=edit).verification
    assert (result.status, len(calls)) == ("passed", 1)
    assert "The import was checked against torch before --edit." in result.notes
