"""Keras's private attributes are read in one module, so that an upgrade has one file to review."""

import ast
from pathlib import Path

import irconv.frontends.keras


def test_only_internals_reads_private_attributes():
    found = {
        path.name
        for path in Path(irconv.frontends.keras.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"
        if node.attr.startswith("_") and not node.attr.endswith("__")
    }
    assert found == {"internals.py"}
