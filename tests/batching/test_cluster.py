"""Against a real cluster of processes on loopback."""

import json
import os
import signal
import socket
import sys

import dask
import distributed
import pytest

import irconv
from irconv import batch


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        local_directory=str(tmp_path_factory.mktemp("dask")),
    ) as started:
        yield started


def test_a_killed_workers_build_goes_to_another(cluster, project):
    project.write('plugins = ["wait.py"]', 'output = "crash"\nplugins = ["abort.py"]')
    command = project.start("--scheduler", cluster.scheduler_address, "--json")
    worker, build, child = project.waiting()
    assert worker in [nanny.pid for nanny in cluster.workers.values()]
    os.kill(worker, signal.SIGKILL)
    printed, told = command.communicate()
    assert [build["exit_code"] for build in json.loads(printed)["builds"]] == [0, 70], told
    assert (project.folder / "net_onnx/model.onnx").is_file()
    project.see_end(build, child)


def test_ctrl_c_stops_the_builds_on_the_workers(cluster, project):
    project.write('plugins = ["wait.py"]')
    command = project.start("--scheduler", cluster.scheduler_address)
    _, build, child = project.waiting()
    command.send_signal(signal.SIGINT)
    assert command.communicate()[1].endswith("Interrupted.\n")
    assert command.returncode == 130
    project.see_end(build, child)
    assert (project.folder / "cleared up").exists()


def test_a_scheduler_that_does_not_answer(project):
    with socket.socket() as ours, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(irconv.SetupError, match="No Dask scheduler answers"):
            batch(project.write(""), scheduler=f"tcp://127.0.0.1:{ours.getsockname()[1]}")


def test_without_dask_the_extra_is_named(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(irconv.SetupError, match=r"pip install .*\[dask\]"):
        batch(project.write(""), scheduler="unused")
