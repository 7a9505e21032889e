"""A validation as tables for a terminal, and as plain data for JSON."""

from dataclasses import asdict
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from lpadp.report.summary import number, plain_table
from lpadp.study.validation.validate import Validation

_FIGURES = ("optimum", "gap", "relative_gap", "max_error", "weighted_error", "wrong_share")


def _data(record: Any) -> dict[str, Any]:
    return {k: number(v) if isinstance(v, float) else v for k, v in asdict(record).items()}


def validation_data(validation: Validation) -> dict[str, Any]:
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


def _table(headings: list[str], rows: list[list[Any]]) -> Table:
    table = plain_table()
    for heading, cell in zip(headings, rows[0], strict=True):
        table.add_column(heading, justify="left" if isinstance(cell, str) else "right")
        table.columns[-1].overflow = "fold"
    for row in rows:
        texts = (f"{c:.4g}" if isinstance(c, float) else "" if c is None else str(c) for c in row)
        table.add_row(*map(Text, texts))
    return table


def mistake_rows(validation: Validation) -> tuple[list[str], list[list[Any]]]:
    timed = validation.model.horizon is not None
    headings = [*["t"] * timed, "state", "action", "best action", "regret", "visits", "loss"]
    return headings, [
        [*[m.t] * timed, m.state, m.action, m.best_action, m.regret, m.visits, m.loss]
        for m in validation.mistakes
    ]


def bound_rows(validation: Validation) -> tuple[list[str], list[list[Any]]]:
    verdicts = {True: "holds", False: "FAILS", None: "does not apply: "}
    claims = [[b.name, b.measured, b.limit, verdicts[b.holds] + b.note] for b in validation.bounds]
    return ["bound", "measured", "limit", ""], claims


def validation_tables(validation: Validation) -> Group:
    figures = Table.grid(padding=(0, 2))
    for name, text in validation.figures().items():
        figures.add_row(Text(name), Text(text))
    parts: list[RenderableType] = [*map(Text, validation.notes), figures]
    if validation.mistakes:
        parts += ["", _table(*mistake_rows(validation))]
    return Group(*parts, "", _table(*bound_rows(validation)))
