"""`lpadp sweep`."""

import functools
import shutil
import time
from typing import Annotated

import typer

import lpadp
from lpadp.cli import INTERRUPTED, options
from lpadp.cli.cluster import connected
from lpadp.cli.outputs import Outputs
from lpadp.cli.session import write_if_quick
from lpadp.cli.terminal import show, show_json, working
from lpadp.runtime.errors import InputError, SolveError
from lpadp.runtime.interrupts import watching
from lpadp.runtime.time_limits import Progress

_DRAWING_SECONDS = 1.4


def _by_key(texts: list[str]) -> dict[str, str]:
    vary = {}
    for text in texts:
        key, _, values = (part.strip() for part in text.rpartition("="))
        if not key:
            raise InputError(f"--vary takes KEY=VALUES, such as penalty=4,9,19, not {text!r}")
        if key in vary:
            raise InputError(f"--vary gives {key} twice; put all its values in one list")
        vary[key] = values
    return vary


def sweep(
    instance: options.Instance,
    vary: Annotated[
        list[str],
        typer.Option(
            metavar="KEY=VALUES",
            help="Such as penalty=4,9,19, demand.mean=3:7:1 or queues.*.capacity=10,20. "
            "Several give a grid.",
        ),
    ],
    method: options.Method = "auto",
    time_limit: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="For the solve at each point.")
    ] = None,
    seed: options.Seed = 0,
    discount: options.Discount = None,
    horizon: options.Horizon = None,
    criterion: options.CriterionName = None,
    precision: options.Precision = 0.01,
    heuristics: Annotated[bool, typer.Option(help="Measure the model's heuristics too.")] = False,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Write the table as CSV.")] = None,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the plot as .png, .svg or .pdf.")
    ] = None,
    report: options.Report = None,
    store: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Keep finished points here, not in NAME.sweep.jsonl."),
    ] = None,
    resume: Annotated[bool, typer.Option(help="Reuse the points that are stored.")] = True,
    scheduler: options.Scheduler = None,
    as_json: options.AsJson = False,
) -> None:
    """Vary a model's numbers, and solve at each point. A stopped sweep resumes."""
    with watching() as watch, working() as progress:
        from lpadp.formats.instances import locate
        from lpadp.report import sweeps

        values, store = _by_key(vary), store or f"{locate(instance)[0].stem}.sweep.jsonl"
        paths = {"--store": store, "--out": out, "--plot": plot, "--report": report}
        outputs = Outputs(paths, instance)
        check_once = functools.cache(outputs.check)

        def check_and_show(step: Progress) -> None:
            check_once()  # By the first report, a model has been built and tried.
            progress(step)

        if plot is not None:
            sweeps.plot_kind(plot)
        with connected(scheduler) as executor:
            result = lpadp.sweep(
                instance,
                values,
                method=method,
                time_limit=time_limit,
                seed=seed,
                precision=precision,
                heuristics=heuristics,
                discount=discount,
                horizon=horizon,
                criterion=criterion,
                store=store,
                resume=resume,
                executor=executor,
                progress=check_and_show,
            )
            watch.hold()
        watch.is_interrupted |= result.status == "interrupted"
        # A sweep with nothing to show must not replace the files of one that had.
        has_results = not {point.status for point in result} <= {"invalid", "failed"}
        if out is not None and has_results:
            result.to_csv(outputs.spared(out))
        writers = (plot, sweeps.write_sweep_plot), (report, sweeps.write_sweep_report)
        wanted = [(outputs.spared(path), write) for path, write in writers if path and has_results]
        ending = time.monotonic() + _DRAWING_SECONDS
        for path, write in wanted:
            seconds = max(ending - time.monotonic(), 0.0)
            write_if_quick(watch, path, functools.partial(write, result, path), seconds)
    if as_json:
        show_json(sweeps.sweep_data(result) | {"store": store})
    else:
        show(sweeps.sweep_table(result, shutil.get_terminal_size().columns))
        if any(point.policy_value for point in result):
            reused = f", which already had {result.reused}" if result.reused else ""
            print(f"The solved points are kept in {store}{reused}.")
    if result.status == "interrupted":
        raise typer.Exit(INTERRUPTED)
    if failed := [point for point in result if point.status == "failed"]:
        with working():
            raise SolveError(
                f"{len(failed)} of {len(result)} points failed, and the same command tries them "
                f"again; at the first, {failed[0].message}"
            )
    if not has_results:
        with working():
            raise InputError(f"no point has a result; at the first, {result[0].message}")
    outputs.exit_if_moved()
