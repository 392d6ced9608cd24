"""The names and keywords that programs rely on."""

import inspect

import pytest
import typer.main

import irconv
from irconv.cli.commands import app

COMMANDS = ["build", "verify", "inspect", "diff", "reduce", "transfer", "batch"]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_function_takes_the_options_of_its_command(name):
    flags = {x.name for x in typer.main.get_command(app).commands[name].params}
    keywords = set(inspect.signature(getattr(irconv, name)).parameters)
    assert keywords - {"check"} == flags - {"as_json", "debug"}


@pytest.mark.parametrize("name", COMMANDS)
def test_the_class_of_a_result_can_be_imported(name):
    result = inspect.signature(getattr(irconv, name)).return_annotation
    assert result in irconv.__all__ and getattr(irconv, result).__name__ == result


def test_every_public_name_exists():
    assert all(hasattr(irconv, name) for name in irconv.__all__)
    assert not hasattr(irconv, "Nothing")
