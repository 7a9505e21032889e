"""`lpadp validate`."""

from typing import Annotated, Any

import typer

import lpadp
from lpadp.cli import INTERRUPTED, options, stopping
from lpadp.cli.cluster import connected
from lpadp.cli.outputs import check_files
from lpadp.cli.terminal import show, show_interruption, show_json, working
from lpadp.runtime.interrupts import watching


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
    with watching() as watch, working("a policy") as progress, connected(scheduler) as executor:
        outputs = check_files({"--report": report}, instance)
        model = lpadp.load(instance, discount=discount, horizon=horizon, criterion=criterion)
        outputs.check(model)
        from lpadp.report import summary, validation

        # "auto" would solve a small model exactly, which leaves nothing to judge.
        method = method or next(iter(model.methods()), "alp")
        shared: dict[str, Any] = {"seed": seed, "progress": progress}
        solution = stopping.solved(
            watch, model, method, time_limit=time_limit, executor=executor, **shared
        )
        if solution is None:
            raise KeyboardInterrupt

        def validated() -> "lpadp.Validation":
            assert solution is not None
            return lpadp.validate(
                model, solution, max_states=max_states, mistakes=mistakes, **shared
            )

        result = None if watch.is_interrupted else watch.attempt(validated)
        if result is not None and result.smaller_copy is None:
            from lpadp.study.proofs import checked_against

            solution = checked_against(solution, [lpadp.Estimate(result.optimum, 0.0)])
        if report is not None:
            stopping.write_report(
                watch, outputs.spared(report), solution, validation=result, **shared
            )
    if as_json:
        data = summary.model_data(model) | summary.solution_data(solution)
        data |= {} if result is None else validation.validation_data(result)
        data["notes"] = [*solution.notes, *(() if result is None else result.notes)]
        show_json(data | ({"status": "interrupted"} if watch.is_interrupted else {}))
    else:
        show(summary.model_text(model), summary.solution_text(solution))
        if result is not None:
            show("", validation.validation_tables(result))
        show_interruption(watch.is_interrupted)
    if result is None:
        raise typer.Exit(INTERRUPTED)
    outputs.exit_if_moved()
