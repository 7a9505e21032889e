"""`lpadp compare`."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

import lpadp
from lpadp.cli import options
from lpadp.cli.cluster import connected
from lpadp.cli.outputs import check_files
from lpadp.cli.terminal import show, show_json, working
from lpadp.mdp.errors import InputError, positive_number, suggestion

if TYPE_CHECKING:
    from lpadp.mdp.model import Model
    from lpadp.mdp.policy import AnyPolicy
    from lpadp.mdp.solution import Solution


def _read_policies(
    model: "Model", names: list[str] | None
) -> tuple[list[str], dict[str, "Solution"], dict[str, "AnyPolicy"]]:
    """The methods to run, the saved solutions and the rules that the arguments name."""
    from lpadp.mdp.policy import heuristics_of
    from lpadp.study.solve import methods_for

    known_rules, known_methods = heuristics_of(model), ["auto", *methods_for(model)]
    methods, saved, rules = [], dict[str, "Solution"](), {}
    for name in names or ["auto", *known_rules]:
        if name.casefold() in known_rules:
            rules[name.casefold()] = known_rules[name.casefold()]
        elif name.casefold() in known_methods:
            methods.append(name.casefold())
        elif name.startswith("priority:") and hasattr(model, "priority"):
            order = name.removeprefix("priority:").split(",")
            rules[name] = model.priority([queue.strip() for queue in order])
        elif os.path.exists(name) or name.casefold().endswith(".npz"):
            saved[name] = lpadp.load_solution(name, model)
        else:
            advice = suggestion(name, [*known_methods, *known_rules])
            raise InputError(f"unknown policy {name!r}; {advice}")
    return list(dict.fromkeys(methods)), saved, rules


def _by_label(solved: dict[str, "Solution"]) -> dict[str, "Solution"]:
    """The automatic choice goes by the method that it chose, unless that was asked for too."""
    return {
        solution.method if name == "auto" and solution.method not in solved else name: solution
        for name, solution in solved.items()
    }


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
    with working() as progress, connected(scheduler) as executor:
        positive_number("precision", precision, below=1)
        check_files({"--report": report}, instance, *(names or ()))
        model = lpadp.load(instance, discount=discount, horizon=horizon, criterion=criterion)
        from lpadp.report import summary

        methods, saved, rules = _read_policies(model, names)
        solved = {
            name: lpadp.solve(
                model,
                name,
                time_limit=time_limit,
                seed=seed,
                executor=executor,
                prove=False,
                progress=progress,
            )
            for name in methods
        }
        solutions = _by_label(solved) | saved
        comparison = lpadp.compare(
            model,
            {**solutions, **rules},
            precision,
            seed,
            exact=True,
            executor=executor,
            progress=progress,
        )
        if report is not None:
            is_stopped = any(estimate.interrupted for estimate in comparison.values())
            has_bound = any(solution.bound is not None for solution in solutions.values())
            bound = None if is_stopped or has_bound else lpadp.bound(model, progress=progress)
            lpadp.write_report(
                report,
                solutions,
                comparison,
                model=model,
                bound=bound,
                seed=seed,
                progress=progress,
            )
    if as_json:
        show_json(
            {
                **summary.model_data(model),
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
