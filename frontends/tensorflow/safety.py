"""The operators through which a graph can touch files, reach the network or run Python."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from irconv.core.errors import SourceError

_OUTSIDE = re.compile(
    r"PyFunc|File|Reader|Dataset|Rpc|RPC|Remote|Checkpoint|Snapshot|BigQuery|Bigtable|^Gcs|>"
    r"|^(Save|Restore|Write|Debug|Collective|_?Send|_?Recv|Abort|XlaHost)"
    r"|SummaryWriter|SummaryDbWriter|ImportEvent|ImmutableConst|LoadAndRemap|VocabRemapping"
    r"|RecordInput"
)
_RESTORING = ("Restore", "RestoreSlice", "RestoreV2", "ShardedFilename", "ShardedFilespec")
_HARMLESS = ("DebugGradientIdentity", "DebugGradientRefIdentity")


def reaches_outside(node: Any) -> bool:
    if node.op == "PrintV2":
        return "output_stream" in node.attr and node.attr["output_stream"].s.startswith(b"file:")
    return node.op not in _HARMLESS and bool(_OUTSIDE.search(node.op))


def refuse_untrusted(nodes: Iterable[Any], restoring: bool = False) -> None:
    """`restoring` allows what a saver needs to read its own checkpoint."""
    allowed = _RESTORING if restoring else ()
    found = {n.op: n.name for n in nodes if reaches_outside(n) and n.op not in allowed}
    if found:
        listing = ", ".join(f"{operator} {name!r}" for operator, name in found.items())
        raise SourceError(
            f"The graph can touch files or run code, through {listing}.\n"
            "If you trust whoever made it, add --trust. If these nodes only feed the model, name "
            "the tensor after them with --input."
        )
