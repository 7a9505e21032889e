"""The program and its commands."""

import contextlib
import functools
import os
import shutil
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

import lpadp
from lpadp.cli import INTERRUPTED
from lpadp.cli.session import open_session
from lpadp.cli.terminal import show, show_json, show_long_json, working
from lpadp.runtime.errors import InputError, SolveError, positive_number, suggestion
from lpadp.runtime.time_limits import Progress, one_call
from lpadp.study.methods import METHODS, installed_methods, methods_for

if TYPE_CHECKING:
    from lpadp import Model, Solution
    from lpadp.mdp.policy import AnyPolicy
    from lpadp.report.decisions import Found
    from lpadp.runtime.arrays import IntArray, States

# After Ctrl-C, how long a policy's table and a sweep's plots may take.
_POLICY_SECONDS = 0.4
_DRAWING_SECONDS = 1.4
_STATES_AT_ONCE = 8192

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

app = typer.Typer(
    help="Policies, measured costs and bounds for large Markov decision problems.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
@one_call()
def solve(
    instance: Instance,
    method: Method = "auto",
    time_limit: TimeLimit = None,
    seed: Seed = 0,
    discount: Discount = None,
    horizon: Horizon = None,
    criterion: CriterionName = None,
    precision: Precision = 0.01,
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
    report: Report = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Find a policy, and measure it beside the usual heuristics."""
    with open_session(scheduler, seed) as session:
        positive_number("precision", precision, below=1)
        if out is not None and out.casefold().endswith((".csv", ".tsv", ".txt")):
            raise InputError(f"--out saves an .npz file; for a table, give --policy-out {out}")
        outputs = {"--out": out, "--policy-out": policy_out, "--report": report}
        session.will_write(outputs, instance, start)
        model = session.loaded(instance, discount=discount, horizon=horizon, criterion=criterion)
        from lpadp.mdp.enumeration import table_states
        from lpadp.report import summary
        from lpadp.study.solve import checked_against

        if policy_out is not None:
            table_states(model)  # Refuse before the solve what would fail after it.
        solution = session.solved(model, method, start=start, time_limit=time_limit)
        if out is not None:
            solution.save(session.spared(out))
        if policy_out is not None:
            session.write_if_quick(lpadp.write_policy, solution, policy_out, _POLICY_SECONDS)
        comparison = session.measured(model, {solution.method: solution}, precision, heuristics)
        solution = checked_against(solution, comparison.values())
        if report is not None:
            session.write_report(report, solution, comparison)
    figure = comparison[solution.method]
    if as_json:
        show_json(
            {
                **summary.model_data(model),
                **summary.solution_data(solution),
                "status": "interrupted" if session.is_interrupted else solution.status,
                "policy_value": summary.estimate_data(figure),
                "gap": summary.number(summary.gap(solution, figure)),
                "policies": summary.comparison_data(comparison),
            }
        )
    else:
        table = summary.comparison_table(model, comparison)
        show(summary.model_text(model), summary.solution_text(solution), "", table)
        session.show(*summary.gap_text(solution, figure))
    session.exit_if_moved()


def _read_policies(
    model: "Model", names: list[str] | None
) -> tuple[list[str], dict[str, "Solution"], dict[str, "AnyPolicy"]]:
    """The methods to run, the saved solutions and the rules that the arguments name."""
    heuristics, known_methods = dict(model.heuristics()), installed_methods() | methods_for(model)
    if not names:
        return ["auto"], {}, heuristics
    spellings = {name.casefold(): name for name in heuristics}
    methods, saved, rules = [], dict[str, "Solution"](), {}
    for name in names:
        if (own := name if name in heuristics else spellings.get(name.casefold())) is not None:
            rules[own] = heuristics[own]
        elif name.casefold() in known_methods:
            methods.append(name.casefold())
        elif name.startswith("priority:") and (
            rule := model.priority([queue.strip() for queue in name.partition(":")[2].split(",")])
        ):
            rules[name] = rule
        elif os.path.exists(name) or name.casefold().endswith(".npz"):
            saved[name] = lpadp.load_solution(name, model)
        else:
            advice = suggestion(name, [*known_methods, *heuristics])
            raise InputError(f"unknown policy {name!r}; {advice}")
    return list(dict.fromkeys(methods)), saved, rules


@app.command()
def compare(
    instance: Instance,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[POLICY]...",
            help="Methods, heuristics, saved solutions, or a static priority such as "
            "priority:q4,q1,q2,q3. The default is auto and every heuristic.",
        ),
    ] = None,
    time_limit: TimeLimit = None,
    seed: Seed = 0,
    discount: Discount = None,
    horizon: Horizon = None,
    criterion: CriterionName = None,
    precision: Precision = 0.01,
    report: Report = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Measure methods, heuristics and saved solutions on common random numbers."""
    with open_session(scheduler, seed) as session:
        positive_number("precision", precision, below=1)
        session.will_write({"--report": report}, instance, *(names or ()))
        model = session.loaded(instance, discount=discount, horizon=horizon, criterion=criterion)
        from lpadp.report import summary
        from lpadp.study.solve import checked_against

        methods, saved, rules = _read_policies(model, names)
        solutions = {}
        for name in methods:
            with contextlib.suppress(KeyboardInterrupt):
                found = session.solved(model, name, time_limit=time_limit, prove=False)
                # The automatic choice goes by the method that it chose, if that name is free.
                is_free = name == "auto" and found.method not in (*methods, *saved, *rules)
                solutions[found.method if is_free else name] = found
            if session.is_interrupted:
                break
        solutions |= saved
        if not (policies := {**solutions, **rules}):
            raise KeyboardInterrupt
        comparison = session.measured(model, policies, precision)
        figures = comparison.values()
        solutions = {name: checked_against(each, figures) for name, each in solutions.items()}
        if report is not None:
            bound = None
            if not session.is_interrupted and all(
                each.bound is None for each in solutions.values()
            ):
                bound = session.watch.attempt(lambda: lpadp.bound(model, progress=session.progress))
            session.write_report(report, solutions, comparison, model=model, bound=bound)
    if as_json:
        show_json(
            {
                **summary.model_data(model),
                "interrupted": session.is_interrupted,
                "solutions": [
                    {"name": name, **summary.solution_data(solution)}
                    for name, solution in solutions.items()
                ],
                "policies": summary.comparison_data(comparison),
            }
        )
    else:
        table = summary.comparison_table(model, comparison)
        texts = (summary.solution_text(solution, name) for name, solution in solutions.items())
        session.show(summary.model_text(model), *texts, "", table)
    session.exit_if_moved()


@app.command()
def validate(
    instance: Instance,
    method: Annotated[str, typer.Option(help="The approximation to judge.")] = "",
    time_limit: TimeLimit = None,
    seed: Seed = 0,
    discount: Discount = None,
    horizon: Horizon = None,
    criterion: CriterionName = None,
    max_states: Annotated[
        int | None, typer.Option(min=1, help="Past this many states, use a smaller copy.")
    ] = None,
    mistakes: Annotated[int, typer.Option(min=0, help="How many wrong decisions to list.")] = 10,
    report: Report = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Set an approximation beside the exact answer."""
    with open_session(scheduler, seed) as session:
        session.will_write({"--report": report}, instance)
        model = session.loaded(instance, discount=discount, horizon=horizon, criterion=criterion)
        from lpadp.report import summary
        from lpadp.study.solve import checked_against

        # "auto" would solve a small model exactly, which leaves nothing to judge.
        method = method or next(iter(model.methods()), "alp")
        solution = session.solved(model, method, time_limit=time_limit)
        limits: dict[str, Any] = {"max_states": max_states, "mistakes": mistakes}
        validated = functools.partial(
            lpadp.validate, model, solution, **limits, seed=seed, progress=session.progress
        )
        result = None if session.is_interrupted else session.watch.attempt(validated)
        if result is not None and result.smaller_copy is None:
            solution = checked_against(solution, [lpadp.Estimate(result.optimum, 0.0)])
        if report is not None:
            session.write_report(report, solution, validation=result)
    if as_json:
        data = summary.model_data(model) | summary.solution_data(solution)
        data |= {} if result is None else summary.validation_data(result)
        data["notes"] = [*solution.notes, *(() if result is None else result.notes)]
        show_json(data | ({"status": "interrupted"} if session.is_interrupted else {}))
    else:
        tables = () if result is None else ("", summary.validation_tables(result))
        session.show(summary.model_text(model), summary.solution_text(solution), *tables)
    if result is None:
        raise typer.Exit(INTERRUPTED)
    session.exit_if_moved()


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


@app.command()
def sweep(
    instance: Instance,
    vary: Annotated[
        list[str],
        typer.Option(
            metavar="KEY=VALUES",
            help="Such as penalty=4,9,19, demand.mean=3:7:1 or queues.*.capacity=10,20. "
            "Several give a grid.",
        ),
    ],
    method: Method = "auto",
    time_limit: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="For the solve at each point.")
    ] = None,
    seed: Seed = 0,
    discount: Discount = None,
    horizon: Horizon = None,
    criterion: CriterionName = None,
    precision: Precision = 0.01,
    heuristics: Annotated[bool, typer.Option(help="Measure the model's heuristics too.")] = False,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Write the table as CSV.")] = None,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the plot as .png, .svg or .pdf.")
    ] = None,
    report: Report = None,
    store: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Keep finished points here, not in NAME.sweep.jsonl."),
    ] = None,
    resume: Annotated[bool, typer.Option(help="Reuse the points that are stored.")] = True,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Vary a model's numbers, and solve at each point. A stopped sweep resumes."""
    with open_session(scheduler, seed, "a result") as session:
        from lpadp.formats.instances import locate
        from lpadp.report import sweeps

        values, store = _by_key(vary), store or f"{locate(instance)[0].stem}.sweep.jsonl"
        outputs = {"--store": store, "--out": out, "--plot": plot, "--report": report}
        session.will_write(outputs, instance)
        check_once = functools.cache(session.check_outputs)

        def check_and_show(step: Progress) -> None:
            check_once()  # By the first report, a model has been built and tried.
            session.progress(step)

        if plot is not None:
            sweeps.plot_kind(plot)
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
            executor=session.executor,
            progress=check_and_show,
        )
        session.watch.hold()
        session.watch.is_interrupted |= result.status == "interrupted"
        # A sweep with nothing to show must not replace the files of one that had.
        has_results = not {point.status for point in result} <= {"invalid", "failed"}
        if out is not None and has_results:
            result.to_csv(session.spared(out))
        writers = (plot, sweeps.write_sweep_plot), (report, sweeps.write_sweep_report)
        ending = time.monotonic() + _DRAWING_SECONDS
        for path, write in writers:
            if path and has_results:
                session.write_if_quick(write, result, path, max(ending - time.monotonic(), 0.0))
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
    session.exit_if_moved()


def _questions(
    model: "Model", texts: list[str], file: str | None, t: int | None
) -> tuple["States", "IntArray"]:
    """The states, and the time of each."""
    import numpy as np

    from lpadp.formats.states import parse_state, read_states

    times = None
    if file is None:
        states = np.concatenate([parse_state(model, text) for text in texts])
    else:
        states, times = read_states(file, model)
    if t and model.horizon is None:
        raise InputError(f"{model.name} has no horizon, so leave out --t")
    if times is not None and t is not None:
        raise InputError(f"{file} has a column t, so leave out --t")
    return states, np.full(len(states), model.as_time(t or 0)) if times is None else times


def _decisions(
    solution: "Solution", states: "States", times: "IntArray", brief: bool
) -> list["Found"]:
    """In batches, since text takes many times the memory of the arrays that it is made from."""
    import numpy as np

    from lpadp.formats.decisions import take_actions, weigh_actions

    decide_at = take_actions if brief else weigh_actions

    def batch(first: int) -> "Found":
        some, when = (each[first : first + _STATES_AT_ONCE] for each in (states, times))
        groups = [(np.flatnonzero(when == time), time) for time in np.unique(when).tolist()]
        return [(rows.tolist(), decide_at(solution, some[rows], time)) for rows, time in groups]

    return list(map(batch, range(0, len(states), _STATES_AT_ONCE)))


@app.command()
def decide(
    plan: Annotated[str, typer.Argument(metavar="PLAN", help="A file from `lpadp solve --out`.")],
    state: Annotated[
        list[str] | None, typer.Option(help="A state: 3,0 or q1=3,q2=0, or its name. May repeat.")
    ] = None,
    states: Annotated[
        str | None, typer.Option(metavar="FILE", help="A CSV file with a state in each row.")
    ] = None,
    t: Annotated[int | None, typer.Option("--t", help="With a horizon, the time, from 0.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="FILE", help="The model, if it is your own code.")
    ] = None,
    discount: Discount = None,
    horizon: Horizon = None,
    criterion: CriterionName = None,
    brief: Annotated[bool, typer.Option("--brief", help="Leave out the other actions.")] = False,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the answers as CSV.")
    ] = None,
    time_limit: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="For extending a truncated solve to these states."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Give a saved solution's action in a state, with each action's value."""
    overrides: dict[str, Any] = {"discount": discount, "horizon": horizon, "criterion": criterion}
    with open_session(None, 0, "an answer") as session, one_call():
        if bool(state) == (states is not None):
            raise InputError("give either --state or --states")
        if model is None and any(each is not None for each in overrides.values()):
            raise InputError("--discount, --horizon and --criterion go with --model")
        session.will_write({"--out": out}, model, plan, states)
        from lpadp.formats.decisions import covering, write_columns
        from lpadp.report import decisions as report

        given = lpadp.load(model, **overrides) if model else None
        solution: Solution = lpadp.load_solution(plan, given)
        session.check_outputs(solution.model)
        batch, times = _questions(solution.model, state or [], states, t)
        asked = {time: batch[times == time] for time in set(times.tolist())}
        solution = covering(solution, asked, time_limit, session.progress)
        found = _decisions(solution, batch, times, brief)
        if out is not None:
            write_columns(map(report.columns, found), session.spared(out))
    if as_json:
        show_long_json(report.about(solution), "decisions", report.data(found))
    elif out is None:
        show(*report.text(solution, found))
    else:
        sys.stderr.writelines(f"{note}\n" for note in solution.notes)
    session.exit_if_moved()


@app.command("list")
def list_instances(as_json: AsJson = False) -> None:
    """List the bundled instances."""
    instances = lpadp.bundled()
    if as_json:
        show_json({"instances": [{"name": n, "description": d} for n, d in instances.items()]})
    else:
        width = max(map(len, instances))
        print("\n".join(f"{name:{width}}  {text}" for name, text in instances.items()))
