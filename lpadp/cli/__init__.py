"""The command line. Nothing heavy is imported until a command runs."""

from lpadp.cli.commands import app


def main() -> None:
    app(prog_name="lpadp")
