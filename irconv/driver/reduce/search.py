"""Shrinks a model whose build fails, by delta debugging over its nodes."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from irconv import backends, plugins
from irconv.core.errors import UsageError
from irconv.core.files import output_file, permissions
from irconv.driver import context, load, machine
from irconv.driver.context import progress
from irconv.driver.reduce import anonymity
from irconv.driver.reduce.attempts import Attempts
from irconv.driver.reduce.excerpts import Excerpt, Feed, Original, all_nodes
from irconv.driver.reduce.real_tensors import RealTensors
from irconv.options import FLAGS, Options, check_choice
from irconv.verification import sharing_workers

MOST_BUILDS = 300  # after which the smallest model so far is the result
SEEDS = 3  # of random weights, since a mismatch may not show with each

_NEEDS_ROOM = "A reduction needs free space and write access in TMPDIR and beside its output."


@dataclass(frozen=True)
class ReduceReport:
    """The result of `irconv.reduce`."""

    file: Path
    data: Path | None  # the inputs without which it does not fail
    failure: str  # "refusal", "crash" or "mismatch"
    message: str  # of the reduced model's build
    command: str  # which fails so
    nodes_before: int
    nodes_after: int
    operators: list[str]
    builds: int
    notes: list[str]  # with random weights, all that is left of the source

    def to_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        paths = {"file": str(self.file), "data": self.data and str(self.data)}
        return dataclasses.asdict(self) | paths


def run(given: object, options: Options, random_weights: bool) -> ReduceReport:
    """Write the smallest model found that fails as the source's build does."""
    with context.running(options), machine.writing(_NEEDS_ROOM):
        return _reduce(given, options, random_weights)


def _reduce(given: object, options: Options, random_weights: bool) -> ReduceReport:
    check_choice("--target", options.target, [name for name in backends.names() if name != "npy"])
    file = Path(options.output or "reduced.onnx")
    data = file.parent / f"{file.stem}.inputs.npz"
    with contextlib.ExitStack() as stack:
        stack.enter_context(sharing_workers())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="irconv-")))
        attempts, importer = Attempts(options), load.Importer(given, options)
        machine.require_frameworks(attempts.target, build=True, verify=False)
        progress("Reading the source")
        original = Original(importer.enter(), folder)
        own = options.data, options.weights, options.custom_objects, *plugins.current().files
        _check_destinations(
            [file, data], [*importer.source.files, *importer.source.weight_files, *own]
        )
        output_file.check_kind(file, "ONNX file", _is_onnx, options.force)
        search = _Search(original, attempts, folder)
        search.find_failure()
        search.shrink()
        search.finish(random_weights)
        draft = stack.enter_context(output_file.draft(file))
        draft.write_bytes(search.model.SerializeToString())
        if search.feed is not None:
            output_file.check_kind(data, ".npz file", _is_npz, options.force)
            _save_feed(draft.with_name(data.name), search.model, search.feed)
            permissions.carry_over(file, draft.with_name(data.name))  # as private as the model
            output_file.publish(draft.with_name(data.name), data)
        output_file.publish(draft, file)
    needed = None if search.feed is None else data
    if needed is None and data.exists():  # it may hold the real tensors of a private model
        search.notes.append(f"{data} is not from this run, and does not belong with {file.name}.")
    return ReduceReport(
        file=file,
        data=needed,
        failure=search.failure.kind,
        message=search.failure.message,
        command=_command(file, needed, options),
        nodes_before=original.whole.size,
        nodes_after=search.best.size,
        operators=[node.op_type for node in all_nodes(search.model.graph.node)],
        builds=attempts.count,
        notes=search.notes,
    )


