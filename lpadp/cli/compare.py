"""`lpadp compare`."""

from typing import TYPE_CHECKING, Annotated

import typer

import lpadp
from lpadp.cli import options
from lpadp.cli.terminal import show, show_json, working
from lpadp.mdp.errors import InputError, positive_number, suggestion

if TYPE_CHECKING:
    from lpadp.mdp.policy import AnyPolicy


def compare(
    instance: options.Instance,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[POLICY]...",
            help="Methods, heuristics, or a static priority such as priority:q4,q1,q2,q3. "
            "The default is auto and every heuristic.",
        ),
    ] = None,
    time_limit: options.TimeLimit = None,
    seed: options.Seed = 0,
    discount: options.Discount = None,
    horizon: options.Horizon = None,
    criterion: options.CriterionName = None,
    precision: options.Precision = 0.01,
    as_json: options.AsJson = False,
) -> None:
    """Measure methods and heuristics on common random numbers."""
    with working() as progress:
        positive_number("precision", precision, below=1)
        model = lpadp.load(instance, discount=discount, horizon=horizon, criterion=criterion)
        from lpadp.mdp.policy import heuristics_of
        from lpadp.report import summary
        from lpadp.study.solve import methods_for

        rules, methods = heuristics_of(model), ["auto", *methods_for(model)]
        wanted = names or ["auto", *rules]
        policies: dict[str, AnyPolicy] = {}
        for name in wanted:
            if name.casefold() in rules:
                policies[name.casefold()] = rules[name.casefold()]
            elif name.startswith("priority:") and hasattr(model, "priority"):
                order = name.removeprefix("priority:").split(",")
                policies[name] = model.priority([queue.strip() for queue in order])
            elif name.casefold() not in methods:
                raise InputError(f"unknown policy {name!r}; {suggestion(name, [*methods, *rules])}")
        solutions = [
            lpadp.solve(
                model, name, time_limit=time_limit, seed=seed, prove=False, progress=progress
            )
            for name in dict.fromkeys(map(str.casefold, wanted))
            if name in methods
        ]
        solved = {solution.method: solution for solution in solutions}
        comparison = lpadp.compare(
            model, {**solved, **policies}, precision, seed, exact=True, progress=progress
        )
    if as_json:
        show_json(
            {
                **summary.model_data(model),
                "solutions": [summary.solution_data(solution) for solution in solutions],
                "policies": summary.comparison_data(comparison),
            }
        )
    else:
        table = summary.comparison_table(model, comparison)
        show(summary.model_text(model), *map(summary.solution_text, solutions), "", table)
