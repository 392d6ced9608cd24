"""What a user passes on holds no secret, no path and no line of their source."""

import json
import sys
import zipfile
from pathlib import Path

import onnx
import pytest
import torch
from helpers import parse

import irconv
from irconv.core.host import privacy

NET = """
import torch

class Net(torch.nn.Linear):
    def __init__(self, **settings):
        super().__init__(4, 4)

    def forward(self, x):
        return super().forward(x).relu()  # a private remark
"""
SCALED = "(float[2] x, float rate) => (y) { y = Mul(x, rate) }"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_clean(folder):
    private = ["private remark", "made_up", str(Path.cwd()), sys.prefix]
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    assert paths
    for path in paths:
        content = path.read_bytes()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                content = b"".join(map(archive.read, archive.namelist()))
        assert not [text for text in private if text.encode() in content], path


@pytest.mark.parametrize(
    "name", ["token", "hf_token", "apiKey", "AWS_SECRET_ACCESS_KEY", "use_auth_token", "password"]
)
def test_these_names_mark_a_secret(name):
    assert privacy.withhold({"outer": {name: "text"}}) == {"outer": {name: privacy.WITHHELD}}


def test_the_settings_of_a_model_are_no_secrets():
    settings = {"num_tokens": 77, "pad_token_id": 0, "key_dim": 64, "class_token": True}
    settings |= {"tokenizer": "bert", "author": "me", "token": None, "sizes": [1, 2]}
    assert privacy.withhold(settings) == settings


def test_a_message_loses_secrets_paths_and_source_lines_but_keeps_tensor_names():
    message = (
        f'At /layer1/conv/Conv with hunter22:\n  File "{Path.cwd()}/code/net.py", line 3, in f\n'
        "    return x  # a private remark\nNo https://me:pw@example.com/w?sig=abc&part=1"
    )
    assert privacy.Scrubber(["hunter22"])(message) == (
        'At /layer1/conv/Conv with <withheld>:\n  File "net.py", line 3, in f\n'
        "No https://<withheld>@example.com/w?sig=<withheld>&part=1"
    )


def test_a_build_its_page_and_its_dumps_are_clean():
    here = Path.cwd()
    (here / "net.py").write_text(NET)
    torch.save(torch.nn.Linear(4, 4).state_dict(), "state.pt")
    arguments = {"token": "made_up_1", "options": {"headers": [("Authorization", "made_up_2")]}}
    arguments |= {"cache": str(here / "cache"), "flags": f"-k made_up_1 -c {here}/a.cfg", "n": 3}
    report = irconv.build(
        f"{here}/net.py:Net",
        "onnx",
        here / "out/built",
        inputs=["x:Nx4"],
        weights=here / "state.pt",
        arguments=arguments,
        html=here / "out/page.html",
        dump_passes=here / "out/dumps",
        verify=False,
    )
    assert_clean("out")
    assert report.options["arguments"] == {
        "token": "<withheld>",
        "options": {"headers": [["Authorization", "<withheld>"]]},
        "cache": "cache",
        "flags": "-k <withheld> -c a.cfg",
        "n": 3,
    }


def test_an_exporters_stack_traces_reach_no_dump_and_no_reduced_model():
    model = parse("(float[2] x) => (y) { r = Relu(x)  y = acme.Odd(r) }")
    for node in model.graph.node:
        node.doc_string = trace = f'File "{Path.cwd()}/net.py", line 3\n  x  # a private remark'
        node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
    irconv.reduce(model, "torch", "out/small.onnx", verify=False)
    with pytest.raises(irconv.UnsupportedError):
        irconv.build(model, "torch", dump_passes="out/dumps", verify=False)
    assert_clean("out")


def test_a_secret_that_is_fixed_must_be_given_again_to_verify():
    model = parse(SCALED.replace("rate", "secret"))
    irconv.build(model, "onnx", "built", fix={"secret": 1234.5}, verify=False)
    assert not [path for path in Path("built").glob("*.json") if "1234.5" in path.read_text()]
    with pytest.raises(irconv.UsageError, match="--fix secret"):
        irconv.verify(model, "built")
    assert irconv.verify(model, "built", fix={"secret": 1234.5}).status == "passed"


def test_the_summaries_of_a_batch_are_clean_and_notice_a_new_secret():
    here = Path.cwd()
    onnx.save(parse(SCALED.replace("rate", "secret")), "net.onnx")
    Path("fail.py").write_text("def register(plugin): raise KeyError(__file__, 'made_up_1')")
    good = f'[[build]]\nsource = "{here}/net.onnx"\ntarget = "onnx"\nverify = false\n'
    bad = 'output = "bad"\nplugins = ["fail.py"]\narguments = { token = "made_up_1" }'
    Path("models.toml").write_text(f"{good}fix = {{ secret = 1.5 }}\n{good}{bad}")
    files = {"summary": "out/summary.json", "junit": "out/junit.xml"}
    built, failed = irconv.batch("models.toml", check=False, **files).builds
    assert (built.status, built.source) == ("built", "net.onnx")
    assert "KeyError" in failed.message and "made_up_1" in failed.details
    assert_clean("out")

    for secret, is_reused in ((1.5, True), (2.5, False)):
        Path("models.toml").write_text(f"{good}fix = {{ secret = {secret} }}")
        irconv.batch("models.toml", rerun_failed=True, **files)
        assert json.loads(Path(files["summary"]).read_text())["builds"][0]["reused"] == is_reused
