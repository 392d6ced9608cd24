"""An output keeps the mode of what it replaces, and replaces only its own kind unless forced."""

import os
import shutil
from pathlib import Path

import onnx
import pytest
import torch
from helpers import parse

import irconv

DENSE = parse("(float[2,4] x) => (y) <float[4,3] w> { y = MatMul(x, w) }")
ODD = parse("(float[2] x) => (y) { r = Relu(x)  y = acme.Odd(r) }")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return Path(path).stat().st_mode & 0o7777


def build(**options):
    return irconv.build(DENSE, "onnx", "built", verify=False, **options)


def batch(**options):
    Path("models.toml").write_text('[[build]]\nsource = "absent.onnx"\ntarget = "onnx"')
    irconv.batch("models.toml", check=False, **options)


def transfer(path, **options):
    into = torch.nn.Linear(4, 3, bias=False)
    irconv.transfer(DENSE, into=into, output=path, **options)


WRITERS = {
    "page.html": lambda path, **options: build(html=path, **options),
    "small.onnx": lambda path, **options: irconv.reduce(ODD, "torch", path, **options),
    "summary.json": lambda path, **options: batch(summary=path, **options),
    "junit.xml": lambda path, **options: batch(junit=path, **options),
    "state.pt": transfer,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_of_another_kind_needs_force_and_keeps_its_mode(name):
    path, own = Path(name), "<!DOCTYPE html>\n<p>mine"
    path.write_text(own)
    path.chmod(0o640)
    with pytest.raises(irconv.UsageError, match="--force"):
        WRITERS[name](path)
    assert path.read_text() == own
    WRITERS[name](path, force=True)
    first = path.stat().st_ino
    assert path.read_bytes() != own.encode()
    WRITERS[name](path)
    assert path.stat().st_ino != first or name.endswith(("json", "xml"))  # those are written twice
    assert mode(path) == 0o640


def test_a_transfer_spares_a_training_checkpoint():
    torch.save({"model": torch.nn.Linear(4, 3).state_dict(), "epoch": 7}, "state.pt")
    with pytest.raises(irconv.UsageError, match="no plain state dict"):
        transfer("state.pt")
    assert torch.load("state.pt")["epoch"] == 7


def test_not_even_force_puts_a_page_over_the_source():
    onnx.save(DENSE, "net.onnx")
    with pytest.raises(irconv.UsageError, match="being read"):
        irconv.build("net.onnx", "onnx", html="net.onnx", force=True)
    assert onnx.load("net.onnx") == DENSE


def test_a_folder_and_its_files_keep_their_modes():
    build()
    assert (mode("built"), mode("built/model.onnx")) == (0o755, 0o644)
    Path("built").chmod(0o2750)
    Path("built/model.onnx").chmod(0o600)
    build()
    assert [mode(f"built/{x}") for x in ("", "model.onnx", "report.json")] == [0o2750, 0o600, 0o644]


def test_a_failed_build_is_as_private_as_its_folder():
    Path("built").mkdir(0o700)
    all_nan = parse("(float[2] x) => (y) { a = Exp(x)  b = Neg(a)  y = Sqrt(b) }")
    with pytest.raises(irconv.VerificationError):
        irconv.build(all_nan, "onnx", "built")
    assert mode("built.failed") == 0o700


def test_dumps_remove_only_dumps():
    build(dump_passes="dumps")
    first = set(Path("dumps").iterdir())
    for ending in ("txt", "onnx"):
        shutil.copy(f"dumps/00-input.{ending}", f"dumps/01-good.{ending}")
    for name in ("2024-input.txt", "99-clean-up.txt", "98-layout.onnx"):
        Path("dumps", name).write_text("mine")
    own = {path: path.read_bytes() for path in set(Path("dumps").iterdir()) - first}
    Path("dumps/00-input.onnx").chmod(0o600)

    report = build(dump_passes="dumps", passes=["clean-up"])
    assert {path: path.read_bytes() for path in own} == own
    dumps = set(Path("dumps").iterdir()) - own.keys()
    assert len(dumps) == 2 * (1 + len(report.passes)) < len(first)
    assert mode("dumps/00-input.onnx") == 0o600


def test_a_dump_does_not_replace_a_model_of_its_name():
    Path("dumps").mkdir()
    onnx.save(ODD, "dumps/00-input.onnx")
    with pytest.raises(irconv.UsageError, match="no dump"):
        build(dump_passes="dumps")
    assert onnx.load("dumps/00-input.onnx") == ODD
