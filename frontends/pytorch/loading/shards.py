"""Lists the files behind `--weights`: one file, an index of shards, or a folder with either."""

from __future__ import annotations

import json
import re
from pathlib import Path, PurePosixPath

from irconv.core.errors import SourceError
from irconv.core.wording import listed

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_NUMBERED = re.compile(r"-\d+-of-(\d+)\.")
# What trainers save beside the weights.
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|sampler|training_args|rng_state|random_states)(_\d+)?"
)


def files(given: Path) -> list[Path]:
    """The files that hold the weights. If there is an index, it comes first."""
    found = _in_folder(given) if given.is_dir() else [given]
    if not is_index(found[0]):
        return found
    shards = sorted(set(weight_map(found[0]).values()))
    if missing := [path.name for path in shards if not path.is_file()]:
        raise SourceError(f"{found[0]} lists shards that are missing: {listed(missing)}.")
    return [found[0], *shards]


def is_index(path: Path) -> bool:
    """Whether it has the name of an index of shards."""
    return path.suffix.lower() == ".json"


def is_shard(path: Path) -> bool:
    """Whether it has the name of one of several shards."""
    return (match := _NUMBERED.search(path.name)) is not None and int(match[1]) > 1


def weight_map(index: Path) -> dict[str, Path]:
    """The shard that holds each weight."""
    try:
        contents = json.loads(index.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise SourceError(f"--weights: {index} cannot be read as JSON: {error}.") from error
    names = contents.get("weight_map") if isinstance(contents, dict) else None
    if not isinstance(names, dict) or not names:
        raise SourceError(f"--weights: {index} lists no shards under 'weight_map'.")
    for name in names.values():
        path = PurePosixPath(str(name))
        if not isinstance(name, str) or path.is_absolute() or ".." in path.parts:
            raise SourceError(f"{index} names {name!r}, which is not in its folder.")
    return {key: index.parent / name for key, name in names.items()}


def _in_folder(folder: Path) -> list[Path]:
    try:
        paths = sorted(path for path in folder.iterdir() if path.is_file())
    except OSError as error:
        raise SourceError(f"--weights: {folder} cannot be read: {error.strerror}.") from error
    indexes = [path for path in paths if path.name.endswith(".index.json")]
    listed_shards = {shard for index in indexes for shard in weight_map(index).values()}
    loose = [
        path
        for path in paths
        if path.suffix.lower() in _SUFFIXES
        and path not in listed_shards
        and not _TRAINING_STATE.fullmatch(path.stem)
    ]
    found = _without_older_copies([*indexes, *loose])
    if not found:
        advice = "Name the file, if it has another suffix."
        if any(path.suffix == ".distcp" for path in paths):
            advice = "Join it with torch.distributed.checkpoint.format_utils.dcp_to_torch_save."
        raise SourceError(f"--weights: {folder} holds no {', '.join(_SUFFIXES)} file.\n{advice}")
    if len(found) > 1 and any(map(is_index, found)):
        raise several_sets(folder, found)
    for path in found:
        if (match := _NUMBERED.search(path.name)) and len(found) < int(match[1]):
            raise SourceError(f"{folder} has only {len(found)} of its {int(match[1])} shards.")
    return found


def several_sets(folder: Path, paths: list[Path]) -> SourceError:
    """The refusal of a folder whose files are no parts of one set of weights."""
    return SourceError(
        f"{folder} holds several sets of weights: {listed(path.name for path in paths)}.\n"
        "Give the file or the index that you want with --weights."
    )


def _without_older_copies(paths: list[Path]) -> list[Path]:
    """Hugging Face repositories often hold the same weights as safetensors and as pickles."""
    names = {path.name for path in paths}

    def newer(name: str) -> str:
        return re.sub("^pytorch_model", "model", name).replace(".bin", ".safetensors")

    return [x for x in paths if ".bin" not in x.suffixes or newer(x.name) not in names]
