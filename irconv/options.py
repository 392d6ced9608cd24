"""The options of all commands, each declared once and checked as far as it can be without a model.

The command line, manifests and reports derive from these declarations. To add an option, declare it
here and name it in the signatures of `api.py` that take it.
"""

from __future__ import annotations

import enum
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

from irconv.core.errors import UsageError
from irconv.core.files import paths, user_data
from irconv.core.host import privacy
from irconv.verification.result import Settings

INTEGER_PRECISIONS = "int8", "int8-weights"  # only a target that quantises its files takes them


class Form(enum.Enum):
    """What kind of value an option takes."""

    SWITCH = enum.auto()
    NUMBER = enum.auto()
    TEXT = enum.auto()
    PATH = enum.auto()
    LIST = enum.auto()  # of texts; its flag is repeatable
    NAMES = enum.auto()  # a list whose flag also takes several names, with commas between them
    PAIRS = enum.auto()  # a mapping; its flag takes NAME=TEXT
    LITERALS = enum.auto()  # a mapping; its flag takes NAME=PYTHON_LITERAL


@dataclass(frozen=True)
class Flag:
    """How an option appears on the command line. `irconv.build` describes its keyword."""

    name: str
    form: Form
    metavar: str
    help: str
    choices: tuple[str, ...] = ()
    is_recorded: bool = True  # in report.json, which does not depend on where things are put


def _option(default: Any, usage: str, form: Form, help: str, **more: Any) -> Any:
    """`usage` is the flag and the form of its value, such as "--fix NAME=VALUE"."""
    name, _, metavar = usage.partition(" ")
    metadata = {"flag": Flag(name, form, metavar, help, **more)}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """The options that decide which graph is imported."""

    inputs: Sequence[str] = _option(
        (),
        "--input NAME[:SHAPE[:DTYPE]]",
        Form.LIST,
        "The inputs in order, as in x:Nx3x200x200. An inner tensor cuts the graph there.",
    )
    output_tensors: Sequence[str] = _option(
        (), "--output-tensor NAME", Form.LIST, "The outputs in order."
    )
    fix: Mapping[str, Any] = _option(
        {}, "--fix NAME=VALUE", Form.PAIRS, "Make an input a constant, or set a parameter."
    )
    rename: Mapping[str, str] = _option(
        {}, "--rename OLD=NEW", Form.PAIRS, "Rename an input or an output."
    )
    weights: Path | None = _option(
        None, "--weights FILE", Form.PATH, "A checkpoint or a folder of shards, or a Keras .h5."
    )
    arguments: Mapping[str, Any] = _option(
        {}, "--argument NAME=VALUE", Form.LITERALS, "A Python literal for a class or a factory."
    )
    custom_objects: Mapping[str, Any] | Path = _option(
        {}, "--custom-objects FILE.py", Form.PATH, "Defines the classes that a Keras file names."
    )
    trust: bool = _option(False, "--trust", Form.SWITCH, "Allow a file whose loading can run code.")
    assume: Sequence[str] = _option(
        (), "--assume CONDITION", Form.LIST, "Narrow the free sizes, as in 'H % 32 == 0'."
    )
    signature: str | None = _option(
        None, "--signature NAME", Form.TEXT, "Which signature of a SavedModel or TFLite file."
    )
    precision: str | None = _option(
        None,
        "--precision",
        Form.TEXT,
        "The dtype to compute in. By default the source's own.",
        choices=("float32", "float16", "bfloat16", *INTEGER_PRECISIONS),
    )
    kv_cache: bool = _option(
        False, "--kv-cache", Form.SWITCH, "Give a Hugging Face decoder ports for its cache."
    )
    trainable: bool = _option(
        False, "--trainable", Form.SWITCH, "Build a model that trains as the source does."
    )
    drop_training: Sequence[str] = _option(
        (), "--drop-training NAME", Form.LIST, "Drop what the target cannot train in this layer."
    )
    edit: str | Callable[[Any], object] | None = _option(
        None, "--edit FILE.py:FUNCTION", Form.TEXT, "Change the imported graph with graphsurgeon."
    )
    plugins: Sequence[str | Path] = _option(
        (), "--plugin FILE.py", Form.LIST, "Add passes, operators or targets.", is_recorded=False
    )

    @classmethod
    def of(cls, given: Mapping[str, Any], prefix: str = "") -> Self:
        """From a function's arguments as users write them. Those that are no options are ignored.

        None stands for the default, text for a path, and one item for a list of one.
        """
        values: dict[str, Any] = {}
        for name in (item.name for item in fields(cls)):
            if (value := given.get(prefix + name)) is None:
                continue
            if FLAGS[name].form in (Form.LIST, Form.NAMES):
                value = (value,) if isinstance(value, str | Path) else tuple(value)
            elif name == "data" and not isinstance(value, str | os.PathLike):
                value = user_data.from_python(value)
            elif FLAGS[name].form is Form.PATH and not isinstance(value, Mapping):
                value = paths.usable(value)
            values[name] = value
        return cls(**values)

    def __post_init__(self) -> None:
        for name in (item.name for item in fields(self)):
            check_value(name, getattr(self, name), FLAGS[name].name)
        self._require_files("weights", "custom_objects")
        if self.drop_training and not self.trainable:
            message = "--drop-training is for a build with --trainable."
            raise UsageError(message, option="drop_training")
        for name in ("inputs", "output_tensors", "fix", "trainable") if self.kv_cache else ():
            if getattr(self, name):
                raise UsageError(
                    f"{FLAGS[name].name} does not go with --kv-cache, which sets all ports and "
                    "builds for inference.\nTo narrow a size, use --assume, as in 'N == 1'.",
                    option=name,
                )
        for name, value in self.fix.items():
            if isinstance(value, str) and value == privacy.WITHHELD:
                raise UsageError(
                    f"The folder does not store the value of --fix {name}, as it may be private.\n"
                    "Give the build's --fix again.",
                    option="fix",
                )

    def _require_files(self, *names: str) -> None:
        for name in names:
            path = getattr(self, name)
            if isinstance(path, Path) and not (
                path.is_file() or (name == "weights" and path.is_dir())
            ):
                raise UsageError(f"{FLAGS[name].name}: there is no file {path}.", option=name)


