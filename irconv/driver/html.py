"""`--html`: checks where the page may go, and starts it."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from irconv.core.errors import UsageError
from irconv.core.files import output_file
from irconv.driver import machine
from irconv.options import CheckOptions

if TYPE_CHECKING:
    from irconv.debug.page import Page


def check(options: CheckOptions, models: Iterable[object]) -> None:
    """Refuse to replace another kind of file. Not even `force` replaces one that is read."""
    if (page := options.html) is None:
        return
    output_file.check_kind(page, "web page of irconv's", _is_page, options.force)
    if page.exists() and not _is_page(page):
        own = options.weights, options.custom_objects, options.data, options.edit
        texts = [str(x) for x in (*models, *options.plugins, *own) if isinstance(x, str | Path)]
        texts += [text.rpartition(":")[0] for text in texts]  # the file of net.py:Net
        texts += [str(Path(x).parent) for x in texts if x.endswith(".index.json")]  # its shards
        if any(_belongs_to(page.resolve(), Path(text).resolve()) for text in texts if text):
            message = f"{page} is one of the files being read. Choose another --html."
            raise UsageError(message, option="html")
    machine.require("--html", ("jinja2", "pygments", "pygraphviz"), "html")


def start(options: CheckOptions, title: str) -> Page | None:
    """An empty page, if one is asked for."""
    if options.html is None:
        return None
    from irconv.debug.page import Page

    return Page(options.html, title)


def pointer(options: CheckOptions) -> str:
    """For the end of an error's message."""
    return f"\nThe page is {options.html}." if options.html else ""


def _belongs_to(file: Path, model: Path) -> bool:
    """The files of a checkpoint, and external data, add to the model's name."""
    return file.is_relative_to(model) or str(file).startswith(f"{model}.")


def _is_page(path: Path) -> bool:
    head = output_file.head(path)
    return head.startswith(b"<!DOCTYPE html>") and b'<header id="verdict"' in head
