"""Results as tables for a terminal, and as plain data for JSON."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from lpadp.mdp.model import Model
from lpadp.mdp.solution import Solution
from lpadp.simulation.estimate import Estimate
from lpadp.study.compare import Comparison

if TYPE_CHECKING:
    from lpadp.study.validation.validate import Validation

Cells = tuple[list[str], list[list[Any]]]
"""A table's headings and rows."""

INTERVAL_NOTE = "± is a 95% interval, from simulation on fresh random numbers."
_FIGURES = ("optimum", "gap", "relative_gap", "max_error", "weighted_error", "wrong_share")


def text_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[bool]
) -> Table:
    """No text is taken for markup. Columns are set to the right unless marked in `left`."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading, is_left in zip(headings, left, strict=True):
        table.add_column(Text(heading), justify="left" if is_left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    return table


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
    noise = f" ± {estimate.half_width / abs(estimate.mean):.2%}" if estimate.half_width > 0 else ""
    return f"{max(share, 0):.2%}{noise}"


def gap_text(solution: Solution, estimate: Estimate) -> list[Text]:
    if (share := gap(solution, estimate)) is None:
        return []
    figures = f"{solution.model.payoff} {estimate.brief}, bound {solution.bound:z.7g}"
    return [Text(f"{figures}, gap at most {share_text(share, estimate)}")]


def comparison_cells(model: Model, comparison: Comparison) -> Cells:
    headings = ["policy", model.payoff]
    rows = [[name, estimate.brief] for name, estimate in comparison.items()]
    if gaps := comparison.gaps:
        headings.append("worse than the best by")
        rows = [[name, figure, gaps[name].brief if name in gaps else ""] for name, figure in rows]
    return headings, rows


def comparison_table(model: Model, comparison: Comparison) -> Group:
    headings, rows = comparison_cells(model, comparison)
    table = text_table(headings, rows, [heading == "policy" for heading in headings])
    for row, name in zip(table.rows, comparison, strict=True):
        row.style = "bold" if name == comparison.best else None
    notes = [Text(f"{name}: {each.reason}") for name, each in comparison.items() if each.reason]
    if any(estimate.steps for estimate in comparison.values()):
        notes.append(Text(INTERVAL_NOTE, "dim"))
    return Group(table, *notes)


def _data(record: Any) -> dict[str, Any]:
    return {k: number(v) if isinstance(v, float) else v for k, v in asdict(record).items()}


def validation_data(validation: "Validation") -> dict[str, Any]:
    return {
        "policy_value": {"mean": number(validation.policy_value), "half_width": 0.0},
        **{name: number(getattr(validation, name)) for name in _FIGURES},
        "states": validation.states,
        "wrong_states": validation.wrong_states,
        "smaller_copy": validation.smaller_copy,
        "error_criterion": validation.error_criterion.keywords(),
        "mistakes": list(map(_data, validation.mistakes)),
        "bounds": list(map(_data, validation.bounds)),
        "bounds_hold": validation.bounds_hold,
        "notes": list(validation.notes),
    }


def _figure_table(headings: list[str], rows: list[list[Any]]) -> Table:
    def text(cell: object) -> str:
        return f"{cell:.4g}" if isinstance(cell, float) else "" if cell is None else str(cell)

    left = [isinstance(cell, str) for cell in rows[0]]
    return text_table(headings, (list(map(text, row)) for row in rows), left)


def mistake_cells(validation: "Validation") -> Cells:
    fields = ["state", "action", "best_action", "regret", "visits", "loss"]
    if validation.model.horizon is not None:
        fields.insert(0, "t")
    rows = [[getattr(mistake, field) for field in fields] for mistake in validation.mistakes]
    return [field.replace("_", " ") for field in fields], rows


def bound_cells(validation: "Validation") -> Cells:
    verdicts = {True: "holds", False: "FAILS", None: "does not apply: "}
    claims = [[b.name, b.measured, b.limit, verdicts[b.holds] + b.note] for b in validation.bounds]
    return ["bound", "measured", "limit", ""], claims


def validation_tables(validation: "Validation") -> Group:
    figures = Table.grid(padding=(0, 2))
    for name, text in validation.figures().items():
        figures.add_row(Text(name), Text(text))
    parts: list[RenderableType] = [*map(Text, validation.notes), figures]
    if validation.mistakes:
        parts += ["", _figure_table(*mistake_cells(validation))]
    return Group(*parts, "", _figure_table(*bound_cells(validation)))
