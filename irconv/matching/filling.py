"""Assigns the source's numbers to the user's weights, and tracks those that get none."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

import numpy as np

from irconv.core.graph import attribute
from irconv.core.interfaces.receiver import Arrays
from irconv.matching.layers import BATCH_NORM, SCALE, Layer, Part
from irconv.matching.tags import NONE, Tags

_NEUTRAL = {"bias": 0.0, "recurrent bias": 0.0, "scale": 1.0, "mean": 0.0}


@dataclass
class Origin:
    """Where one of the user's weights came from."""

    sources: dict[str, None] = field(default_factory=dict)
    remarks: dict[str, None] = field(default_factory=dict)  # what was done besides moving


class Filling:
    """The user's new weights. `given` marks the elements that have been assigned."""

    def __init__(self, tags: Tags, own: Arrays) -> None:
        self.tags = tags
        self.origins: dict[str, Origin] = collections.defaultdict(Origin)
        self.missing_roles: list[tuple[Layer, str, Part]] = []  # only the source's layer has them
        self.conflicts: dict[str, list[str]] = {}  # a shared weight, and the source's for it
        is_wide = any(item.dtype == np.float64 for item in own.values())
        self.numbers = np.zeros(tags.count, np.float64 if is_wide else np.float32)
        self._is_given = np.zeros(tags.count, bool)
        self.weights, self.given = tags.split(self.numbers), tags.split(self._is_given)
        for name, contents in own.items():
            self.weights[name][...] = contents

    def fill(self, ours: Layer, theirs: Layer) -> None:
        """Copy the weights of the source's layer, `theirs`, into the user's, `ours`."""
        offers = {role: (part, "") for role, part in theirs.parts.items()}
        if ours.family == SCALE:
            offers = _between_scales(ours, theirs) or offers
        if "recurrent bias" in offers and not _resets_last(theirs):
            offers = _with_biases(offers, 1 + self._holds(ours, "recurrent bias"))
        if ours.norm is not None:
            idle = _identity_norm(ours.norm)
            if "bias" in offers and not self._holds(ours, "bias"):
                idle["bias"] = offers.pop("bias")
            self._fill_roles(ours.norm, idle)
        self._fill_roles(ours, offers)

    def _holds(self, layer: Layer, role: str) -> bool:
        return role in layer.parts and bool(self.tags.names(layer.parts[role].array))

    def _fill_roles(self, layer: Layer, offers: Offers) -> None:
        for role, own in layer.parts.items():
            if role in offers and offers[role][0].array.shape == own.array.shape:
                self._write(own.array, *offers[role])
            elif role not in offers and (number := _NEUTRAL.get(role)) is not None:
                remark = f"{number:g}: the source has no {role}"
                self._write(own.array, _constant(own, number), remark)
        for role, (part, _) in offers.items():
            if not self._holds(layer, role):
                fixed = layer.parts[role].array if role in layer.parts else _NEUTRAL.get(role, 0)
                if not np.allclose(part.array.astype(np.float64), fixed, rtol=1e-5, atol=1e-12):
                    self.missing_roles.append((layer, role, part))

    def _write(self, tagged: np.ndarray, part: Part, remark: str) -> None:
        places = self.tags.places(tagged)
        numbers = part.array[places != NONE].astype(self.numbers.dtype)
        places = places[places != NONE]
        again = self._is_given[places]
        agrees = np.array_equal(self.numbers[places[again]], numbers[again], equal_nan=True)
        self.numbers[places[~again]], self._is_given[places] = numbers[~again], True
        for name in self.tags.names(tagged):
            origin = self.origins[name]
            if not agrees:
                self.conflicts[name] = list(dict.fromkeys([*origin.sources, *part.names]))
            origin.sources |= dict.fromkeys(part.names)
            if remark:
                origin.remarks[remark] = None

    def take_root(self, variance: str) -> None:
        """Take the root of a variance's unassigned elements, as the graph holds the root."""
        numbers, is_own = self.weights[variance], ~self.given[variance]
        numbers[is_own] = np.sqrt(numbers[is_own])

    def square(self, variance: str, own: np.ndarray) -> None:
        """Turn the root that the graph holds back into the variance that the model stores."""
        numbers = self.weights[variance]
        numbers[...] = np.where(self.given[variance], numbers**2, own)
        if variance in self.origins:
            self.origins[variance].remarks["the square of the deviation"] = None

    def complete_tables(self, stored: Arrays) -> None:
        """Fill the rows of a position table that the fixed-size graph does not read."""
        for name, origin in self.origins.items():
            own, given = self.weights[name].squeeze(), self.given[name].squeeze()
            tables = [stored[n].squeeze() for n in origin.sources if n in stored]
            if given.all() or len(tables) != 1 or tables[0].ndim != own.ndim:
                continue
            table = tables[0][: len(own)].astype(own.dtype)
            if table.shape == own.shape and np.array_equal(table[given], own[given]):
                own[...], given[...] = table, True
                if len(table) < len(tables[0]):
                    origin.remarks[f"the first {len(table)} of {len(tables[0])} rows"] = None


