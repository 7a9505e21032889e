"""The arguments that commands share."""

from typing import Annotated

import typer

from lpadp.study.methods import METHODS

Instance = Annotated[
    str,
    typer.Argument(
        metavar="INSTANCE", help="A name from `lpadp list`, or a TOML, CSV, .npz or .py file."
    ),
]
Method = Annotated[
    str, typer.Option(help=f"{', '.join(METHODS)}, or one of the family's or your own.")
]
TimeLimit = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="For the solve. Evaluation comes on top.")
]
Seed = Annotated[int, typer.Option(help="For sampling and for simulation, which stay independent.")]
Discount = Annotated[
    float | None, typer.Option(help="Discount the model's costs by this each step.")
]
Horizon = Annotated[int | None, typer.Option(help="End the model after this many steps.")]
CriterionName = Annotated[str | None, typer.Option("--criterion", help="average or total.")]
Precision = Annotated[
    float, typer.Option(help="The 95% half-width to reach, relative to the mean.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Report = Annotated[
    str | None, typer.Option(metavar="FILE", help="Write the results and plots as one HTML page.")
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Spread the work over this Dask cluster.")
]
