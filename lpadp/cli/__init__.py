"""The command line. Nothing heavy is imported until a command runs."""

import atexit
import gc
import io
import sys

import typer

from lpadp.cli.compare import compare
from lpadp.cli.decide import decide
from lpadp.cli.listing import list_instances
from lpadp.cli.solve import solve
from lpadp.cli.sweep import sweep
from lpadp.cli.validate import validate

_OBJECTS_PER_COLLECTION = 200_000

app = typer.Typer(
    help="Policies, measured costs and bounds for large Markov decision problems.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(solve)
app.command()(compare)
app.command()(validate)
app.command()(sweep)
app.command()(decide)
app.command("list")(list_instances)


def main() -> None:
    # Imports make many objects and little garbage. Searching them for cycles, as they load and
    # again at the exit, would take a quarter of a small solve.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A Windows pipe's code page lacks many letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="lpadp")
