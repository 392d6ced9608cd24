import inspect
from pathlib import Path

import pytest

import irconv
from irconv import batch
from irconv.batching import manifest

# As first documented. Every later irconv must read it the same way.
FIRST = """schema = 1

[defaults]
target = ["torch", "keras"]
output = "built/{stem}/{target}"
tolerance = 1e-4

[[build]]
source = "modèles/*.onnx"

[[build]]
source = "net.py:Net"
target = "onnx"
weights = "net.pt"
arguments = { width = 4 }
tolerance = 0.01
"""
ONE = '[[build]]\nsource = "net.onnx"\ntarget = "onnx"\n'


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_first_schema(encoding, newline, tmp_path):
    (tmp_path / "modèles").mkdir()
    for name in ("b[1].onnx", "a.v2.onnx", "._a.v2.onnx", "a.txt"):
        (tmp_path / "modèles" / name).touch()
    (tmp_path / "m.toml").write_text(FIRST, encoding, newline=newline)
    *many, last = (job.keywords for job in manifest.read(tmp_path / "m.toml"))
    assert many == [
        {"source": f"modèles/{s}.onnx", "target": t, "output": f"built/{s}/{t}", "tolerance": 1e-4}
        for s in ("a.v2", "b[1]")
        for t in ("torch", "keras")
    ]
    assert last == {
        "source": "net.py:Net",
        "target": "onnx",
        "output": "built/net/onnx",
        "weights": "net.pt",
        "arguments": {"width": 4},
        "tolerance": 0.01,
    }


def test_the_keys_are_the_keywords_of_build():
    assert set(manifest.KEYS) == set(inspect.signature(irconv.build).parameters)


@pytest.mark.parametrize(
    ("source", "stem"),
    [("a/b.keras", "b"), ("mine/saved_model.pb", "mine"), ("mine/", "mine"), ("a.b:make", "make")],
)
def test_the_default_output(source, stem, project):
    (job,) = manifest.read(project.write(f'source = "{source}"'))
    assert job.keywords["output"] == f"{stem}_onnx"


def test_a_tilde_is_the_home_folder(project):
    (job,) = manifest.read(project.write('output = "~/{stem}"'))
    assert job.keywords["output"] == str(Path.home() / "net")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", r"no \[\[build\]\]"),
        (ONE.replace("[[build]]", "[build]"), "double brackets"),
        (ONE.replace("build", "builds"), "Did you mean build"),
        (ONE.replace('"onnx"', "onnx"), "not TOML.*line 3"),
        (ONE.encode("utf-16"), "UTF-8"),
        ("schema = 2\nnew = 1\n" + ONE, "upgrade irconv"),
        ("verify = false\n" + ONE, r"verify belongs under \[defaults\]"),
        ("[defaults]\nio-layout = 'keep'\n" + ONE, r"\[defaults\]: .*Did you mean io_layout"),
        (ONE + ONE + "tolerence = 1", "build 2: .*'tolerence'. Did you mean tolerance"),
        (ONE + "trust = 'false'", "trust takes true or false"),
        (ONE + "tolerance = true", "tolerance takes a number"),
        (ONE + "tolerance = nan", "tolerance takes a number from 0 up"),
        (ONE + "io_layout = 'last'", "io_layout takes native or keep"),
        (ONE + "rename = { input.1 = 'x' }", "rename takes a table"),
        (ONE + "arguments = { day = 2020-01-01 }", "date"),
        (ONE + "output = '{name}'", r"but not \{name\}"),
        (ONE.replace('"onnx"', '"pytorch"'), "target takes .* not 'pytorch'"),
        (ONE.replace('"onnx"', "[]"), "no target"),
        (ONE.replace("net.onnx", "*.keras"), "nothing in .* matches"),
        (ONE + ONE + "output = 'x/../net_onnx/'", "output of build 1 .* also .* build 2"),
        (ONE + ONE + "output = 'link'", "output of build 1 .* also .* build 2"),
        (ONE + ONE + "output = 'net_onnx/inner'", "replaced by the output of build 1"),
        (ONE + ONE + "output = 'net_onnx.failed'", "folder for a failure of build 1"),
        (ONE + ONE.replace("net.", "net_onnx/model."), "source of build 2.*replaced"),
        (f"[defaults]\nhtml = 'page.html'\n{ONE}{ONE}output = 'b'", "html of build 1"),
        (ONE + "output = '.'", "would be replaced"),
    ],
)
def test_a_mistake_is_refused_before_any_work(text, cause, project):
    project.manifest.write_bytes(text if isinstance(text, bytes) else text.encode())
    (project.folder / "link").symlink_to("net_onnx")
    before = sorted(project.folder.iterdir())
    with pytest.raises(irconv.UsageError, match=cause):
        batch(project.manifest)
    assert sorted(project.folder.iterdir()) == before


@pytest.mark.parametrize("option", ["summary", "junit"])
@pytest.mark.parametrize("name", ["net.onnx", "models.toml", "wait.py", ".", "net_onnx/summary"])
def test_a_summary_replaces_no_other_file(option, name, project):
    project.write("")
    before = {path: path.read_bytes() for path in project.folder.iterdir()}
    with pytest.raises(irconv.UsageError):
        batch(project.manifest, **{option: project.folder / name})
    assert {path: path.read_bytes() for path in project.folder.iterdir()} == before
