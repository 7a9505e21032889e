"""Progress and errors on standard error, and results on standard output."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import typer
from rich.console import Console, RenderableType
from rich.text import Text

from lpadp.cli import INTERRUPTED
from lpadp.runtime.errors import InputError, LpadpError, explained, users_line
from lpadp.runtime.time_limits import Progress, ProgressCallback


@contextlib.contextmanager
def working(lacking: str = "a result") -> Iterator[ProgressCallback]:
    """Show progress, and turn errors into a message and an exit code.

    What a user's model prints goes to standard error, so show results after leaving this.
    """
    console = Console(stderr=True)
    phases: set[str] = set()

    def report(progress: Progress) -> None:
        status.update(Text(f"{progress.phase}: {progress.detail}"))
        if not console.is_terminal and progress.phase not in phases:
            console.print(Text(progress.phase))
        phases.add(progress.phase)

    try:
        with (
            contextlib.redirect_stdout(sys.stderr),
            console.status("Starting (a first run also compiles)") as status,
        ):
            yield report
    except KeyboardInterrupt:
        console.print(Text(f"interrupted before there was {lacking}"), soft_wrap=True)
        raise typer.Exit(INTERRUPTED) from None
    except (Exception, SystemExit) as error:
        is_expected = isinstance(error, (LpadpError, MemoryError))
        if not is_expected and users_line(error) is None:
            raise
        console.print(Text.assemble(("error: ", "bold red"), explained(error)), soft_wrap=True)
        raise typer.Exit(1 if is_expected and not isinstance(error, InputError) else 2) from None


def show(*parts: RenderableType) -> None:
    console = Console()
    for part in parts:
        console.print(part)


def show_json(data: dict[str, Any]) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def show_long_json(data: dict[str, Any], key: str, records: Iterable[object]) -> None:
    """With a last entry `key` that lists the records, each on a line as soon as it is made."""
    print(json.dumps(data | {key: []}, indent=2, allow_nan=False).removesuffix("]\n}"), end="")
    encode = json.JSONEncoder(allow_nan=False).encode
    for number, record in enumerate(records):
        sys.stdout.write(f"{',' if number else ''}\n    {encode(record)}")
    print("\n  ]\n}")
