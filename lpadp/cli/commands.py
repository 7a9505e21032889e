"""The program, and its commands that solve one model."""

import contextlib
import functools
import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

import lpadp
from lpadp.cli import INTERRUPTED, options
from lpadp.cli.decide import decide
from lpadp.cli.outputs import Outputs
from lpadp.cli.session import open_session, write_if_quick
from lpadp.cli.sweep import sweep
from lpadp.cli.terminal import show, show_interruption, show_json
from lpadp.runtime.errors import InputError, positive_number, suggestion
from lpadp.runtime.time_limits import one_call
from lpadp.study.methods import installed_methods, methods_for

if TYPE_CHECKING:
    from lpadp import Model, Solution
    from lpadp.mdp.policy import AnyPolicy

_POLICY_SECONDS = 0.4

app = typer.Typer(
    help="Policies, measured costs and bounds for large Markov decision problems.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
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
    with open_session(scheduler, seed) as session:
        positive_number("precision", precision, below=1)
        if out is not None and out.casefold().endswith((".csv", ".tsv", ".txt")):
            raise InputError(f"--out saves an .npz file; for a table, give --policy-out {out}")
        paths = {"--out": out, "--policy-out": policy_out, "--report": report}
        outputs = Outputs(paths, instance, start)
        model = lpadp.load(instance, discount=discount, horizon=horizon, criterion=criterion)
        outputs.check(model)
        from lpadp.mdp.enumeration import table_states
        from lpadp.report import summary
        from lpadp.study.proofs import checked_against

        if policy_out is not None:
            table_states(model)  # Refuse before the solve what would fail after it.
        solution = session.solved(model, method, start=start, time_limit=time_limit)
        if out is not None:
            solution.save(outputs.spared(out))
        if policy_out is not None:
            path = outputs.spared(policy_out)
            write = functools.partial(lpadp.write_policy, solution, path)
            write_if_quick(session.watch, path, write, _POLICY_SECONDS)
        comparison = session.measured(model, {solution.method: solution}, precision, heuristics)
        solution = checked_against(solution, comparison.values())
        if report is not None:
            session.write_report(outputs.spared(report), solution, comparison)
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
        show(*summary.gap_text(solution, figure))
        show_interruption(session.is_interrupted)
    outputs.exit_if_moved()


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
    instance: options.Instance,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[POLICY]...",
            help="Methods, heuristics, saved solutions, or a static priority such as "
            "priority:q4,q1,q2,q3. The default is auto and every heuristic.",
        ),
    ] = None,
    time_limit: options.TimeLimit = None,
    seed: options.Seed = 0,
    discount: options.Discount = None,
    horizon: options.Horizon = None,
    criterion: options.CriterionName = None,
    precision: options.Precision = 0.01,
    report: options.Report = None,
    scheduler: options.Scheduler = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure methods, heuristics and saved solutions on common random numbers."""
    with open_session(scheduler, seed) as session:
        positive_number("precision", precision, below=1)
        outputs = Outputs({"--report": report}, instance, *(names or ()))
        model = lpadp.load(instance, discount=discount, horizon=horizon, criterion=criterion)
        outputs.check(model)
        from lpadp.report import summary
        from lpadp.study.proofs import checked_against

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
            path = outputs.spared(report)
            session.write_report(path, solutions, comparison, model=model, bound=bound)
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
        show(summary.model_text(model), *texts, "", table)
        show_interruption(session.is_interrupted)
    outputs.exit_if_moved()


@app.command()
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
    with open_session(scheduler, seed) as session:
        outputs = Outputs({"--report": report}, instance)
        model = lpadp.load(instance, discount=discount, horizon=horizon, criterion=criterion)
        outputs.check(model)
        from lpadp.report import summary
        from lpadp.study.proofs import checked_against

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
            session.write_report(outputs.spared(report), solution, validation=result)
    if as_json:
        data = summary.model_data(model) | summary.solution_data(solution)
        data |= {} if result is None else summary.validation_data(result)
        data["notes"] = [*solution.notes, *(() if result is None else result.notes)]
        show_json(data | ({"status": "interrupted"} if session.is_interrupted else {}))
    else:
        show(summary.model_text(model), summary.solution_text(solution))
        if result is not None:
            show("", summary.validation_tables(result))
        show_interruption(session.is_interrupted)
    if result is None:
        raise typer.Exit(INTERRUPTED)
    outputs.exit_if_moved()


app.command()(sweep)
app.command()(decide)


@app.command("list")
def list_instances(as_json: options.AsJson = False) -> None:
    """List the bundled instances."""
    instances = lpadp.bundled()
    if as_json:
        show_json({"instances": [{"name": n, "description": d} for n, d in instances.items()]})
    else:
        width = max(map(len, instances))
        print("\n".join(f"{name:{width}}  {text}" for name, text in instances.items()))
