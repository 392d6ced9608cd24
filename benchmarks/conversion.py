"""The time and peak memory of a build, against a script that only reads and writes the weights."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import pairs
from benchmarks.isolation import isolated
from benchmarks.models import TORCH_MODELS, onnx_file

MODELS = dict.fromkeys(["torch", "tf"], TORCH_MODELS)
HEADINGS = (
    *("model", "target", "file, MB"),
    *("build, s", "floor, s", "time ratio"),
    *("verified, s", "verified ratio"),
    *("build, MB", "floor, MB", "memory ratio"),
)
ROUNDS = 3

_FLOOR = Path(__file__).with_name("floor.py")
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024  # bytes


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def row(model: str, target: str, folder: Path) -> list[str]:
    source = isolated(onnx_file, model, folder)
    build = Path(sys.executable).with_name("irconv"), "build", source, "--target", target
    rounds = [
        (cost(*build, "--no-verify"), cost(*build), cost(sys.executable, _FLOOR, source, target))
        for _ in range(ROUNDS)
    ]
    verified = pairs.cells([(own.seconds, floor.seconds) for _, own, floor in rounds], digits=1)
    return [
        *(model, target, f"{source.stat().st_size / 1e6:.0f}"),
        *pairs.cells([(own.seconds, floor.seconds) for own, _, floor in rounds], digits=1),
        *verified[::2],
        *pairs.cells([(own.megabytes, floor.megabytes) for own, _, floor in rounds], digits=0),
    ]


def cost(*command: str | Path) -> Cost:
    """Of a whole process, run in an empty folder."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        with subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status != 0:
            log.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read()}")
    return Cost(seconds, usage.ru_maxrss * _RSS_UNIT / 1e6)
