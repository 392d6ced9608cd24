"""Turns lookup tables with integer keys into searches of constants."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from irconv.frontends.tensorflow.body import Body, NodeDef, become, operands


class Table(NamedTuple):
    """The contents of a table, sorted by key."""

    keys: np.ndarray
    values: np.ndarray


def find(body: Body) -> list[str]:
    """The tables from integers to numbers that the body only looks things up in."""
    readers = body.readers()
    return [
        node.name
        for node in body.find("HashTableV2")
        if tf.as_dtype(node.attr["key_dtype"].type).is_integer
        and node.attr["value_dtype"].type != tf.string
        and all(reader.op == "LookupTableFindV2" for reader in readers[node.name])
    ]


def export(body: Body, table: NodeDef) -> list[str]:
    """Add a node that reads the table, and return its keys' and values' tensors."""
    types = {"Tkeys": table.attr["key_dtype"].type, "Tvalues": table.attr["value_dtype"].type}
    node = body.add(f"{table.name}/export")
    become(node, "LookupTableExportV2", [f"{table.name}:0"], **types)
    return [f"{node.name}:0", f"{node.name}:1"]


def sort(keys: np.ndarray, values: np.ndarray) -> Table:
    order = np.argsort(keys)
    return Table(keys[order], values[order])


def fill(running: Any, tables: Mapping[str, Table]) -> None:
    """Fill those of the tables that exist in the session's graph."""
    with running.graph.as_default():
        for operation in running.graph.get_operations():
            if (table := tables.get(operation.name)) is not None:
                handle, contents = operation.outputs[0], table._asdict()
                running.run(tf.raw_ops.LookupTableImportV2(table_handle=handle, **contents))


def freeze(body: Body, tables: Mapping[str, Table]) -> None:
    """Replace each lookup in these tables."""
    if not tables:
        return
    replacements = {}
    with (graph := body.imported()).as_default():
        for node in body.find("LookupTableFindV2"):
            if (table := tables.get(body.producer(node.input[0]).name)) is not None:
                x, default = map(graph.get_tensor_by_name, operands(node)[1:])
                with graph.name_scope(f"{node.name}/"):
                    replacements[f"{node.name}:0"] = _look_up(table, x, default).name
    body.extend(graph, replacements)


def _look_up(table: Table, x: Any, default: Any) -> Any:
    if not len(table.keys):
        return tf.fill(tf.shape(x), default)
    row = tf.reshape(x, [1, -1])
    counts = tf.raw_ops.UpperBound(sorted_inputs=table.keys[None], values=row, out_type=tf.int64)
    places = tf.reshape(tf.maximum(counts - 1, 0), tf.shape(x))
    is_known = tf.equal(x, tf.gather(table.keys, places))
    return tf.where(is_known, tf.gather(table.values, places), default)
