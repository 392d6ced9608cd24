"""Runs a `model.py` in MXNet's Python, which has no irconv and may be as old as 3.8.

The inputs come in an open .npz file, which the outputs and the watched tensors replace. The places
of those come on standard input, and each is saved under its number. The lifeline is a pipe that
the caller holds open for as long as it lives.
"""

from __future__ import annotations

import ast
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np


def _end_with_caller(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(1)


def main(path: str, exchange: str, lifeline: str) -> None:
    """Run the model at `path`. The other arguments are file descriptors."""
    threading.Thread(target=_end_with_caller, args=(int(lifeline),), daemon=True).start()
    import mxnet

    places: dict[tuple, list] = {}
    for number, place in enumerate(json.load(sys.stdin)):
        places.setdefault(tuple(place["span"]), []).append((str(number), place.get("result")))
    seen = {}

    def watch(span: tuple, result: Any) -> Any:
        seen.update({k: (result if i is None else result[i]).asnumpy() for k, i in places[span]})
        return result

    class Watching(ast.NodeTransformer):
        def visit(self, node: Any) -> Any:
            self.generic_visit(node)
            ends = "lineno", "col_offset", "end_lineno", "end_col_offset"
            span: Any = tuple(getattr(node, end, 0) for end in ends)
            if isinstance(node, ast.expr) and span in places:
                return ast.Call(ast.Name("_watch", ast.Load()), [ast.Constant(span), node], [])
            return node

    tree = ast.fix_missing_locations(Watching().visit(ast.parse(Path(path).read_bytes())))
    module: dict[str, Any] = {"__file__": path, "__name__": "model", "_watch": watch}
    exec(compile(tree, path, "exec"), module)
    file = os.fdopen(int(exchange), "r+b")
    file.seek(0)
    with np.load(file) as given:
        results = module["load"]()(*[mxnet.nd.array(x, dtype=x.dtype) for x in given.values()])
    results = results if isinstance(results, (tuple, list)) else [results]
    with file:
        file.seek(0)
        file.truncate()
        np.savez(file, *[y.asnumpy() for y in results], **seen)


if __name__ == "__main__":
    main(*sys.argv[1:])
