"""`irconv.build`: its report, its output folder and its dumps."""

import hashlib
import json

import onnx
import pytest
from onnx_sources import CNN, assert_same_numbers, model_of

import irconv

NAN = "(float[2] x) => (y) { a = Exp(x)  b = Neg(a)  y = Sqrt(b) }"
UNKNOWN = "(float[2] x) => (y) { a = own.First(x)  y = own.Second(a) }"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(text=CNN, output="out", verify=False, **options):
    return irconv.build(model_of(text), "onnx", output, verify=verify, **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_report_is_what_was_written(tmp_path):
    onnx.save(model_of(CNN), "net.onnx")
    report = irconv.build("net.onnx", target="onnx", rename={"x": "image"})
    folder = tmp_path / "net_onnx"
    written = json.loads((folder / "report.json").read_text())
    assert written == report.to_json()
    assert written["inputs"] == [
        {
            "name": "image",
            "source_name": "x",
            "dtype": "float32",
            "shape": ["N", 3, 8, 8],
            "perm": None,
        }
    ]
    assert written["verification"]["status"] == "passed"
    assert written["passes"][0]["nodes_before"] == 5
    assert written["files"] == {
        name: hashlib.sha256((folder / name).read_bytes()).hexdigest()
        for name in ("model.onnx", "provenance.json")
    }
    provenance = json.loads((folder / "provenance.json").read_text())
    assert provenance["weights"]["w"]["name"] == "w"
    assert "r" in provenance["tensors"]


def test_verifying_and_dumping_do_not_change_the_files():
    assert build().files == build(verify=True, dump_passes="dumps").files


@pytest.mark.parametrize("name", ["model.onnx", "report.json", "notes.txt", "more/notes.txt"])
def test_a_users_file_needs_force(name, tmp_path):
    build()
    path = tmp_path / "out" / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(path.read_bytes().replace(b"onnx", b"mine") + b" " if path.exists() else b"")
    before = contents(tmp_path)
    with pytest.raises(irconv.UsageError, match=f"(?s){name}.*--force"):
        build()
    assert contents(tmp_path) == before
    build(force=True)
    assert len(contents(tmp_path)) == 3


def test_an_earlier_build_is_replaced_caches_and_all(tmp_path):
    build(NAN)
    (tmp_path / "out/__pycache__").mkdir()
    (tmp_path / "out/__pycache__/model.pyc").touch()
    build()
    assert len(contents(tmp_path)) == 3
    assert_same_numbers(model_of(CNN), onnx.load("out/model.onnx"))


def test_a_linked_folder_stays_linked(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "out").symlink_to("disk")
    build()
    assert (tmp_path / "out").is_symlink()
    assert (tmp_path / "disk/model.onnx").exists()


def test_not_even_force_replaces_what_the_build_needs(tmp_path):
    build()
    with pytest.raises(irconv.UsageError, match="holds the source"):
        irconv.build("out/model.onnx", "onnx", "out", force=True)
    with pytest.raises(irconv.UsageError, match="holds the working directory"):
        build(output=".", force=True)
    with pytest.raises(irconv.UsageError, match="holds the dumps"):
        build(dump_passes="out/dumps", force=True)
    with pytest.raises(irconv.UsageError, match="is a file"):
        build(output="out/model.onnx", force=True)


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(irconv.SetupError, match="file"):
        build(output="file/deeper/out")


def test_a_refusal_lists_every_operator_and_leaves_nothing(tmp_path):
    with pytest.raises(irconv.UnsupportedError, match=r"(?s)First.*Second"):
        build(UNKNOWN, output="a/b/out", verify=True)
    assert not list(tmp_path.iterdir())


def test_a_failed_build_is_set_aside_but_not_over_a_users_files(tmp_path):
    build()
    before = contents(tmp_path / "out")
    with pytest.raises(irconv.VerificationError, match=r"kept in out\.failed"):
        build(NAN, verify=True)
    report = json.loads((tmp_path / "out.failed/report.json").read_text())
    assert report["verification"]["status"] == "inconclusive"
    (tmp_path / "out.failed/notes.txt").touch()
    with pytest.raises(irconv.VerificationError, match="not kept"):
        build(NAN, verify=True)
    assert (tmp_path / "out.failed/notes.txt").exists()
    assert contents(tmp_path / "out") == before


def test_dumps_run_and_replace_only_earlier_dumps(tmp_path):
    folder = tmp_path / "dumps"
    report = build(dump_passes=folder)
    dumps = sorted(folder.glob("*.onnx"))
    assert [path.stem[3:] for path in dumps] == ["input", *(item.name for item in report.passes)]
    for path in dumps:
        assert_same_numbers(model_of(CNN), onnx.load(path))
    line = "c: float32[N, 4, 6, 6] = Conv(x, w: float32[4, 3, 3, 3])  # from Conv 'c'"
    assert line in (folder / "00-input.txt").read_text().splitlines()

    (folder / "01-notes.txt").touch()
    build(dump_passes=folder, passes=["clean-up"])
    stems = {path.stem for path in folder.iterdir()}
    assert stems == {"00-input", "01-clean-up", "01-notes", "02-legalise"}
    with pytest.raises(irconv.UsageError, match="source is a dump"):
        irconv.build(folder / "00-input.onnx", "onnx", "out", dump_passes=folder, verify=False)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": "caffe"}, "--target takes"),
        ({"io_layout": "nhwc"}, "native or keep"),
        ({"device": "tpu"}, "--device"),
        ({"tolerance": float("nan")}, "--tolerance"),
        ({"timeout": 0}, "--timeout"),
        ({"data": "absent.npz"}, "absent.npz"),
        ({"skip_passes": ["cleanup"]}, "clean-up"),
        ({"source": 3}, "not int"),
    ],
)
def test_wrong_options(options, words):
    with pytest.raises(irconv.UsageError, match=words):
        irconv.build(**{"source": model_of(CNN), "target": "onnx"} | options)
