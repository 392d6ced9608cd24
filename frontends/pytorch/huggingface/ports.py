"""The usual inputs of a task, from `main_input_name`, `forward` and the config."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
import torch
from torch import nn
from transformers.models.auto import modeling_auto

from irconv.core.constraints import size_axes
from irconv.core.errors import UsageError
from irconv.core.interfaces.source import Reading
from irconv.core.wording import listed
from irconv.frontends.pytorch import eager
from irconv.frontends.pytorch.huggingface.folders import Processors

_TRIAL_SIZES = {"N": 2, "K": 3, "C": 2, "L": 8, "M": 4, "T": 1600}
_IMAGE_SIDE = 224
_MAIN_INPUTS = ("input_ids", "pixel_values", "input_features")


@dataclass(frozen=True)
class Port:
    """An input of `forward`. One without a dtype has that of the weights."""

    name: str
    shape: tuple[int | str, ...]
    dtype: str | None = None

    @property
    def text(self) -> str:
        """The port as `--input` takes it."""
        parts = self.name, "x".join(map(str, self.shape)), self.dtype
        return ":".join(filter(None, parts))


def inputs(model: Any, reading: Reading, processors: Processors) -> list[str]:
    """The `--input`s to trace with: those given, completed from the usual ones, or else those."""
    if reading.inputs and all(text.count(":") >= 2 for text in reading.inputs):
        return list(reading.inputs)
    usual = _usual(model, processors)
    if reading.inputs:
        return _completed(reading.inputs, [*usual, *_companions(usual)])
    if not usual:
        names = ", ".join(_parameters(model))
        raise UsageError(
            f"irconv does not know the usual inputs of this {type(model).__name__}.\n"
            f"Give them as --input NAME:SHAPE[:DTYPE]. forward takes {names}.",
            option="inputs",
        )
    return [port.text for port in usual if port.name not in reading.fix]


def notes(model: Any, chosen: Sequence[str]) -> list[str]:
    """What the report should say about inputs that the usual ones, `chosen`, leave out."""
    names, takes = {text.partition(":")[0] for text in chosen}, _parameters(model)
    others = [name for name in _MAIN_INPUTS if name in takes]
    if _has_segments(model):
        others.append("token_type_ids")
    if left := [name for name in others if name not in names]:
        return [f"The model can also take {listed(left)}. For that, name every input with --input."]
    return []


def tied_sizes(model: ir.Model) -> set[str]:
    """The free sizes that a text's ids and masks share. A tokenizer makes them equal."""
    tied = set()
    for word, axes in size_axes(model).items():
        are_tokens = all(name.endswith(("_ids", "_mask")) for name, _ in axes)
        # The encoder's text and the decoder's share only their batch.
        places = {(axis, axis > 0 and name.startswith("decoder_")) for name, axis in axes}
        if are_tokens and len(places) == 1:
            tied.add(word)
    return tied


def _completed(texts: Sequence[str], usual: Sequence[Port]) -> list[str]:
    """Add the usual dtype where none is given. A port without a shape follows those with one."""
    known = {port.name: port for port in usual}
    given = [text.split(":") for text in texts]
    shapes = {known[name].shape: rest[0] for name, *rest in given if name in known and rest}
    for parts in given:
        if (port := known.get(parts[0])) is not None:
            if len(parts) == 1:
                parts.append(shapes.get(port.shape) or "x".join(map(str, port.shape)))
            if len(parts) == 2 and port.dtype:
                parts.append(port.dtype)
    return [":".join(parts) for parts in given]


def _companions(usual: Sequence[Port]) -> Iterator[Port]:
    """The optional inputs that have one integer for each token."""
    for port in usual:
        if port.name.endswith("input_ids"):
            for name in ("attention_mask", "token_type_ids", "position_ids"):
                yield Port(port.name.replace("input_ids", name), port.shape, "int64")


def _usual(model: Any, processors: Processors) -> list[Port]:
    """Where the facts leave a choice, such as the order of axes, the first form that runs."""
    takes, main = _parameters(model), model.main_input_name
    mains = [main] if main in takes else takes[:1]
    forms = [form for name in mains for form in _forms(name, model, processors)]
    for other in _MAIN_INPUTS:
        if other in takes and other not in mains:  # it may need both text and a picture
            pairs = itertools.product(list(forms), _forms(other, model, processors))
            for first, second in pairs:  # a model that compares them takes any number of each
                apart = [replace(port, shape=("K", *port.shape[1:])) for port in second]
                forms += [first + apart, first + second]
    if model.config.is_encoder_decoder:
        forms = [[*form, Port("decoder_input_ids", ("N", "M"), "int64")] for form in forms]
    named = [{port.name: port for port in form} for form in forms]
    forms = [[form[name] for name in takes if name in form] for form in named]
    if len(forms) == 1:
        return forms[0]
    return next((form for form in forms if _runs(model, form)), [])


