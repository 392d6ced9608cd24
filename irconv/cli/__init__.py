"""The `irconv` command. Nothing heavy is imported until a command runs."""

from irconv.cli.commands import app


def main() -> None:
    app(prog_name="irconv")
