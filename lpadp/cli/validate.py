"""`lpadp validate`."""

from typing import Annotated

import typer

import lpadp
from lpadp.cli import options
from lpadp.cli.cluster import connected
from lpadp.cli.outputs import check_files
from lpadp.cli.terminal import show, show_json, working


def validate(
    instance: options.Instance,
    method: Annotated[str, typer.Option(help="The approximation to judge.")] = "",
    time_limit: options.TimeLimit = None,
    seed: options.Seed = 0,
    discount: options.Discount = None,
    horizon: options.Horizon = None,
    criterion: options.CriterionName = None,
    max_states: Annotated[
        int | None, typer.Option(min=1, help="Past this many states, use a smaller copy.")
    ] = None,
    mistakes: Annotated[int, typer.Option(min=0, help="How many wrong decisions to list.")] = 10,
    report: options.Report = None,
    scheduler: options.Scheduler = None,
    as_json: options.AsJson = False,
) -> None:
    """Set an approximation beside the exact answer."""
    with working() as progress, connected(scheduler) as executor:
        check_files({"--report": report}, instance)
        model = lpadp.load(instance, discount=discount, horizon=horizon, criterion=criterion)
        from lpadp.mdp.methods import own_methods
        from lpadp.report import summary, validation

        # "auto" would solve a small model exactly, which leaves nothing to judge.
        method = method or next(iter(own_methods(model)), "alp")
        solution = lpadp.solve(
            model, method, time_limit=time_limit, seed=seed, executor=executor, progress=progress
        )
        result = lpadp.validate(
            model, solution, max_states=max_states, mistakes=mistakes, seed=seed, progress=progress
        )
        if report is not None:
            lpadp.write_report(report, solution, validation=result, seed=seed, progress=progress)
    if as_json:
        data = summary.model_data(model) | summary.solution_data(solution)
        show_json(data | validation.validation_data(result))
    else:
        tables = validation.validation_tables(result)
        show(summary.model_text(model), summary.solution_text(solution), "", tables)
