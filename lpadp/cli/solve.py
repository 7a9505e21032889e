"""`lpadp solve`."""

import functools
from typing import Annotated

import typer

import lpadp
from lpadp.cli import options, stopping
from lpadp.cli.cluster import connected
from lpadp.cli.outputs import check_files
from lpadp.cli.terminal import show, show_interruption, show_json, working
from lpadp.runtime.errors import InputError, positive_number
from lpadp.runtime.interrupts import watching
from lpadp.runtime.time_limits import one_call

_POLICY_SECONDS = 0.4


@one_call()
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
    with watching() as watch, working("a policy") as progress, connected(scheduler) as executor:
        positive_number("precision", precision, below=1)
        if out is not None and out.casefold().endswith((".csv", ".tsv", ".txt")):
            raise InputError(f"--out saves an .npz file; for a table, give --policy-out {out}")
        paths = {"--out": out, "--policy-out": policy_out, "--report": report}
        outputs = check_files(paths, instance, start)
        model = lpadp.load(instance, discount=discount, horizon=horizon, criterion=criterion)
        outputs.check(model)
        from lpadp.mdp.enumeration import table_states
        from lpadp.report import summary
        from lpadp.study.proofs import checked_against

        if policy_out is not None:
            table_states(model)  # Refuse before the solve what would fail after it.
        solution = stopping.solved(
            watch,
            model,
            method,
            start=start,
            time_limit=time_limit,
            seed=seed,
            executor=executor,
            progress=progress,
        )
        if solution is None:
            raise KeyboardInterrupt
        if out is not None:
            solution.save(outputs.spared(out))
        if policy_out is not None:
            path = outputs.spared(policy_out)
            write = functools.partial(lpadp.write_policy, solution, path)
            stopping.write_if_quick(watch, path, write, _POLICY_SECONDS)
        comparison = stopping.measured(
            watch,
            model,
            {solution.method: solution},
            precision,
            seed,
            lambda: model.heuristics() if heuristics else {},
            loser_precision=min(3 * precision, 0.99),
            executor=executor,
            progress=progress,
        )
        solution = checked_against(solution, comparison.values())
        if report is not None:
            report = outputs.spared(report)
            stopping.write_report(watch, report, solution, comparison, seed=seed, progress=progress)
    if as_json:
        show_json(
            {
                **summary.model_data(model),
                **summary.solution_data(solution),
                "status": "interrupted" if watch.is_interrupted else solution.status,
                "policy_value": summary.estimate_data(comparison[solution.method]),
                "gap": summary.number(summary.gap(solution, comparison[solution.method])),
                "policies": summary.comparison_data(comparison),
            }
        )
    else:
        table = summary.comparison_table(model, comparison)
        show(summary.model_text(model), summary.solution_text(solution), "", table)
        show(*summary.gap_text(solution, comparison[solution.method]))
        show_interruption(watch.is_interrupted)
    outputs.exit_if_moved()
