"""Calls keep their parts, and classes are laid out as valid Python."""

import ast

from irconv.backend import ClassSource, call, suite, unless
from irconv.backends.printer import trees


def test_a_call_is_text_that_takes_more_keywords():
    layer = call("layers.Dense", 4, activation=None, use_bias=unless(True, True))
    named = layer.with_keywords(name="'head'")
    assert (named.function, named.arguments) == ("layers.Dense", (4,))
    assert ast.unparse(trees.simplify(trees.parsed(named))) == "layers.Dense(4, name='head')"
    assert "name" not in layer and call("f").with_keywords(a=1) == "f(a=1)"


def test_a_class_has_an_init_only_if_it_needs_one():
    method = suite("def twice(self):", ["if self.size:\n    return 2 * self.size"])
    assert "__init__" not in str(ClassSource("Bare", "object", [method]))
    scope = {}
    source = ClassSource("Sized", "object", [method], ["size"], members=["self.size = size"])
    exec(str(source), scope)
    assert scope["Sized"](3).twice() == 6
