"""A plugin runs first thing in a build, so one that dies or waits needs no model."""

import subprocess
import sys
import time

import onnx
import psutil
import pytest
from onnx_sources import CNN, model_of

PLUGINS = {
    "abort.py": "import os\ndef register(plugin): os.write(2, b'last words'); os.abort()",
    "kill.py": "import os\ndef register(plugin): os.kill(os.getpid(), 9)",
    # The first build to get here starts a child, tells who is who, and waits.
    "wait.py": """import os, pathlib, subprocess, time
def register(plugin):
    if not os.path.exists("pids"):
        child = subprocess.Popen(["sleep", "600"])
        pathlib.Path("draft").write_text(f"{os.getppid()} {os.getpid()} {child.pid}")
        try:
            os.rename("draft", "pids")
            time.sleep(600)
        finally:
            pathlib.Path("cleared up").touch()
""",
}


class Project:
    """A folder with a model and the plugins, which is not the working directory."""

    def __init__(self, folder):
        self.folder, self.manifest, self.started = folder, folder / "models.toml", []
        folder.mkdir()
        onnx.save(model_of(CNN), folder / "net.onnx")
        for name, text in PLUGINS.items():
            (folder / name).write_text(text)

    def write(self, *builds):
        defaults = '[defaults]\nsource = "net.onnx"\ntarget = "onnx"\nverify = false\n'
        self.manifest.write_text(defaults + "".join(f"[[build]]\n{text}\n" for text in builds))
        return self.manifest

    def start(self, *flags):
        """The command, with a process group of its own as a shell would give it."""
        program = [sys.executable, "-c", "from irconv.cli import main; main()"]
        self.started.append(
            subprocess.Popen(
                [*program, "batch", self.manifest, *flags],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                process_group=0,
            )
        )
        return self.started[-1]

    def waiting(self):
        """Once `wait.py` waits: the ids of the build's parent, of the build and of its child."""
        until((self.folder / "pids").exists)
        return [int(word) for word in (self.folder / "pids").read_text().split()]

    def see_end(self, *pids):
        until(lambda: all(map(has_ended, pids)))


def until(condition):
    for _ in range(600):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("it never happened")


def has_ended(pid):
    """An orphan may stay a zombie, where the first process does not reap."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield (made := Project(tmp_path / "a project"))
    for process in made.started:
        process.kill()
        process.wait()
