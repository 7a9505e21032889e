"""Progress and errors on standard error, and results on standard output."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import typer
from rich.console import Console, RenderableType
from rich.text import Text

from lpadp.mdp.budget import Progress, ProgressCallback
from lpadp.mdp.errors import InputError, LpadpError


@contextlib.contextmanager
def working() -> Iterator[ProgressCallback]:
    """Show progress, and turn errors into a message and an exit code."""
    console = Console(stderr=True)
    phases: set[str] = set()

    def report(progress: Progress) -> None:
        status.update(Text(f"{progress.phase}: {progress.detail}"))
        if not console.is_terminal and progress.phase not in phases:
            console.print(Text(progress.phase))
        phases.add(progress.phase)

    try:
        with console.status("Starting (a first run also compiles)") as status:
            yield report
    except (LpadpError, MemoryError) as error:
        message = str(error) if isinstance(error, LpadpError) else "out of memory"
        console.print(Text.assemble(("error: ", "bold red"), message), soft_wrap=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


def show(*parts: RenderableType) -> None:
    console = Console()
    for part in parts:
        console.print(part)


def show_json(data: dict[str, Any]) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))
