"""`lpadp compare`."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

import lpadp
from lpadp.cli import options, stopping
from lpadp.cli.cluster import connected
from lpadp.cli.outputs import check_files
from lpadp.cli.terminal import show, show_interruption, show_json, working
from lpadp.runtime.errors import InputError, positive_number, suggestion
from lpadp.runtime.interrupts import watching

if TYPE_CHECKING:
    from lpadp.mdp.model import Model
    from lpadp.mdp.policy import AnyPolicy
    from lpadp.mdp.solution import Solution


def _read_policies(
    model: "Model", names: list[str] | None
) -> tuple[list[str], dict[str, "Solution"], dict[str, "AnyPolicy"]]:
    """The methods to run, the saved solutions and the rules that the arguments name."""
    from lpadp.study.methods import installed_methods, methods_for

    known_rules, known_methods = model.heuristics(), installed_methods() | methods_for(model)
    methods, saved, rules = [], dict[str, "Solution"](), {}
    for name in names or ["auto", *known_rules]:
        if name.casefold() in known_rules:
            rules[name.casefold()] = known_rules[name.casefold()]
        elif name.casefold() in known_methods:
            methods.append(name.casefold())
        elif name.startswith("priority:") and (
            rule := model.priority([queue.strip() for queue in name.partition(":")[2].split(",")])
        ):
            rules[name] = rule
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
    with watching() as watch, working("a policy") as progress, connected(scheduler) as executor:
        positive_number("precision", precision, below=1)
        outputs = check_files({"--report": report}, instance, *(names or ()))
        model = lpadp.load(instance, discount=discount, horizon=horizon, criterion=criterion)
        outputs.check(model)
        from lpadp.report import summary

        methods, saved, rules = _read_policies(model, names)
        solved = {}
        for name in methods:
            solution = stopping.solved(
                watch,
                model,
                name,
                time_limit=time_limit,
                seed=seed,
                executor=executor,
                prove=False,
                progress=progress,
            )
            if solution is not None:
                solved[name] = solution
            if watch.is_interrupted:
                break
        solutions = _by_label(solved) | saved
        if not (policies := {**solutions, **rules}):
            raise KeyboardInterrupt
        comparison = stopping.measured(
            watch, model, policies, precision, seed, executor=executor, progress=progress
        )
        from lpadp.study.proofs import checked_against

        figures = comparison.values()
        solutions = {name: checked_against(each, figures) for name, each in solutions.items()}
        if report is not None:
            bound = None
            if not watch.is_interrupted and all(each.bound is None for each in solutions.values()):
                bound = watch.attempt(lambda: lpadp.bound(model, progress=progress))
            stopping.write_report(
                watch,
                outputs.spared(report),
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
                "interrupted": watch.is_interrupted,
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
        show_interruption(watch.is_interrupted)
    outputs.exit_if_moved()
