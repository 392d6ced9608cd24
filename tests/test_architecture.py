"""Imports point one way, with no circle. Those inside functions and for type checking count too."""

import ast
import graphlib
from pathlib import Path

import onnx

from irconv.passes import manager
from irconv.passes.decompose.registry import DECOMPOSITIONS

ROOT = Path(__file__).parents[1]
STAGES = ("frontends", "passes", "backends")
# A module may import from its own part, and from any part on a later line.
LAYERS = [
    ["cli", ""],
    ["api"],
    ["batching"],
    ["driver"],
    ["debug", "matching"],
    ["options"],
    ["verification"],
    ["plugins"],
    ["backends.gluon"],  # it is written as a plugin would be
    ["backend"],
    STAGES,
    ["core"],
]


def parsed_modules():
    for top in ("irconv", *STAGES):
        for path in (ROOT / top).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            parts = [part for part in parts if part not in ("irconv", "__init__")]
            yield ".".join(parts), ast.parse(path.read_text())


def imported_by(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:  # only gluon has relative ones
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_module(dotted):
    name = dotted.removeprefix("irconv").removeprefix(".")
    return name if name in MODULES else name.rpartition(".")[0]


def part_of(module):
    return "backends.gluon" if module.startswith("backends.gluon") else module.partition(".")[0]


MODULES = dict(parsed_modules())
IMPORTS = {
    name: {own_module(x) for x in imported_by(tree) if x.partition(".")[0] == "irconv"} - {name}
    for name, tree in MODULES.items()
}


def test_imports_point_down():
    depth = {part: index for index, parts in enumerate(LAYERS) for part in parts}
    upward = [
        f"{name} imports {other}"
        for name, others in IMPORTS.items()
        for other in others
        if part_of(name) != part_of(other) and depth[part_of(other)] <= depth[part_of(name)]
    ]
    assert upward == []


def test_imports_have_no_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(MODULES)


def test_the_package_holds_only_its_public_surface():
    found = {path.stem for path in (ROOT / "irconv").glob("*.py")}
    assert found == {"__init__", "api", "backend", "options", "plugins"}


def test_one_function_runs_the_passes():
    callers = [name for name, tree in MODULES.items() if "manager.run(" in ast.unparse(tree)]
    assert callers == ["driver.compile"]


def test_the_architecture_page_lists_every_default_pass():
    page = (ROOT / "docs/architecture.md").read_text()
    assert [name for name in manager.DEFAULT_ORDER if f"`{name}`" not in page] == []


def test_decompositions_name_real_operators():
    """A misspelt name, or one without its domain, would never match a node."""
    known = {schema.name for schema in onnx.defs.get_all_schemas_with_history()}
    known.add("SimplifiedLayerNormalization")  # onnxruntime's, in the standard domain
    assert {name for name in DECOMPOSITIONS.entries if "." not in name} - known == set()