class _Search:
    """Holds the last model that failed in the right way, with its inputs if it was given any."""

    def __init__(self, original: Original, attempts: Attempts, folder: Path) -> None:
        self._original, self._attempts = original, attempts
        self._path, self._data = folder / "attempt.onnx", folder / "attempt.npz"
        self._tensors = RealTensors(folder, attempts.options.timeout)
        self.best, self.model = original.whole, original.model(original.whole)
        self.feed: Feed | None = None
        self.notes: list[str] = []

    def find_failure(self) -> None:
        options = self._attempts.options
        progress("Building the whole model")
        self._path.write_bytes(self.model.SerializeToString())
        found = self._attempts.failure(self._path, verify=False)
        self._verifies = found is None and options.verify
        if self._verifies:
            machine.require_frameworks(self._attempts.target, build=True, verify=True)
            found = self._attempts.failure(self._path, True, options.data)
        if found is None:
            check = self._attempts.last_check
            raise UsageError(
                f"The {options.target} build of the imported graph does not fail, so there is "
                f"nothing to reduce.\n{check.message if check else 'It was not verified.'}"
            )
        self._wanted = self.failure = found
        if self._verifies:
            feeds = self._tensors.feeds(self.model, options.data)
            any(self._fails(self.model, feed) for feed in feeds)

    def shrink(self) -> None:
        """Drop ever shorter runs of nodes, then go into a subgraph, until nothing helps."""
        length = len(self.best.nodes)
        while self._attempts.count < MOST_BUILDS:
            length, before = (min(length, len(self.best.nodes)) + 1) // 2, self.best
            for start in reversed(range(0, len(before.nodes), length)):
                self._try(self.best.without(start, start + length))
            if length == 1 and self.best is before:
                if not any(map(self._try, self.best.bodies())):
                    self._try(self.best.with_fewest_outputs())
                    return
                length = len(self.best.nodes)
        self.notes.append(f"The search stopped after {MOST_BUILDS} builds. It may shrink further.")

    def _try(self, excerpt: Excerpt) -> bool:
        if not excerpt.outputs or excerpt == self.best or self._attempts.count >= MOST_BUILDS:
            return False
        progress(f"{self.best.size} nodes still fail; trying {excerpt.size}")
        names = self._original.inputs(excerpt)
        feed = None if self.feed is None else self._tensors.of(self.model, self.feed, names)
        if fails := self._fails(self._original.model(excerpt, feed), feed):
            self.best = excerpt
        return fails

    def _fails(self, model: onnx.ModelProto, feed: Feed | None) -> bool:
        self._path.write_bytes(model.SerializeToString())
        if feed is not None:
            _save_feed(self._data, model, feed)
        data = None if feed is None else self._data
        try:
            found = self._attempts.failure(self._path, self._verifies, data)
        except UsageError:  # the cut left an input whose type is not known
            return False
        if found is None or not found.repeats(self._wanted):
            return False
        self.model, self.feed, self.failure = model, feed, found
        return True

    def finish(self, random_weights: bool) -> None:
        progress("Finishing")
        onnx.load_external_data_for_model(self.model, str(self._path.parent))
        if self.feed is not None:
            self._fails(self.model, None)
        self.model = anonymity.without_notes(self.model)  # they hold paths and source lines
        if random_weights:
            self._hide()

    def _hide(self) -> None:
        for number, name in anonymity.custom_attributes(self.model):
            if not self._fails(anonymity.without_attribute(self.model, number, name), self.feed):
                self.notes.append(f"The attribute {name!r} stays, as the failure needs it.")
        plain = self.model
        nameless = anonymity.without_names(plain)
        for model in (nameless, plain):
            if (kept := self._randomise(model)) is not None:
                if model is plain:
                    self.notes.append("The names stay, as the failure needs them.")
                self.notes += [f"A constant stays: {text}." for text in kept]
                return
        raise UsageError(
            "The failure does not show with random weights and inputs, so nothing was written.\n"
            f"Without --random-weights, it takes {self.best.size} of the model's nodes."
        )

    def _randomise(self, model: onnx.ModelProto) -> list[str] | None:
        """Gives the constants that stay, if it still fails."""
        real = list((self.feed or {}).values())
        for keep_scalars in (False, True):
            for seed in range(SEEDS if self._verifies else 1):
                hidden, kept = anonymity.with_random_weights(model, seed, keep_scalars)
                rng = np.random.default_rng([seed, 1])
                pairs = zip(hidden.graph.input, real, strict=False)
                feed = {port.name: anonymity.random_like(x, rng) for port, x in pairs}
                if self._fails(hidden, None) or (feed and self._fails(hidden, feed)):
                    return kept
        return None


def _save_feed(path: Path, model: onnx.ModelProto, feed: Feed) -> None:
    """`numpy.savez` would take an input called `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for port in model.graph.input:
            x = feed[port.name]
            with archive.open(f"{port.name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, x.astype(str) if x.dtype == object else x)


def _check_destinations(paths: Sequence[Path], read: Iterable[object]) -> None:
    sources = [path for path in read if isinstance(path, Path) and path.exists()]
    for path in paths:
        if path.is_dir():
            raise UsageError(f"{path} is a folder. --output names the ONNX file to write.")
        if path.exists() and any(map(path.samefile, sources)):
            raise UsageError(f"{path} is one of the files being read. Choose another --output.")
    paths[0].parent.mkdir(parents=True, exist_ok=True)


def _is_onnx(path: Path) -> bool:
    with contextlib.suppress(DecodeError):
        if output_file.head(path)[:1] == b"\x08":  # the IR version comes first
            return onnx.load(path, format="protobuf", load_external_data=False).HasField("graph")
    return False


def _is_npz(path: Path) -> bool:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())
    return False


def _command(file: Path, data: Path | None, options: Options) -> str:
    """The build that fails on the reduced file. The source's own options no longer apply."""
    words: list[object] = ["irconv", "build", file]
    for name in ("target", "io_layout", "passes", "skip_passes", "tolerance", "device", "timeout"):
        if (value := getattr(options, name)) != getattr(Options, name):
            words += [FLAGS[name].name, ",".join(value) if isinstance(value, tuple) else value]
    words += [word for path in plugins.current().files for word in ("--plugin", path)]
    words += ["--data", data] if data else []
    return shlex.join(map(str, [*words, "--trainable"] if options.trainable else words))
