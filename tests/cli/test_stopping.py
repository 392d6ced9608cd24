"""A command that is stopped, or that runs out of room, loses nothing and leaves nothing."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx
import psutil
import pytest
from helpers import parse

import irconv

IRCONV = str(Path(sys.executable).with_name("irconv"))
WAIT = "import pathlib, time\npathlib.Path('started').touch()\ntime.sleep(600)\n"


@pytest.fixture(autouse=True)
def _beside_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(dense(2), "net.onnx")


def dense(width):
    return parse(f"(float[N,64] x) => (y) <float[64,{width}] w> {{ y = MatMul(x, w) }}")


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def stopped(number, *words):
    """Signal the command alone once the file `started` exists, and see its descendants end."""
    Path("tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(Path("tmp").resolve())}
    with subprocess.Popen(
        [IRCONV, *words], stderr=subprocess.PIPE, text=True, env=environment
    ) as job:
        while not Path("started").exists():
            assert job.poll() is None, job.stderr.read()
            time.sleep(0.02)
        family = psutil.Process(job.pid).children(recursive=True)
        job.send_signal(number)
        said = job.communicate()[1]
    deadline = time.monotonic() + 60
    while any(map(is_running, family)) and time.monotonic() < deadline:
        time.sleep(0.02)
    left = list(filter(is_running, family))
    for process in left:
        process.kill()
    assert not left
    return job.returncode, said


@pytest.mark.parametrize(
    "code",
    [WAIT, f"try: exec({WAIT!r})\nexcept BaseException: raise ImportError('no')"],
    ids=["plain", "masked"],
)
def test_sigterm_in_a_users_code_is_no_error_of_that_code(code):
    Path("slow.py").write_text(code)
    ended = stopped(signal.SIGTERM, "build", "net.onnx", "-t", "onnx", "--plugin", "slow.py")
    assert ended == (143, "Interrupted.\n")


@pytest.mark.skipif(not os.environ.get("IRCONV_MXNET_PYTHON"), reason="it needs MXNet")
def test_mxnet_ends_with_the_command():
    irconv.build("net.onnx", "gluon", "built", verify=False)
    with Path("built/model.py").open("a") as file:
        file.write(WAIT)
    code, _ = stopped(signal.SIGINT, "verify", "net.onnx", "built")
    assert code == 130 and not list(Path("tmp").iterdir())


@contextlib.contextmanager
def files_up_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "target",
    ["onnx", "torch", "keras", "tf", "savedmodel", "tflite", "torchscript", "npy", "gluon"],
)
def test_without_room_the_earlier_build_stays(target):
    irconv.build("net.onnx", "onnx", "built", verify=False)
    before, model = contents(), dense(4096)
    room = 2**20 + 1000 if target == "torchscript" else 2**19  # past its own scratch weights
    with files_up_to(room), pytest.raises(irconv.SetupError, match="space"):
        irconv.build(model, target, "built", verify=False)
    assert contents() == before


def test_without_room_no_half_of_a_dump_or_a_page_is_left():
    Path("page.html").write_text("earlier")
    model = dense(4096)
    with files_up_to(2**19), pytest.raises(irconv.SetupError, match="--dump-passes dumps"):
        irconv.build(model, "onnx", "built", verify=False, dump_passes="dumps")
    with files_up_to(4000), pytest.raises(irconv.SetupError, match="--html page"):
        irconv.build("net.onnx", "onnx", "built", verify=False, html="page.html", force=True)
    assert set(map(str, contents())) == {"net.onnx", "dumps", "page.html"}
    assert Path("page.html").read_text() == "earlier"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs /dev/full")
def test_no_room_for_standard_output():
    with Path("/dev/full").open("w") as full:
        command = [IRCONV, "passes", "--json"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, done.stderr) == (5, "error: No space left on device.\n")
