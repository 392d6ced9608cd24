"""Shortens the source's long paths into names for a routine's members."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Iterable, Sequence

from irconv.core.names import Namespace, identifier

SHORT = 12  # a name of up to this many characters is not shortened
_ABBREVIATIONS = {"convolution": "conv", "normalization": "norm", "batch_normalization": "norm"}
# Last parts of a path that are too vague alone, and earlier parts that add nothing.
_VAGUE = re.compile(r"(conv|dense|linear|norm|bn|fc|proj|weight|bias|scale|mean|variance)")
_FILLER = re.compile(r"(self|model|module|layers?|blocks?|\d+)(_\d+)*")
_AUTOMATIC = re.compile(
    r"((depthwise_|separable_)?conv\dd(_transpose)?|dense|linear|\w+_normalization)(_\d+)?"
    r"|\w+_norm_\d+"
)


def is_automatic(path: str) -> bool:
    """Whether the path is a default name of Keras or Paddle, such as `dense_3`."""
    return bool(_AUTOMATIC.fullmatch(path))


def snake_case(name: str) -> str:
    """Turn `BasicBlock` into `basic_block`."""
    return re.sub(
        r"(?<=[A-Za-z0-9])(?=[A-Z][a-z])|(?<=[a-z0-9])(?=[A-Z]{2})(?!LU)", "_", name
    ).lower()


def camel_case(name: str) -> str:
    """Turn `self_attn` into `SelfAttn`."""
    return "".join(word[:1].upper() + word[1:] for word in identifier(name, "Block").split("_"))


def class_names(kind: str, paths: Sequence[Sequence[str]]) -> list[str]:
    """Names for a class. A variant of a kind is named after the attribute that holds it."""
    own = [[part for part in path if not _FILLER.fullmatch(part)] for path in paths]
    options = ({"_".join(parts[-count:]) for parts in own} for count in (1, 2))
    shared = [found.pop() for found in options if len(found) == 1]
    is_item = any(path[-1].isdigit() for path in paths if path)  # as in `DecoderBlock`
    ending = snake_case(kind).rpartition("_")[2] if is_item else ""
    return [kind, *(camel_case(f"{name}_{ending}") for name in shared if len(name) > 3)]


def common_path(paths: Iterable[str]) -> str:
    """The longest common prefix of the paths that ends before a separator."""
    named = [path for path in paths if path and not is_automatic(path)]
    start = os.path.commonprefix(named)  # noqa: RUF071  (not files)
    found = re.match(r".*(?=[\W_])", start)
    return found[0] if found else ""


def relative(path: str, start: str) -> str:
    """The path without the prefix `start`, if that ends at a separator."""
    inside = start and path.startswith(start) and not path[len(start) :][:1].isalnum()
    return path[len(start) + 1 :] if inside else path


def agreed(paths: Sequence[str]) -> str:
    """The path that most instances give a member, ignoring numbers if need be. Else ""."""
    if len(paths) > 1 and is_automatic(paths[0]):
        return ""
    for texts in (paths, [re.sub(r"[._]?\d+\b", "", path) for path in paths]):
        text, count = collections.Counter(texts).most_common(1)[0]
        if 2 * count > len(texts):
            return text
    return ""


def shorten(wanted: Sequence[tuple[str, str]], taken: Namespace) -> list[str]:
    """A unique name for each (path, default name). Names that clash keep more of their paths."""
    options = [_options(path, default_name) for path, default_name in wanted]
    families = collections.defaultdict(list)
    for index, names in enumerate(options):
        families[re.sub(r"_?\d+", "", names[0])].append(index)
    chosen = [""] * len(wanted)
    for family in families.values():
        depths = range(max(len(options[index]) for index in family))
        tried = [[options[i][min(depth, len(options[i]) - 1)] for i in family] for depth in depths]
        tried.append([f"{options[index][0]}_{wanted[index][1]}" for index in family])
        names = next((names for names in tried if len(set(names)) == len(names)), [])
        for index, name in zip(family, names or _numbered(tried[0]), strict=True):
            chosen[index] = name
    return [taken.claim(name) for name in chosen]


def _options(path: str, default_name: str) -> list[str]:
    """The candidate names for a path, from the shortest to the longest."""
    parts: list[str] = []
    for part in filter(None, snake_case(path.removesuffix(":0")).split(".")):
        if part.isdigit() and parts:
            parts[-1] += f"_{part}"
        else:
            parts.append(_ABBREVIATIONS.get(part, part))
    if not any(part[:1].isalpha() for part in parts):
        return [
            identifier("_".join(parts), default_name) if re.search("[a-z]", path) else default_name
        ]
    parts = [part for part in parts[:-1] if not _FILLER.fullmatch(part)] + parts[-1:]
    is_numbered = parts[-1][-1:].isdigit() and _FILLER.fullmatch(parts[-1])
    needs_two = _VAGUE.fullmatch(parts[-1]) or (
        not is_numbered and len(re.sub(r"\d+", "0", "_".join(parts))) <= SHORT
    )
    fewest = min(len(parts), 1 + bool(needs_two))
    return [
        identifier("_".join(parts[-count:]), default_name)
        for count in range(fewest, len(parts) + 1)
    ]


def _numbered(names: Sequence[str]) -> list[str]:
    counts, seen = collections.Counter(names), collections.Counter[str]()
    found = []
    for name in names:
        seen[name] += 1
        stem = f"{name}_" if name[-1].isdigit() else name
        found.append(f"{stem}{seen[name]}" if counts[name] > 1 else name)
    return found
