"""The model files that a user ships hold no path, no source line and no secret."""

import sys
import zipfile
from pathlib import Path

import onnx
import pytest
from helpers import build, parse

import irconv


def contents(path):
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@pytest.mark.parametrize(
    "target", ["onnx", "torch", "torchscript", "keras", "tf", "savedmodel", "tflite"]
)
def test_an_exporters_notes_and_this_machines_paths_stay_behind(target, tmp_path):
    model = parse("(float[N,4] x) => (y) <float[4,4] w> { h = MatMul(x, w)  y = Relu(h) }")
    graph, trace = model.graph, f'File "{tmp_path}/net.py", line 3\n  x  # a private remark'
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.doc_string = trace
        part.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
    model.doc_string = f"trained on {tmp_path}/data.yaml"
    kept = {"labels": "cat dog", "eos_token": "</s>", "tokens": "a b"}
    onnx.helper.set_model_props(model, {**kept, "hf_token": "made_up", "data": f"{tmp_path}/a.csv"})
    onnx.save(model, tmp_path / "source.onnx")

    built = build(tmp_path / "source.onnx", target, tmp_path, assume=["N < 9"])
    private = ["private remark", "made_up", tmp_path, sys.prefix, Path(irconv.__file__).parent]
    for path in filter(Path.is_file, built.folder.rglob("*")):
        assert not [text for text in private if str(text).encode() in contents(path)], path
    if target == "onnx":
        written = onnx.load(built.folder / "model.onnx")
        assert kept.items() <= {item.key: item.value for item in written.metadata_props}.items()
        assert written.doc_string == "trained on data.yaml"