def _forms(name: str, model: Any, processors: Processors) -> list[list[Port]]:
    """The ways in which this input and its mask may be shaped."""
    config, preprocessor = model.config, processors.settings
    if name == "input_ids":
        is_choice = _has_task(model, "MULTIPLE_CHOICE")
        names = ["input_ids", "attention_mask"]
        if _takes_pairs(model, processors):
            names.append("token_type_ids")
        return [[Port(x, ("N", "C", "L") if is_choice else ("N", "L"), "int64") for x in names]]
    if name in ("pixel_values", "pixel_values_videos"):
        image = (
            _setting(config, "num_channels", "in_chans") or 3,
            *_image_size(config, preprocessor),
        )
        frames = _setting(config, "num_frames", "frames_per_clip")
        videos = [[Port(name, ("N", frames, *image))]] if frames else []
        return [*videos, [Port(name, ("N", *image))]]
    if name not in ("input_values", "input_features"):
        return []
    shapes: list[tuple[int | str, ...]] = []
    widths = "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim"
    if width := _setting(config, *widths) or preprocessor.get("feature_size"):
        if positions := _setting(config, "max_source_positions"):
            shapes.append(("N", width, 2 * positions))  # after a convolution of stride 2
        shapes += [("N", "T", width), ("N", width, "T")]
        if length := _setting(config, "max_length"):
            shapes.append(("N", length, width))
    if name == "input_values":
        shapes = [("N", "T"), *shapes, ("N", _setting(config, "audio_channels") or 1, "T")]
    is_masked = preprocessor.get("return_attention_mask")
    mask = Port("attention_mask", ("N", "T"), "int64")
    return [[Port(name, x), mask] if is_masked and "T" in x else [Port(name, x)] for x in shapes]


def _takes_pairs(model: Any, processors: Processors) -> bool:
    """Whether the task is on pairs of texts, which the model tells apart by `token_type_ids`."""
    tasks = ["QUESTION_ANSWERING", "MULTIPLE_CHOICE", "NEXT_SENTENCE_PREDICTION"]
    if processors.has_tokenizer:  # which gives them, and a classifier may be one of pairs
        tasks.append("SEQUENCE_CLASSIFICATION")
    return _has_segments(model) and any(_has_task(model, task) for task in tasks)


def _has_segments(model: Any) -> bool:
    """Whether `token_type_ids` can change the results."""
    count = _setting(model.config, "type_vocab_size") or 0
    return count > 1 and "token_type_ids" in _parameters(model)


def _has_task(model: Any, task: str) -> bool:
    classes = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").values()
    return any(kind.__name__ in classes for kind in type(model).__mro__)


def _image_size(config: Any, preprocessor: Mapping[str, Any]) -> tuple[int, int]:
    """The size that the folder's image processor gives, or else the one in the config."""
    crop = preprocessor.get("crop_size") if preprocessor.get("do_center_crop", True) else None
    for size in (crop, preprocessor.get("size"), _setting(config, "image_size")):
        match size:
            case int():
                return size, size
            case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
                return height, width
    return _IMAGE_SIDE, _IMAGE_SIDE


def _setting(config: Any, *names: str) -> Any:
    """The first of these settings in the config, or in that of one of the model's parts."""
    for name in names:
        if found := getattr(config, name, None):
            return found
    parts = (getattr(config, name, None) for name in getattr(config, "sub_configs", ()))
    return next(filter(None, (_setting(part, *names) for part in parts if part)), None)


def _parameters(model: nn.Module) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    return [item.name for item in parameters if item.kind is not item.VAR_KEYWORD]


def _runs(model: Any, form: Sequence[Port]) -> bool:
    feed = {
        port.name: torch.ones(
            [_TRIAL_SIZES[size] if isinstance(size, str) else size for size in port.shape],
            dtype=torch.int64 if port.dtype else model.dtype,
        )
        for port in form
    }
    snapshot = eager.Snapshot(model)
    try:
        with contextlib.suppress(Exception), torch.no_grad(), eager.restoring_all_rngs():
            model(**feed)
            return True
        return False
    finally:
        snapshot.restore()
