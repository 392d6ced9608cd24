"""The table of a transfer: where each weight came from, and what is left over on either side."""

from __future__ import annotations

import itertools
from collections.abc import Collection

import numpy as np

from irconv.core import dtypes
from irconv.core.interfaces.receiver import Arrays
from irconv.core.names import is_made_up
from irconv.core.wording import listed
from irconv.matching.layers import RECURRENT
from irconv.matching.match import Match
from irconv.matching.result import Filled, Unmatched


def filled(match: Match) -> list[Filled]:
    """Where each of the user's weights came from, in dataflow order."""
    filling, rows = match.filling, {}
    for layer in match.ours:
        for name in (*layer.weights, *(layer.norm.weights if layer.norm else ())):
            if name not in rows and (origin := filling.origins.get(name)) is not None:
                own, sources = filling.weights[name], list(origin.sources)
                stored = [match.source.stored.get(source) for source in sources]
                how = "; ".join(origin.remarks) or _how(own, stored, layer.family in RECURRENT)
                rows[name] = Filled(name, own.shape, sources, how)
    return list(rows.values())


def _how(own: np.ndarray, stored: list[np.ndarray | None], has_gates: bool) -> str:
    if len(stored) != 1 or (source := stored[0]) is None:
        total = sum(item.size for item in stored if item is not None)
        return "joined" if total == own.size else "computed"
    if source.size != own.size:
        return "split" if source.size > own.size else "computed"
    source = source.astype(own.dtype)
    if np.array_equal(source.reshape(own.shape), own):
        return "copied" if source.shape == own.shape else f"reshaped from {source.shape}"
    for perm in itertools.permutations(range(source.ndim)):
        if np.array_equal(source.transpose(perm).squeeze(), own.squeeze()):
            return f"transposed from {source.shape}"
    return f"{'gates reordered' if has_gates else 'rearranged'} from {source.shape}"


def unmatched(match: Match, parameters: Collection[str], all_stored: Arrays) -> list[Unmatched]:
    """The weights left over on either side. `all_stored` includes the source's unused ones."""
    return [*_of_model(match, parameters), *_of_source(match, all_stored)]


def _of_model(match: Match, parameters: Collection[str]) -> list[Unmatched]:
    found = []
    for name, given in match.filling.given.items():
        if given.all():
            continue
        if name not in match.read:
            reason = "it is not used in inference, and keeps its own value"
        elif name not in parameters:
            reason = "a buffer, which keeps its own value where the source has none"
        elif given.any():
            reason = f"{given.size - given.sum()} of its {given.size} numbers get no value"
        else:
            reason = "it gets no value"
        found.append(Unmatched("model", name, reason))
    return found


def _of_source(match: Match, all_stored: Arrays) -> list[Unmatched]:
    pairing, stored = match.pairing, match.source.stored
    reasons: dict[str, str] = {}
    for layer in (*match.constants, *pairing.missing, *pairing.wrong_shapes.values()):
        if layer.is_stock:
            reasons |= dict.fromkeys(layer.weights, "your model has no place for it")
        else:
            named = (name for name in layer.weights if not is_made_up(name) and name in all_stored)
            reasons |= dict.fromkeys(named, "your model has no weight for this constant")
    for layer, role, part in match.filling.missing_roles:
        reasons |= dict.fromkeys(part.names, f"{layer.name} has no {role}")
    for layer, partner in pairing.partners.items():
        idle = (name for name in partner.weights if not is_made_up(name) and name not in reasons)
        reasons |= dict.fromkeys(idle, f"it changes nothing, and {layer.name} has no place for it")

    for name, item in all_stored.items():
        is_weight = dtypes.is_float(item.dtype) and not is_made_up(name)
        if is_weight and name not in stored and not _is_among(item, stored):
            reasons[name] = "the imported graph lacks it, as unused or folded into others"
    used = {name for origin in match.filling.origins.values() for name in origin.sources}
    return [Unmatched("source", name, why) for name, why in reasons.items() if name not in used]


def _is_among(weight: np.ndarray, stored: Arrays) -> bool:
    """Search by value, since front ends rename, transpose and join weights."""
    if not weight.size:
        return True
    marks = weight.min(), weight.max(), weight.flat[0], weight.flat[-1]
    sizes = weight.size, 2 * weight.size, 4 * weight.size
    fitting = (item for item in stored.values() if item.size in sizes)
    return any(all(mark in item for mark in marks) for item in fitting)


def neutral(match: Match) -> list[str]:
    """A note of the layers and biases that the source lacks, which a long table would bury."""
    norms = [layer.norm.name for layer in match.ours if layer.norm]
    zeros = [
        name
        for layer in match.pairing.partners
        if layer.family not in RECURRENT and "bias" in layer.parts and layer.norm is None
        for name in layer.parts["bias"].names
        if not match.filling.origins[name].sources
    ]
    notes = {
        "The source has no BatchNorm here, as if folded, so these only pass values on": norms,
        "The source lacks these biases, so they are zero": zeros,
    }
    return [f"{text}: {listed(dict.fromkeys(names))}." for text, names in notes.items() if names]


def unshared(match: Match) -> list[str]:
    """Notes of weights that the source shares between layers and the user's model does not."""
    holders: dict[str, dict[str, None]] = {}
    for layer, partner in match.pairing.partners.items():
        if layer.is_stock and len(layer.main.names) == len(partner.main.names) == 1:
            name, source = layer.main.names[0], partner.main.names[0]
            if partner.main.array.size == getattr(match.source.stored.get(source), "size", None):
                holders.setdefault(source, {})[name] = None
    return [
        f"The source shares {source}, and your model has copies that training would part: "
        f"{', '.join(names)}."
        for source, names in holders.items()
        if len(names) > 1
    ]
