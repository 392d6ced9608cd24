"""The commands that look at models: inspect, diff and reduce."""

import typer

app = typer.Typer()
