"""Swaps the code of the functions that tested or fixed a size for their `symbolic_code` form."""

from __future__ import annotations

import ast
import contextlib
import gc
import linecache
import traceback
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType

from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import uninteresting_files

from irconv.frontends.pytorch.failures import model_line
from irconv.frontends.pytorch.sizes import symbolic_code
from irconv.frontends.pytorch.tracing import capture

Line = tuple[str, int]  # a file's path, and a line's number


def guard_lines(program: ExportedProgram) -> set[Line]:
    """The lines of the model's own code at which PyTorch recorded a guard."""
    mode = detect_fake_mode(list(capture.inputs(program).values()))
    guards = mode.shape_env.guards if mode and mode.shape_env else []
    frames = (guard.sloc.framework_loc for guard in guards)
    own_frames = (x for x in frames if isinstance(x, traceback.FrameSummary) and model_line(x))
    return {(frame.filename, frame.lineno or 0) for frame in own_frames}


@contextlib.contextmanager
def rewritten(lines: Collection[Line]) -> Iterator[bool]:
    """Inside, the functions that hold these lines are rewritten. Yields whether any changed."""
    swaps: dict[tuple[str, CodeType], CodeType] = {}
    for path in {path for path, _ in lines}:
        numbers = [number for own, number in lines if own == path]
        swaps |= {(path, old): new for old, new in _recompiled(path, numbers)}
    uninteresting_files().add(symbolic_code.__file__)  # or the model's guards would be placed there
    functions = [x for x in gc.get_objects() if type(x) is FunctionType] if swaps else []
    has_changed = False
    with contextlib.ExitStack() as stack:
        for function in functions:
            # Code objects compare by content, so a file that was edited since has no match.
            if new := swaps.get((function.__code__.co_filename, function.__code__)):
                stack.enter_context(_swapped(function, new))
                has_changed = True
        yield has_changed


@contextlib.contextmanager
def _swapped(function: FunctionType, code: CodeType) -> Iterator[None]:
    before, scope = function.__code__, function.__globals__
    is_known = symbolic_code.HELPERS in scope
    function.__code__, scope[symbolic_code.HELPERS] = code, symbolic_code.MODULE
    try:
        yield
    finally:
        function.__code__ = before
        if not is_known:
            del scope[symbolic_code.HELPERS]


def _recompiled(path: str, lines: Collection[int]) -> Iterator[tuple[CodeType, CodeType]]:
    """The old and the new code of each function that changes.

    The whole file is compiled, and never run, so that closures and private names stay the same.
    """
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
        old = _functions(compile(tree, path, "exec", dont_inherit=True))
        for function in _outermost(tree):
            if any(function.lineno <= line <= (function.end_lineno or 0) for line in lines):
                function.body = [symbolic_code.Rewriter().visit(x) for x in function.body]
        new = _functions(compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True))
    except SyntaxError:  # a notebook's magic command, or a place where `:=` is not allowed
        return
    for key, code in old.items():
        if key in new and new[key] != code and new[key].co_freevars == code.co_freevars:
            yield code, new[key]


def _outermost(tree: ast.AST) -> Iterator[ast.FunctionDef]:
    for node in ast.iter_child_nodes(tree):
        yield from [node] if isinstance(node, ast.FunctionDef) else _outermost(node)


def _functions(code: CodeType) -> dict[tuple[str, int], CodeType]:
    """The named functions at any depth, by their names and first lines."""
    found = {} if code.co_name.startswith("<") else {(code.co_qualname, code.co_firstlineno): code}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            found |= _functions(inner)
    return found
