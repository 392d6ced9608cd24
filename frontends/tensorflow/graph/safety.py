"""Keeps a graph that is not trusted from touching files, reaching the network or running Python."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from irconv.core.errors import SourceError
from irconv.frontends.tensorflow.graph.safe_operators import HARMLESS

_RESTORING = ("Restore", "RestoreSlice", "RestoreV2", "ShardedFilename", "ShardedFilespec")
_STREAMS = (b"stdout", b"stderr", b"log(info)", b"log(warning)", b"log(error)")


def is_harmless(node: Any) -> bool:
    """Whether a NodeDef is known to do nothing but compute."""
    if node.op == "PrintV2":  # its stream can also be a file
        return "output_stream" not in node.attr or node.attr["output_stream"].s in _STREAMS
    return node.op in HARMLESS


def refuse_untrusted(
    nodes: Iterable[Any], functions: Collection[str] = (), restoring: bool = False
) -> None:
    """Refuse all nodes but harmless ones.

    A node may also call one of `functions`, whose nodes must be among `nodes`. `restoring` allows
    what a saver needs to read its own checkpoint.
    """
    allowed = {*functions, *(_RESTORING if restoring else ())}
    found = {n.op: n.name for n in nodes if not is_harmless(n) and n.op not in allowed}
    if found:
        listing = ", ".join(f"{operator} {name!r}" for operator, name in found.items())
        raise SourceError(
            f"The graph may touch files or run code, through {listing}.\n"
            "If you trust whoever made it, add --trust. If these nodes only feed the model, name "
            "the tensor after them with --input."
        )
