"""What surrounds the work of every command, from Python and from the command line."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from irconv import plugins
from irconv.core import privacy, process
from irconv.options import SourceOptions


@contextlib.contextmanager
def running(
    plugin_files: plugins.Files,
    *options: SourceOptions,
    arguments: Mapping[str, Any] | None = None,
) -> Iterator[None]:
    """Load the plugins, note the secrets, and restore the process's state afterwards.

    `arguments` are any further ones that the command passes to a user's code.
    """
    given = [mapping for item in options for mapping in (item.arguments, item.fix)]
    with process.preserved(), privacy.withholding(arguments, *given), plugins.loaded(plugin_files):
        yield
