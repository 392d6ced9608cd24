"""Checks on the HDF5 file that holds a model's weights, alone or inside a `.keras` archive."""

from __future__ import annotations

import contextlib
import io
import math
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from irconv.core import dtypes, work_limits
from irconv.core.errors import SourceError
from irconv.frontends.keras import internals, versions
from irconv.frontends.keras.isolation import Interception

_MEMBER = "model.weights.h5"
_TRAINING_STATE = re.compile(r"optimi[sz]er|metric|loss", re.IGNORECASE)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Open an HDF5 file, or the one inside a `.keras` archive. Yields None if that has none."""
    h5py = versions.load_module("h5py")
    with path.open("rb") as start:
        is_archive = start.read(2) == b"PK"
    if not is_archive:
        with h5py.File(path, "r") as file:
            yield file
        return
    with zipfile.ZipFile(path) as archive:  # a member is slow to seek in, so it is read whole
        contents = archive.read(_MEMBER) if _MEMBER in archive.namelist() else None
    if contents is None:
        yield None
        return
    with h5py.File(io.BytesIO(contents), "r") as file:
        yield file


def reads_other_files(file: Any) -> bool:
    """Whether an HDF5 file has external links, or external or virtual datasets."""
    h5py = versions.load_module("h5py")

    def points_outside(name: str, link: Any) -> bool | None:
        if isinstance(link, h5py.HardLink) and isinstance(item := file[name], h5py.Dataset):
            return bool(item.external or item.is_virtual) or None
        return isinstance(link, h5py.ExternalLink) or None  # h5py stops at any result but None

    return bool(file.visititems_links(points_outside))


def refuse_leftovers(path: Path, model: Any, advice: str) -> None:
    """Refuse stored weights that no layer took, which Keras would skip in silence.

    Arrays are paired with variables by size, since their paths differ between versions.
    """
    if not all(map(_stores_only_variables, internals.all_layers(model))):
        return
    with opened(path) as file:
        stored = {} if file is None else _weight_sizes(file)
    variables = [v for owner in (model, *model.metrics) for v in owner.variables]
    if surplus := Counter(stored.values()) - Counter(math.prod(v.shape) for v in variables):
        names = [name for name, size in stored.items() if size in surplus]
        raise SourceError(
            f"{path} holds weights that no layer of the loaded model takes, among "
            f"{', '.join(names[:6])}.\n{advice}"
        )


def _stores_only_variables(layer: Any) -> bool:
    """A lookup table, or a layer with a loader of its own, may read more than its variables."""
    is_table = hasattr(layer, "get_vocabulary")
    return not is_table and versions.is_stock_method(layer, "load_own_variables")


def _weight_sizes(file: Any) -> dict[str, int]:
    """The size of each weight, by path, without scalars, optimiser state and metrics."""
    items: dict[str, Any] = {}
    file.visititems(items.__setitem__)
    arrays = {name: item for name, item in items.items() if hasattr(item, "dtype")}
    optimisers = tuple(  # under any name, an optimiser starts with its step count
        name.removesuffix("0")
        for name, item in arrays.items()
        if name.endswith("/vars/0") and item.shape == () and dtypes.is_integer(item.dtype)
    )
    return {
        name: item.size
        for name, item in arrays.items()
        if item.shape and dtypes.is_float(item.dtype)
        if not (name.startswith(optimisers) or _TRAINING_STATE.search(name))
    }


@contextlib.contextmanager
def limited_to_file_size(keras: versions.Keras, path: Path) -> Iterator[None]:
    """Refuse weights that the file cannot hold. Keras allocates all before it reads any."""
    subject, stored, asked = f"The weights that {path} describes", _unzipped_size(path), 0

    def count(add_weight: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal asked
        shapes = (x for x in (kwargs.get("shape"), *args[:2]) if not isinstance(x, str | None))
        with contextlib.suppress(TypeError, ValueError):  # Keras reports a wrong shape
            asked += 4 * math.prod(map(int, next(shapes, ())))
        work_limits.check_unpacked(subject, asked, stored)
        return add_weight(layer, *args, **kwargs)

    try:
        with Interception(keras, {"add_weight": count}):
            yield
    except SourceError:  # by now Keras may have wrapped the cause in errors of its own
        work_limits.check_unpacked(subject, asked, stored)
        raise


def _unzipped_size(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())
