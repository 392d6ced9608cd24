import hashlib
import json
import os
import shutil
import signal
from xml.etree import ElementTree

import onnx
import pytest
from onnx_sources import assert_same_numbers

import irconv
from irconv import batch
from irconv.batching import junit, manifest, running, summary
from irconv.batching.summary import BatchReport, BuildResult


def statuses(project):
    written = json.loads((project.folder / "models.summary.json").read_text())
    return written["status"], [build["status"] for build in written["builds"]]


def test_no_failure_stops_the_rest_and_only_those_run_again(project):
    project.write(
        'output = "crash"\nplugins = ["abort.py"]',
        'output = "killed"\nplugins = ["kill.py"]',
        'source = "late.onnx"',
        "verify = true",
    )
    command = project.start("--jobs", "2", "--json", "--junit", "results/junit.xml")
    printed, told = command.communicate()
    assert command.returncode == 70, told
    assert printed == (project.folder / "models.summary.json").read_text()
    crash, killed, missing, good = json.loads(printed)["builds"]
    assert [build["exit_code"] for build in (crash, killed, missing, good)] == [70, 5, 3, 0]
    assert "last words" in crash["message"] and "late.onnx" in missing["message"]
    assert "[4/4]" in told and "3 of 4 builds failed" in told and "Traceback" not in told
    report = json.loads((project.folder / "net_onnx/report.json").read_text())["verification"]
    assert (good["verification"], good["max_error"]) == ("passed", report["max_error"])
    source, built = (onnx.load(project.folder / x) for x in ("net.onnx", "net_onnx/model.onnx"))
    assert_same_numbers(source, built)

    (suite,) = ElementTree.parse("results/junit.xml").getroot()
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["4", "1", "2"]
    assert [[x.tag for x in case] for case in suite] == [["error"], ["error"], ["failure"], []]

    shutil.copy(project.folder / "net.onnx", project.folder / "late.onnx")
    before = (project.folder / "net_onnx").stat().st_ino
    again = batch(project.write("verify = true", 'source = "late.onnx"'), rerun_failed=True)
    assert [(x.status, x.reused) for x in again.builds] == [("built", True), ("built", False)]
    assert (project.folder / "net_onnx").stat().st_ino == before
    assert statuses(project) == ("built", ["built", "built"])


@pytest.mark.parametrize("change", [None, "source", "old source", "no source", "option", "output"])
def test_a_success_is_reused_only_while_it_holds(change, project):
    """With a plugin that ends the build at once, so that running it again shows as a failure."""
    (job,) = manifest.read(project.write('plugins = ["kill.py"]'))
    earlier = {"source": "net.onnx", "target": "onnx", "output": "net_onnx", "status": "built"}
    earlier |= {"fingerprint": job.fingerprint, "added later": 1}
    text = json.dumps({"schema": 1, "builds": [earlier]})
    (project.folder / "models.summary.json").write_text(text)
    (report := project.folder / "net_onnx/report.json").parent.mkdir()
    source = project.folder / "net.onnx"
    read = [{"name": source.name, "sha256": hashlib.sha256(source.read_bytes()).hexdigest()}]
    report.write_text(json.dumps({"target": "onnx", "files": {"model.onnx": ""}, "sources": read}))
    if change != "output":
        report.with_name("model.onnx").touch()
    if change == "old source":
        source.write_text("another model")
        os.utime(source, (0, 0))
    if change == "no source":
        source.unlink()
    if change == "source":
        os.utime(source, (0, report.stat().st_mtime + 1))
    if change == "option":
        project.write('plugins = ["kill.py"]\ntrainable = true')
    (build,) = batch(project.manifest, rerun_failed=True, check=False).builds
    assert (build.status, build.reused) == (("failed", False) if change else ("built", True))


def test_python_raises_what_the_exit_code_stands_for(project):
    with pytest.raises(irconv.UsageError, match=r"1 of 1 builds failed(.|\n)*no file none\.npz"):
        batch(project.write('verify = true\ndata = "none.npz"'))
    with pytest.raises(RuntimeError, match="died"):
        batch(project.write('plugins = ["abort.py"]'))


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_signal_leaves_nothing_running(number, code, project):
    project.write('plugins = ["wait.py"]', 'output = "second"')
    command = project.start("--junit", "junit.xml")
    _, build, child = project.waiting()
    os.killpg(command.pid, number)
    told = command.communicate()[1]
    assert command.returncode == code and "Traceback" not in told
    if number != signal.SIGKILL:  # the command has waited for it
        with pytest.raises(ProcessLookupError):
            os.kill(build, 0)
    project.see_end(build, child)
    assert (project.folder / "cleared up").exists()
    assert statuses(project) == ("pending", ["pending", "pending"])
    assert ElementTree.parse("junit.xml").getroot()[0].get("errors") == "2"


def test_a_mismatch_raises_with_the_report(tmp_path):
    names = dict.fromkeys(("source", "target", "output", "fingerprint"), "x")
    report = BatchReport([BuildResult(**names, status="failed", exit_code=1)], tmp_path)
    with pytest.raises(irconv.VerificationError) as caught:
        running.require_success(report)
    assert caught.value.report is report


def test_junit_takes_any_text():
    names = {"source": "<a>&\udcff", "target": "onnx", "output": "é", "fingerprint": ""}
    build = BuildResult(**names, status="failed", exit_code=3, message="\x1b[0m]]>\0\nnext")
    ((case,),) = ElementTree.fromstring(junit.document([build], "models").encode())
    assert case.get("name") == r"<a>&\udcff to onnx in é"
    assert case[0].text == "\\x1b[0m]]>\\x00\nnext"


def test_a_later_summary_is_not_misread(tmp_path):
    (tmp_path / "later.json").write_text('{"schema": 2, "builds": []}')
    with pytest.raises(irconv.UsageError, match="Upgrade"):
        summary.read(tmp_path / "later.json")
