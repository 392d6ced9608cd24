"""Keeps frameworks out of the main process, whose memory would count towards its children's."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


def isolated(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call the function in a fresh process. An exception there is raised here."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _silence) as pool:
        return pool.submit(function, *arguments).result()


def _silence() -> None:
    """The frameworks' notices would land among the rows of a table."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
