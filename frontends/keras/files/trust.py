"""Checks a file's config for anything that could run code, before Keras sees it."""

from __future__ import annotations

import builtins
import contextlib
import importlib
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from irconv.core.errors import SourceError
from irconv.frontends.keras.files.safe_functions import FUNCTIONS
from irconv.frontends.tensorflow.graph.safe_operators import HARMLESS as OPERATORS

_RUN_ANYTHING = {
    *("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"),
    *("ClassMethod", "InstanceMethod", "InstanceProperty"),
}
_CLASS_MODULES = re.compile(
    r"(tf_)?keras(\.(src\.)?(activations|applications|constraints|dtype_policies|engine"
    r"|initializers|layers|legacy\.layers|losses|metrics|mixed_precision|models|ops|optimizers"
    r"|quantizers|regularizers)(\.\w+)*)?"
)
_FUNCTION_MODULES = re.compile(
    r"(tf_)?keras\.(src\.)?(activations(\.activations)?|ops(\.(math|nn|numpy))?"
    r"|losses(\.losses)?|metrics)"
)


def how_to_supply(name: str) -> str:
    """The advice for a class or function that Keras cannot find."""
    return f"Pass its definition from Python: irconv.build(..., custom_objects={{{name!r}: ...}})."


def check(
    path: Path, config: dict[str, Any], supplied: Collection[str], reads_other_files: bool
) -> None:
    """Refuse an untrusted file that holds code, names foreign code or reads other files."""
    advice = "If you trust where the file came from, pass --trust."
    if reads_other_files:
        raise SourceError(f"{path} takes data from other files on this machine.\n{advice}")
    for item in _dictionaries(config):
        if (carried := _carried_code(item)) is not None:
            risk = f"{path} holds {carried}, which may run code or touch files."
            raise SourceError(f"{risk}\n{advice}")
        if (name := _foreign_name(item, supplied)) is not None:
            raise SourceError(
                f"{path} uses {name!r} from the module {item['module']!r}, which is not Keras's.\n"
                f"{how_to_supply(name)} Or, to let the file import that module, pass --trust."
            )


def import_named(config: dict[str, Any], supplied: Collection[str]) -> dict[str, Any]:
    """Import the classes and functions that a trusted file names, where possible."""
    found = {}
    for item in _dictionaries(config):
        if (name := _foreign_name(item, supplied)) is not None:
            with contextlib.suppress(ImportError, AttributeError):
                module = importlib.import_module(item["module"])
                found[_lookup_key(item)] = getattr(module, name.rpartition(">")[2])
    return found


def _dictionaries(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    pending: list[Any] = [config | {"compile_config": None}]  # the model is not compiled
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield item
            pending += item.values()
        elif isinstance(item, list):
            pending += item


def _carried_code(item: dict[str, Any]) -> str | None:
    settings = item.get("config")
    settings = settings if isinstance(settings, dict) else {}
    # Keras finds a class by either name.
    for kind in (str(item.get("class_name")), str(item.get("registered_name"))):
        if kind in _RUN_ANYTHING:
            named = f" named {settings['name']!r}" if "name" in settings else ""
            return f"a {kind.strip('_')}{named}"
        if kind.endswith("OpLambda") and not _is_harmless_function(str(settings.get("function"))):
            return f"a call of TensorFlow's {settings.get('function')!r}"
        if kind == "TensorFlowOpLayer" and not _is_harmless_node(settings.get("node_def")):
            return f"the TensorFlow node {settings.get('name')!r}"
    if any(key.endswith("_type") and how in ("lambda", "function") for key, how in item.items()):
        return "a Python function"
    if isinstance(item.get("vocabulary"), str):
        return "the path of a vocabulary"
    return None


def _is_harmless_function(symbol: str) -> bool:
    return symbol.removeprefix("compat.v1.") in FUNCTIONS


def _is_harmless_node(node: Any) -> bool:
    """A node that names a function or a file is unsafe, whatever its operator."""
    if not isinstance(node, dict) or str(node.get("op")) not in OPERATORS:
        return False
    return not any({"func", "vocab_file"} & set(item) for item in _dictionaries(node))


def _is_function(item: dict[str, Any]) -> bool:
    return item.get("class_name") == "function"


def _lookup_key(item: dict[str, Any]) -> str:
    """The key that Keras looks up among the custom objects, before it imports anything."""
    return str(item.get("config") if _is_function(item) else item.get("registered_name"))


def _foreign_name(item: dict[str, Any], supplied: Collection[str]) -> str | None:
    """The name of a class or function that Keras would have to find outside its own layers."""
    if not item.get("module") or "class_name" not in item or _lookup_key(item) in supplied:
        return None
    module, name = str(item["module"]), str(item["config" if _is_function(item) else "class_name"])
    if _is_function(item) and module == "builtins":  # how Keras marks its own activations
        is_own = not hasattr(builtins, name)
    else:
        modules = _FUNCTION_MODULES if _is_function(item) else _CLASS_MODULES
        is_own = bool(modules.fullmatch(module))
    is_plain = "." not in name + str(item.get("registered_name"))  # a dot reaches other modules
    return None if is_own and is_plain else name