Offers = dict[str, tuple[Part, str]]  # by role, each with what was done to it


def _constant(like: Part, number: float) -> Part:
    return Part(np.full(like.array.shape, number), [])


def _resets_last(layer: Layer) -> bool:
    return layer.node is not None and bool(attribute(layer.node, "linear_before_reset"))


def _with_biases(offers: Offers, count: int) -> Offers:
    """A recurrent layer's two biases are only ever added, unless it is a GRU that resets last."""
    (first, _), (second, _) = offers["bias"], offers["recurrent bias"]
    rest = {role: offer for role, offer in offers.items() if role != "recurrent bias"}
    if first.names == second.names and not second.array.any():  # the source has only one
        return rest
    total = Part(first.array + second.array, list(dict.fromkeys([*first.names, *second.names])))
    return offers if count == 2 else rest | {"bias": (total, "summed")}


def _epsilon(norm: Layer) -> float:
    assert norm.node is not None
    return attribute(norm.node, "epsilon", 1e-5) if norm.epsilon is None else norm.epsilon


def _identity_norm(norm: Layer) -> Offers:
    """The weights with which a BatchNorm changes nothing."""
    numbers = {"scale": 1, "bias": 0, "mean": 0, "variance": 1 - _epsilon(norm)}
    remark = "neutral: the source has this BatchNorm folded in"
    return {role: (_constant(norm.main, number), remark) for role, number in numbers.items()}


def _between_scales(ours: Layer, theirs: Layer) -> Offers | None:
    """Convert between BatchNorm, `x * scale + bias` and `(x - mean) / deviation`."""
    if _form(ours) == _form(theirs):
        return None
    offers = _as_scale_and_bias(theirs)
    if _form(ours) == BATCH_NORM:
        return _identity_norm(ours) | offers
    if _form(ours) == "scale":
        return offers
    scale = offers["scale"][0].array.astype(np.float64)
    bias = offers["bias"][0].array if "bias" in offers else 0.0
    with np.errstate(all="ignore"):  # a scale of 0 fails the check that follows
        solved = {"deviation": 1 / scale, "mean": -bias / scale}
    return {
        role: (Part(x, theirs.weights), "from a scale and a bias") for role, x in solved.items()
    }


def _form(layer: Layer) -> str:
    if layer.kind == BATCH_NORM:
        return BATCH_NORM
    return "deviation" if "deviation" in layer.parts else "scale"


def _as_scale_and_bias(layer: Layer) -> Offers:
    if _form(layer) == "scale":
        return {role: (part, "") for role, part in layer.parts.items()}
    arrays = [part.array.astype(np.float64) for part in layer.parts.values()]
    if _form(layer) == BATCH_NORM:
        gain, shift, mean, variance = arrays
        scale, remark = gain / np.sqrt(variance + _epsilon(layer)), "BatchNorm folded"
    else:
        (deviation, mean), shift = arrays, np.zeros(())
        scale, remark = 1 / deviation, "from a mean and a deviation"
    folded = {"scale": scale, "bias": shift - mean * scale}
    return {role: (Part(item, layer.weights), remark) for role, item in folded.items()}
