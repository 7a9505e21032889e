"""The commands, gathered into one program."""

import typer

from lpadp.cli.compare import compare
from lpadp.cli.decide import decide
from lpadp.cli.listing import list_instances
from lpadp.cli.solve import solve
from lpadp.cli.sweep import sweep
from lpadp.cli.validate import validate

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
