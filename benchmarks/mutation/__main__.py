"""Print the share of seeded faults that verification catches, and each that it misses."""

from __future__ import annotations

import argparse
import collections
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx

import irconv
from benchmarks.mutation import faults
from benchmarks.mutation.faults import Fault
from benchmarks.mutation.subjects import SUBJECTS, Feed, Subject

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

TOLERANCE = 1e-3
WAYS = ("build", "second model")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mutation", description=__doc__)
    parser.add_argument("--faults", type=int, default=50, help="for each model")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| Model | Faults | Kinds | Caught in a build | Caught in a second model |")
    print("| --- | ---: | ---: | ---: | ---: |")
    missed = []
    for subject in SUBJECTS:
        source = subject.model()
        if any(_is_caught(source, source, way) for way in WAYS):
            raise SystemExit(f"The {subject.name} fails without any fault.")
        chosen = list(_changing(subject, options.faults, np.random.default_rng(options.seed)))
        caught = dict.fromkeys(WAYS, 0)
        for fault in chosen:
            for way in WAYS:
                is_caught = _is_caught(source, fault.model, way)
                caught[way] += is_caught
                missed += [] if is_caught else [f"{subject.name}, {way}: {fault.place}"]
        cells = subject.name, len(chosen), len({x.kind for x in chosen}), *caught.values()
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print("\nMissed:", *missed or ["none"], sep="\n")


def _changing(subject: Subject, count: int, rng: np.random.Generator) -> Iterator[Fault]:
    """Faults of each kind in turn that run, and that change a result on the subject's inputs."""
    source, feeds = subject.model(), list(subject.inputs(rng))
    wanted = _results(source, feeds)
    found = list(faults.all_in(source, rng))
    by_kind = collections.defaultdict(list)
    for index in rng.permutation(len(found)):
        by_kind[found[index].kind].append(found[index])
    while count and any(by_kind.values()):
        for left in by_kind.values():
            while left and count:
                fault = left.pop()
                if (got := _results(fault.model, feeds)) and any(map(_differ, got, wanted)):
                    count -= 1
                    yield fault
                    break


def _results(model: onnx.ModelProto, feeds: Sequence[Feed]) -> list[np.ndarray]:
    """None at all for a model that does not run: any check would catch that."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        onnx.checker.check_model(model, full_check=True)
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return [np.asarray(y) for feed in feeds for y in session.run(None, feed)]
    except Exception:
        return []


def _differ(got: np.ndarray, want: np.ndarray) -> bool:
    bound = TOLERANCE * np.abs(want).max()
    return got.shape != want.shape or not np.abs(got - want).max() <= bound


def _is_caught(source: onnx.ModelProto, faulty: onnx.ModelProto, way: str) -> bool:
    """A build has only its numbers to show. A second model also has its graph."""
    with tempfile.TemporaryDirectory(prefix="irconv-mutation-") as scratch:
        other: onnx.ModelProto | Path = faulty
        if way == "build":
            other = Path(scratch, "built")
            irconv.build(faulty, "onnx", other, verify=False)
        try:
            irconv.verify(source, other)
        except irconv.VerificationError as error:
            return error.report.status == "failed"
        return False


if __name__ == "__main__":
    main()
