"""`lpadp solve`."""

from typing import TYPE_CHECKING, Annotated

import typer

import lpadp
from lpadp.cli import options
from lpadp.cli.cluster import connected
from lpadp.cli.outputs import check_files
from lpadp.cli.terminal import show, show_json, working
from lpadp.mdp.errors import positive_number

if TYPE_CHECKING:
    from lpadp.mdp.solution import Solution


def _save(solution: "Solution", path: str) -> None:
    try:
        solution.save(path)
    except KeyboardInterrupt:  # One Ctrl-C must not lose the solve.
        solution.save(path)
        raise


def solve(
    instance: options.Instance,
    method: options.Method = "auto",
    time_limit: options.TimeLimit = None,
    seed: options.Seed = 0,
    discount: options.Discount = None,
    horizon: options.Horizon = None,
    criterion: options.CriterionName = None,
    precision: options.Precision = 0.01,
    heuristics: Annotated[bool, typer.Option(help="Measure the model's heuristics too.")] = True,
    start: Annotated[
        str | None, typer.Option(metavar="FILE", help="Begin from this saved solution.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Save the solution, for `lpadp decide`.")
    ] = None,
    policy_out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write each state's action and value as CSV.")
    ] = None,
    report: options.Report = None,
    scheduler: options.Scheduler = None,
    as_json: options.AsJson = False,
) -> None:
    """Find a policy, and measure it beside the usual heuristics."""
    with working() as progress, connected(scheduler) as executor:
        positive_number("precision", precision, below=1)
        check_files({"--out": out, "--policy-out": policy_out, "--report": report}, instance, start)
        model = lpadp.load(instance, discount=discount, horizon=horizon, criterion=criterion)
        from lpadp.mdp.listing import table_states
        from lpadp.mdp.policy import heuristics_of
        from lpadp.report import summary

        if policy_out is not None:
            table_states(model)  # Refuse before the solve what would fail after it.
        solution = lpadp.solve(
            model,
            method,
            start=start,
            time_limit=time_limit,
            seed=seed,
            executor=executor,
            progress=progress,
        )
        if out is not None:
            _save(solution, out)
        if policy_out is not None:
            lpadp.write_policy(solution, policy_out)
        rivals = heuristics_of(model) if heuristics and solution.status != "interrupted" else {}
        policies = {solution.method: solution, **rivals}
        comparison = lpadp.compare(
            model,
            policies,
            precision,
            seed,
            loser_precision=min(3 * precision, 0.99),
            exact=True,
            executor=executor,
            progress=progress,
        )
        if report is not None:
            lpadp.write_report(report, solution, comparison, seed=seed, progress=progress)
    if as_json:
        show_json(
            {
                **summary.model_data(model),
                **summary.solution_data(solution),
                "policy_value": summary.estimate_data(comparison[solution.method]),
                "gap": summary.number(summary.gap(solution, comparison[solution.method])),
                "policies": summary.comparison_data(comparison),
            }
        )
    else:
        table = summary.comparison_table(model, comparison)
        show(summary.model_text(model), summary.solution_text(solution), "", table)
        show(*summary.gap_text(solution, comparison[solution.method]))
