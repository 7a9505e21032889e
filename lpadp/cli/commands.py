"""The commands."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

import lpadp
from lpadp.cli import options
from lpadp.cli.terminal import show, show_json, working
from lpadp.mdp.errors import InputError, positive_number, suggestion
from lpadp.mdp.files import check_writable

if TYPE_CHECKING:
    from lpadp.mdp.model import Model
    from lpadp.mdp.policy import AnyPolicy

app = typer.Typer(
    help="Policies, measured costs and bounds for large Markov decision problems.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _check_policy_out(model: "Model", instance: str, path: str) -> None:
    """Refuse before the solve what would fail after it."""
    from lpadp.formats.policies import table_states

    target = check_writable(path)
    if target.exists() and os.path.exists(instance) and target.samefile(instance):
        raise InputError(f"--policy-out would overwrite the model in {instance}")
    table_states(model)


@app.command()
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
    policy_out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write each state's action and value as CSV.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Find a policy, and measure it beside the usual heuristics."""
    with working() as progress:
        positive_number("precision", precision, below=1)
        model = lpadp.load(instance, discount=discount, horizon=horizon, criterion=criterion)
        from lpadp.mdp.policy import heuristics_of
        from lpadp.report import summary

        if policy_out is not None:
            _check_policy_out(model, instance, policy_out)
        solution = lpadp.solve(model, method, time_limit=time_limit, seed=seed, progress=progress)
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
            progress=progress,
        )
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


@app.command()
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
    as_json: options.AsJson = False,
) -> None:
    """Set an approximation beside the exact answer."""
    with working() as progress:
        model = lpadp.load(instance, discount=discount, horizon=horizon, criterion=criterion)
        from lpadp.mdp.methods import own_methods
        from lpadp.report import summary, validation

        # "auto" would solve a small model exactly, which leaves nothing to judge.
        method = method or next(iter(own_methods(model)), "alp")
        solution = lpadp.solve(model, method, time_limit=time_limit, seed=seed, progress=progress)
        result = lpadp.validate(
            model, solution, max_states=max_states, mistakes=mistakes, seed=seed, progress=progress
        )
    if as_json:
        data = summary.model_data(model) | summary.solution_data(solution)
        show_json(data | validation.validation_data(result))
    else:
        tables = validation.validation_tables(result)
        show(summary.model_text(model), summary.solution_text(solution), "", tables)


@app.command("list")
def list_instances(as_json: options.AsJson = False) -> None:
    """List the bundled instances."""
    instances = lpadp.bundled()
    if as_json:
        show_json({"instances": [{"name": n, "description": d} for n, d in instances.items()]})
    else:
        width = max(map(len, instances))
        print("\n".join(f"{name:{width}}  {text}" for name, text in instances.items()))
