"""The reference, the devices and the child processes."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx_ir as ir
import pytest

from irconv import backends
from irconv.core.errors import SetupError
from irconv.core.onnx_io import runtime
from irconv.verification import Settings, Verifier, pool, workers

PLAIN = "(float[2,3] x) => (float[2,3] y) { a = Neg(x)  y = Softmax(a) }"
LOOP = """(float[2] x) => (float[2] y) <bool go = {1}, int64 trips = {3}> { y = Loop(trips, go, x) <
    body = g (int64 i, bool c, float[2] a) => (bool d, float[2] b) { d = Identity(c)  b = Sin(a) }
    > }"""
ENDLESS = "Loop(trips,", 'Loop("",'
HAS_CUDA = runtime.CUDA in runtime.onnxruntime.get_available_providers()


def test_the_model_is_left_as_it_was(tidied):
    model = tidied(PLAIN.replace("{", "<float[30,400] w> {", 1), opset=29)
    before = ir.to_proto(model).SerializeToString()
    with Verifier(backends.target("onnx"), Settings()) as verifier:
        verifier.set_reference(model)
    assert ir.to_proto(model).SerializeToString() == before


def test_an_opset_too_new_for_onnxruntime_is_restated(verify):
    result = verify(PLAIN, opset=29)
    assert (result.status, result.reference) == ("passed", "onnxruntime")


def test_onnx_stands_in_where_onnxruntime_lacks_a_kernel(verify):
    text = "(int16[5] x) => (int16[5] y) { y = Relu(x) }"
    result = verify(text, target="torch")
    assert (result.status, result.reference) == ("passed", "onnx.reference")
    assert verify(text, ("Relu", "Abs"), target="torch").status == "failed"
    assert verify(text).status == "inconclusive"


def test_onnx_does_not_stand_in_for_what_it_gets_wrong(verify):
    text = "(double[2,3,4] x) => (double[2,3,4] y) { a = Softsign(x)  y = Softmax(a) }"
    result = verify(text, opset=11)
    assert result.status == "inconclusive"
    assert "Softmax before opset 13" in result.message


def test_a_source_that_cannot_load_is_reported_only_by_the_check(verify):
    result = verify(PLAIN.replace("Neg", "acme.Neg"), ("acme.Neg", "Neg"))
    assert result.status == "inconclusive"
    assert "acme" in result.message


def test_files_that_do_not_load_fail(verify):
    result = verify(PLAIN, damage=lambda folder, _: (folder / "model.onnx").write_text("?"))
    assert result.status == "failed"
    assert "cannot be loaded" in result.message


def test_a_run_that_does_not_end_is_given_up(verify):
    built, source = verify(LOOP, ENDLESS, timeout=2), verify(LOOP.replace(*ENDLESS), timeout=2)
    assert (built.status, source.status) == ("failed", "inconclusive")
    assert "--timeout" in built.message and "--timeout" in source.message


def test_children_are_silent_and_their_death_is_a_result(verify, capfd):
    def appending(code):
        def damage(folder, emitted):
            with (folder / "model.py").open("a") as file:
                file.write(f"\nimport os, sys\n{code}\n")

        return damage

    noisy = appending("print('out', flush=True); print('err', file=sys.stderr)")
    assert verify(PLAIN, target="torch", damage=noisy).status == "passed"
    result = verify(PLAIN, target="torch", damage=appending("os.kill(os.getpid(), 9)"))
    assert result.status == "failed"
    assert "died" in result.message
    assert capfd.readouterr() == ("", "")


def test_a_child_that_died_is_replaced():
    worker = workers.Worker(workers.Profile(()))
    worker._process.kill()
    worker._process.wait()
    assert worker.ask("unload", seconds=60) is None
    worker.close()
    assert not worker.is_alive


def test_an_idle_child_is_reused():
    profile = workers.Profile(("json",))
    with pool.sharing_workers():
        pool.release(first := pool.acquire(profile))
        assert pool.acquire(profile) is first
        pool.release(first)
    assert not first.is_alive


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_busy_child_ends_when_its_parent_is_killed(parse, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(parse(LOOP.replace(*ENDLESS)).SerializeToString())
    program = f"""if True:
        import os, pathlib, threading, numpy
        from irconv.verification import workers
        worker = workers.Worker(workers.Profile(()))
        path = pathlib.Path({str(path)!r})
        worker.ask("load_onnxruntime", path, path.parent, ["y"], {runtime.CPU!r}, seconds=600)
        print(worker._process.pid, flush=True)
        threading.Timer(0.5, os.kill, (os.getpid(), 9)).start()
        worker.ask("run", dict(x=numpy.ones(2, "float32")), seconds=600)
    """
    parent = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert parent.returncode == -signal.SIGKILL, parent.stderr
    for _ in range(600):
        if not is_running(child := int(parent.stdout)):
            return
        time.sleep(0.1)
    os.kill(child, signal.SIGKILL)
    pytest.fail("the child outlived its parent")


@pytest.mark.skipif(HAS_CUDA, reason="onnxruntime-gpu is installed")
def test_cuda_without_its_provider_is_refused_on_entry():
    verifier = Verifier(backends.target("onnx"), Settings(device="cuda"))
    with pytest.raises(SetupError, match="CUDA"), verifier:
        pytest.fail("it was entered")


@pytest.mark.gpu
@pytest.mark.skipif(not (HAS_CUDA and shutil.which("nvidia-smi")), reason="needs a GPU")
@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_the_reference_runs_on_cuda_without_tf32(verify, device):
    text = "(float[256,512] x) => (float[256,512] y) <float[512,512] w> { y = MatMul(x, w) }"
    result = verify(text, device=device, tolerance=2e-5)  # TF32 would err by over 1e-4
    assert (result.status, result.provider) == ("passed", runtime.CUDA)
