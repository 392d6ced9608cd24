"""The transfer command."""

import typer

app = typer.Typer()