@dataclass(frozen=True, kw_only=True)
class CheckOptions(SourceOptions):
    """The options of a command that compares a model with its source."""

    verify: bool = _option(True, "--no-verify", Form.SWITCH, "Do not check the numbers.")
    data: user_data.Data | None = _option(
        None,
        "--data FILE.npz",
        Form.PATH,
        "Real inputs by name: to verify, calibrate and give shapes.",
    )
    tolerance: float | None = _option(
        None,
        "--tolerance X",
        Form.NUMBER,
        "The largest relative error: 1e-3, or more for 16-bit floats.",
    )
    min_snr: float | None = _option(
        None, "--min-snr DB", Form.NUMBER, "What a lossy --precision must keep: 20 dB by default."
    )
    device: Literal["auto", "cpu", "cuda"] = _option(
        "auto", "--device", Form.TEXT, "Where onnxruntime runs.", choices=("auto", "cpu", "cuda")
    )
    timeout: float | None = _option(
        None, "--timeout SECONDS", Form.NUMBER, "When to give up on a verification run."
    )
    html: Path | None = _option(
        None, "--html FILE", Form.PATH, "Write a page that shows the result.", is_recorded=False
    )
    force: bool = _option(
        False,
        "--force",
        Form.SWITCH,
        "Replace an output even if it was edited or is of another kind.",
        is_recorded=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.verify:
            self._require_files("data")

    @property
    def settings(self) -> Settings:
        """The part that verification reads."""
        return Settings(
            self.data, self.tolerance, self.device, self.timeout, self.precision, self.min_snr
        )


@dataclass(frozen=True, kw_only=True)
class Options(CheckOptions):
    """The options of a build."""

    target: str = _option("", "--target TARGET", Form.TEXT, "What to write.")
    output: Path | None = _option(
        None, "--output DIR", Form.PATH, "By default <source stem>_<target>.", is_recorded=False
    )
    io_layout: Literal["native", "keep"] = _option(
        "native",
        "--io-layout",
        Form.TEXT,
        "Give feature maps the target's layout, or keep the source's.",
        choices=("native", "keep"),
    )
    passes: Sequence[str] | None = _option(
        None, "--passes A,B", Form.NAMES, "Run these passes in place of the default ones."
    )
    skip_passes: Sequence[str] = _option((), "--skip-pass NAME", Form.NAMES, "Leave a pass out.")
    dump_passes: Path | None = _option(
        None, "--dump-passes DIR", Form.PATH, "Write the graph after each pass.", is_recorded=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_snr is not None and self.precision is None:
            raise UsageError("--min-snr is for a build with --precision.", option="min_snr")


FLAGS: dict[str, Flag] = {item.name: item.metadata["flag"] for item in fields(Options)}


def check_value(name: str, value: Any, label: str) -> None:
    """Refuse a value that the option never takes. The message calls the option `label`."""
    if FLAGS[name].choices and value is not None:
        check_choice(label, value, FLAGS[name].choices)
    elif name == "tolerance" and value is not None and not 0 <= value < math.inf:
        raise UsageError(f"{label} takes a number from 0 up, not {value}.", option=name)
    elif name == "min_snr" and value is not None and not 0 <= value < math.inf:
        raise UsageError(f"{label} takes a number of dB from 0 up, not {value}.", option=name)
    elif name == "timeout" and value is not None and not 0 < value < math.inf:
        raise UsageError(f"{label} takes a positive number of seconds, not {value}.", option=name)


def check_choice(label: str, given: str, choices: Sequence[str]) -> None:
    """Refuse a value that is none of the choices."""
    if given not in choices:
        raise UsageError(
            f"{label} takes {', '.join(choices[:-1])} or {choices[-1]}, not {given!r}.",
            option=label.lstrip("-").replace("-", "_"),
        )
