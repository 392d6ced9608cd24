"""`inspect` and `diff` take a built folder, and dumps show which passes changed nothing."""

import onnx
import pytest
from onnx_sources import CNN, model_of
from typer.testing import CliRunner

import irconv
from irconv.cli.commands import app


@pytest.mark.parametrize(
    "target", ["onnx", "torch", "keras", "tf", "torchscript", "savedmodel", "tflite"]
)
def test_inspect_reads_a_built_folder(target, tmp_path):
    built = irconv.build(model_of(CNN), target, tmp_path, verify=False)
    before = sorted(tmp_path.rglob("*"))
    found = irconv.inspect(tmp_path)
    assert found.operators["Conv"] == 1 and found.parameters >= 4 * 27 + 20
    assert found.inputs[0].shape[1:] == built.inputs[0].shape[1:]
    assert sorted(tmp_path.rglob("*")) == before


def test_diff_shows_an_edit_of_the_generated_source(tmp_path):
    for name in "ab":
        irconv.build(model_of(CNN), "torch", tmp_path / name, verify=False)
    assert irconv.diff(tmp_path / "a", tmp_path / "b").same
    code = tmp_path / "b/model.py"
    code.write_text(code.read_text().replace("F.relu(", "F.elu("))
    found = irconv.diff(tmp_path / "a", tmp_path / "b")
    assert "Relu" in [item.operator for item in (*found.changed, *found.removed)]


def test_a_folder_of_weights_is_refused(tmp_path):
    irconv.build(model_of(CNN), "npy", tmp_path)
    with pytest.raises(irconv.SourceError, match="npy build"):
        irconv.inspect(tmp_path)


def test_a_dump_says_that_its_pass_changed_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model_of(CNN), "net.onnx")
    command = ["build", "net.onnx", "-t", "keras", "--no-verify", "--dump-passes", "dumps"]
    for _ in range(2):  # the second run must know the first one's dumps
        done = CliRunner().invoke(app, command)
        assert done.exit_code == 0, done.stderr
    dumps = sorted((tmp_path / "dumps").glob("*.txt"))
    graphs = [[x for x in path.read_text().splitlines() if x[0] != "#"] for path in dumps]
    for path, before, after in zip(dumps[1:], graphs, graphs[1:], strict=False):
        is_marked = path.read_text().startswith(f"# {path.stem[3:]} changed nothing")
        assert is_marked == (before == after) == (path.stem in done.stdout), path.name
