"""Results as tables for a terminal, and as plain data for JSON."""

import math
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from lpadp.mdp.model import Model
from lpadp.mdp.solution import Solution
from lpadp.simulation.estimate import Estimate
from lpadp.study.compare import Comparison

INTERVAL_NOTE = "± is a 95% interval, from simulation on fresh random numbers."


def plain_table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def number(value: float | None) -> float | None:
    """JSON has no infinity and no NaN."""
    return float(value) if value is not None and math.isfinite(value) else None


def distinct_names(names: Iterable[str]) -> list[str]:
    """The names, with a number after any that is taken."""
    distinct: list[str] = []
    for name in names:
        numbered = (f"{name} ({count})" for count in range(2, len(distinct) + 2))
        distinct.append(next(each for each in (name, *numbered) if each not in distinct))
    return distinct


def estimate_data(estimate: Estimate) -> dict[str, Any]:
    return {
        "mean": number(estimate.mean),
        "half_width": number(estimate.half_width),
        "stable": estimate.stable,
        "converged": estimate.converged,
        "reason": estimate.reason or None,
    }


def model_data(model: Model) -> dict[str, Any]:
    return {"instance": model.name, "sense": model.sense, **model.criterion.keywords()}


def solution_data(solution: Solution) -> dict[str, Any]:
    return {
        "status": solution.status,
        "notes": list(solution.notes),
        "method": solution.method,
        "objective": number(solution.objective),
        "gain": number(solution.gain),
        "bound": number(solution.bound),
        "seconds": solution.seconds,
    }


def comparison_data(comparison: Comparison) -> list[dict[str, Any]]:
    gaps = {name: estimate_data(gap) for name, gap in comparison.gaps.items()}
    return [
        {"name": name, **estimate_data(estimate), "worse_than_best_by": gaps.get(name)}
        for name, estimate in comparison.items()
    ]


def model_text(model: Model) -> Text:
    return Text.assemble((model.name, "bold"), f": {model.payoff} {model.criterion}")


def solution_lines(solution: Solution, name: str | None = None) -> list[str]:
    title = solution.method if name in (None, solution.method) else f"{name} ({solution.method})"
    outcome = f"{title}: {solution.status.replace('_', ' ')} in {solution.seconds:.2f} s"
    return [*solution.notes, outcome, *solution.describe()[len(solution.notes) :]]


def solution_text(solution: Solution, name: str | None = None) -> Text:
    lines = solution_lines(solution, name)
    if solution.bound is not None:
        proof = f" ({solution.proof})" if solution.proof else ""
        lines.append(f"proved bound{proof}: no policy does better than {solution.bound:z.7g}")
    return Text("\n  ".join(lines))


def gap(solution: Solution, estimate: Estimate) -> float | None:
    return gap_share(solution.model, solution.bound, estimate)


def gap_share(model: Model, bound: float | None, estimate: Estimate) -> float | None:
    """How far the policy's figure is from the bound, as a share of that figure."""
    if bound is None or not estimate.stable or estimate.mean == 0:
        return None
    return model.sign * (estimate.mean - bound) / abs(estimate.mean)


def share_text(share: float, estimate: Estimate) -> str:
    noise = f" ± {estimate.half_width / abs(estimate.mean):.2%}" * (estimate.half_width > 0)
    return f"{max(share, 0):.2%}{noise}"


def gap_text(solution: Solution, estimate: Estimate) -> list[Text]:
    if (share := gap(solution, estimate)) is None:
        return []
    figures = f"{solution.model.payoff} {estimate.brief}, bound {solution.bound:z.7g}"
    return [Text(f"{figures}, gap at most {share_text(share, estimate)}")]


def comparison_table(model: Model, comparison: Comparison) -> Group:
    table = plain_table()
    table.add_column("policy")
    table.add_column(model.payoff, justify="right")
    if comparison.gaps:
        table.add_column("worse than the best by", justify="right")
    for name, estimate in comparison.items():
        gap = comparison.gaps.get(name)
        cells = [name, estimate.brief, *[gap.brief if gap else ""] * bool(comparison.gaps)]
        table.add_row(*map(Text, cells), style="bold" * (name == comparison.best))
    reasons = [Text(f"{name}: {each.reason}") for name, each in comparison.items() if each.reason]
    simulated = any(estimate.steps for estimate in comparison.values())
    return Group(table, *reasons, *[Text(INTERVAL_NOTE, "dim")] * simulated)
