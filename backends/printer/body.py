"""Makes a function's statements readable, by inlining short results and reusing variables."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx_ir as ir

from irconv.backends.printer import block_loops, carried, scheduling
from irconv.backends.printer.statements import PREFIX, Statement, count_variables, variables
from irconv.backends.printer.trees import parsed, parsed_statements, replace_names, simplify
from irconv.backends.printer.variable_names import name_variables
from irconv.core.names import Namespace

LONGEST_LINE = 80  # characters of a statement after inlining
DEEPEST_CALL = 3
_VIEWS = "unflatten", "unsqueeze"  # methods that add too little to count as a level


class Body:
    """The statements of one function. Variables are numbered until `finish` names them."""

    def __init__(self, statements: Sequence[Statement] = ()) -> None:
        self.statements = list(statements)
        self._count = 0
        self._makers: dict[str, tuple[Statement, int]] = {}

    def variable(self) -> str:
        """A new numbered variable."""
        self._count += 1
        return f"{PREFIX}{self._count}"

    def assign(self, targets: Sequence[str], code: str, may_inline: bool = True) -> ast.expr:
        """Append an assignment, and return the tree of its right side."""
        (tree,) = parsed_statements(f"{', '.join(targets)} = {code}")
        assert isinstance(tree, ast.Assign)
        self.statements.append(Statement(tree, may_inline and len(targets) == 1))
        self._makers |= {name: (self.statements[-1], i) for i, name in enumerate(targets)}
        return tree.value

    def hint(self, variable: str, name: str) -> None:
        """Suggest a name for the variable. It is used unless another live variable has it."""
        if variable in self._makers:
            statement, position = self._makers[variable]
            statement.hints[position] = name

    def describe(self, variable: str, value: ir.Value) -> None:
        """Say which tensor the variable holds. Its name may come from that."""
        if variable in self._makers:
            statement, position = self._makers[variable]
            statement.values.setdefault(position, value)

    def add(self, code: str) -> None:
        """Append statements that are never inlined."""
        self.statements += [Statement(tree, False) for tree in parsed_statements(code)]

    def choose(self, test: str, first: list[Statement], second: list[Statement]) -> None:
        """Add an `if`. Each branch ends with an assignment to the same variables.

        Where the second only passes a variable on, that is done beforehand and needs no `else`.
        """
        match [item.tree for item in second]:
            case [ast.Assign([ast.Name(result)], ast.Name(given))] if given.startswith(PREFIX):
                for name in (name for item in first for name in variables(item.tree)):
                    name.id = result if name.id == given else name.id
                self.statements.append(second.pop())
        tree = ast.If(parsed(test), [s.tree for s in first], [s.tree for s in second])
        self.statements.append(Statement(tree, False, branches=[first, second]))

    def repeat(self, header: str, steps: list[Statement]) -> None:
        """Add a `for` loop, unless it does nothing."""
        (tree,) = parsed_statements(f"{header}: pass")
        assert isinstance(tree, ast.For)
        tree.body = [step.tree for step in steps]
        if steps:
            self.statements.append(Statement(tree, False, branches=[steps]))

    def finish(
        self,
        parameters: Mapping[str, str],
        taken: Iterable[str] = (),
        spell_loop: block_loops.Spelling = lambda loop: None,
    ) -> list[ast.stmt]:
        """Inline and name the variables. `parameters` names those that are never assigned."""
        for statement in self.statements:
            simplify(statement.tree)
            _finish_branches(statement)
        self.statements = scheduling.regrouped(scheduling.without_unused(self.statements))
        self.statements = block_loops.reroll(self.statements, spell_loop)
        _free_names(self.statements, parameters.values())
        kept = self._inlined()
        name_variables(kept, parameters, taken)
        return _simplified([statement.tree for statement in kept])

    def _inlined(self) -> list[Statement]:
        reads, stores = (count_variables(self.statements, kind) for kind in (ast.Load, ast.Store))
        kept: list[Statement] = []
        for statement in self.statements:
            while kept and _may_take(statement, kept[-1]):
                earlier = kept[-1].tree
                assert isinstance(earlier, ast.Assign)
                name = next(variables(earlier, ast.Store)).id
                is_used_once = reads[name] == stores[name] == 1
                if not is_used_once or not _inline(statement.tree, name, earlier.value):
                    break
                taken = kept.pop()
                statement.calls_block |= taken.calls_block
                statement.calls_layer |= taken.calls_layer
            kept.append(statement)
        return kept


def _finish_branches(statement: Statement) -> None:
    """Inline within an `if` or a `for`, and reuse the variables that are local to them."""
    for branch, field in zip(statement.branches, ("body", "orelse"), strict=False):
        for inner in branch:
            _finish_branches(inner)
        is_loop = isinstance(statement.tree, ast.For)
        needed = (scheduling.without_unused(branch) or branch) if is_loop else branch
        trees = [inner.tree for inner in Body(needed)._inlined()]
        results = {name.id for tree in trees[-1:] for name in variables(tree, ast.Store)}
        trees = carried.updated_early(trees) if is_loop else trees
        last_read = {name.id: i for i, tree in enumerate(trees) for name in variables(tree)}
        own: dict[str, str] = {}
        for index, tree in enumerate(trees[:-1]):
            stored = [name.id for name in variables(tree, ast.Store)]
            is_plain = isinstance(tree, ast.Assign) and len(stored) == 1
            ending = (n.id for n in variables(tree) if n.id in own and last_read[n.id] == index)
            if is_plain and stored[0] not in results:
                own[stored[0]] = own.get(next(ending, ""), stored[0])
        match trees[-2:]:
            case [ast.Assign([ast.Name(made)]) as maker, ast.Assign(targets, ast.Name(read))] if (
                made == read and made not in results
            ):
                maker.targets = targets
                del trees[-1]
        for tree in trees:
            for name in (*variables(tree), *variables(tree, ast.Store)):
                name.id = own.get(name.id, name.id)
        setattr(statement.tree, field, trees)


def _may_take(statement: Statement, earlier: Statement) -> bool:
    tree, made = statement.tree, earlier.tree
    if isinstance(tree, ast.Return) and isinstance(tree.value, ast.Name):
        return isinstance(made, ast.Assign) and isinstance(made.targets[0], ast.Name)
    if earlier.hints or (statement.calls_block and earlier.calls_block):
        return False
    if statement.calls_layer and earlier.calls_layer and _call_depth(made, {}) > 1:
        return False  # a layer and its activation keep a line of their own
    return earlier.may_inline and isinstance(tree, ast.Assign | ast.Return)


def _inline(tree: ast.stmt, name: str, value: ast.expr) -> bool:
    if all(read.id != name for read in variables(tree)) or _is_conditional(tree):
        return False
    is_bare = isinstance(tree, ast.Return) and isinstance(tree.value, ast.Name)
    if not is_bare and len(ast.unparse(tree)) + len(ast.unparse(value)) > LONGEST_LINE:
        return False
    if not is_bare and _call_depth(tree, {name: _call_depth(value, {})}) > DEEPEST_CALL:
        return False

    replace_names(tree, {name: value}.get)
    return True


def _is_conditional(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.IfExp) for node in ast.walk(tree))


def _call_depth(tree: ast.AST, inlined: Mapping[str, int]) -> int:
    if isinstance(tree, ast.Name):
        return inlined.get(tree.id, 0)
    below = max((_call_depth(child, inlined) for child in ast.iter_child_nodes(tree)), default=0)
    return below + (isinstance(tree, ast.Call) and getattr(tree.func, "attr", "") not in _VIEWS)


def _choice_for(name: str, trees: Sequence[ast.stmt]) -> ast.expr | None:
    """The conditional expression that the last statement assigns to the variable."""
    match trees[-1:]:
        case [ast.Assign([ast.Name(target)], ast.IfExp() as code)] if target == name:
            return code
    return None


def _simplified(trees: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Drop `x = x`, and choose between `if` statements and conditional expressions."""
    found: list[ast.stmt] = []
    for tree in trees:
        match tree:
            case ast.Assign([ast.Name(target)], ast.Name(source)) if target == source:
                pass
            case ast.Assign([ast.Name(target)], ast.IfExp(test, code, ast.Name(source))) if (
                target == source
            ):
                tree.value, last = code, found[-1] if found else None
                if isinstance(last, ast.If) and ast.dump(last.test) == ast.dump(test):
                    last.body.append(tree)
                else:
                    found.append(ast.If(test, [tree], []))
            case ast.If(test, [ast.Assign([ast.Name()], code) as one], [ast.Assign(_, other)]) if (
                len(ast.unparse(code)) + len(ast.unparse(other)) < LONGEST_LINE - 20
            ):
                one.value = ast.IfExp(test, code, other)
                found.append(one)
            case ast.Return(ast.Name(name)) if chosen := _choice_for(name, found):
                found[-1] = ast.Return(chosen)
            case _:
                found.append(tree)
    return found


def _free_names(statements: Sequence[Statement], wanted: Collection[str]) -> None:
    """Rename the counters and items of loops that would hide a parameter."""
    nodes = [x for item in statements for x in ast.walk(item.tree) if isinstance(x, ast.Name)]
    clashing = {x.id for x in nodes if isinstance(x.ctx, ast.Store)}.intersection(wanted)
    taken = Namespace([*wanted, *(x.id for x in nodes)])
    renamed = {name: taken.claim(name) for name in sorted(clashing)}
    for node in nodes:
        node.id = renamed.get(node.id, node.id)
