"""Decisions for a terminal, a CSV file or JSON, in the order in which they were asked for."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from lpadp.formats.decisions import ActionValues, Columns, Decisions
from lpadp.mdp.solution import Solution
from lpadp.report.summary import model_data, number, text_table

Found = Sequence[tuple[list[int], Decisions]]
"""For each time, its states' places among all, and their decisions."""
_MOST_SHOWN = 200


def columns(found: Found) -> Columns:
    tables, places = [], []
    for rows, each in found:
        if isinstance(each, ActionValues):
            tables.append(each.by_option())
            places.append(np.array(rows)[each.rows])
        else:
            tables.append(each.by_state())
            places.append(np.array(rows))
    order = np.argsort(np.concatenate(places), kind="stable").tolist()
    joined = {name: [cell for table in tables for cell in table[name]] for name in tables[0]}
    return {name: [cells[row] for row in order] for name, cells in joined.items()}


def _records(each: Decisions) -> list[dict[str, Any]]:
    model, records = each.model, []
    names, cells = zip(*each.state_columns(), strict=True)
    actions, parts = zip(*each.action_names(), strict=True), model.part_names
    for state, action, value in zip(
        zip(*cells, strict=True), actions, each.state_values.tolist(), strict=True
    ):
        records.append(
            {
                "state": state[0] if model.is_numbered else dict(zip(names, state, strict=True)),
                **({"t": each.t} if model.horizon else {}),
                "action": dict(zip(parts, action, strict=True)) if model.parts > 1 else action[0],
                "value": value,
            }
        )
    if isinstance(each, ActionValues):
        fields = dict(each.option_columns())
        for row, *option in zip(each.rows.tolist(), *fields.values(), strict=True):
            records[row].setdefault("options", []).append(dict(zip(fields, option, strict=True)))
    return records


def _in_order(found: Found) -> list[dict[str, Any]]:
    records = {
        place: record
        for rows, each in found
        for place, record in zip(rows, _records(each), strict=True)
    }
    return [records[place] for place in range(len(records))]


def _are_exact(solution: Solution) -> bool:
    return (solution.method, solution.status) == ("exact", "solved")


def about(solution: Solution) -> dict[str, Any]:
    origin = {"method": solution.method, "status": solution.status, "notes": list(solution.notes)}
    return {**model_data(solution.model), **origin, "values_are_exact": _are_exact(solution)}


def data(batches: Iterable[Found]) -> Iterator[dict[str, Any]]:
    for found in batches:
        for record in _in_order(found):
            for each in (record, *record.get("options", ())):
                each["value"] = number(each["value"])
            yield record


def _cell(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={_cell(each)}" for key, each in value.items())
    if isinstance(value, bool):
        return "yes" if value else ""
    if isinstance(value, float):
        return "unknown" if math.isnan(value) else f"{value:.8g}"
    return str(value)


def text(solution: Solution, batches: Sequence[Found]) -> list[RenderableType]:
    model, records = solution.model, chain.from_iterable(map(_in_order, batches))
    goal = f": {model.payoff} {model.criterion}, by {solution.method}"
    status = "" if solution.status == "solved" else f" ({solution.status.replace('_', ' ')})"
    parts: list[RenderableType] = [*map(Text, solution.notes)]
    parts.append(Text.assemble((model.name, "bold"), goal + status))
    for record in islice(records, _MOST_SHOWN):
        when = f" at t = {record['t']}" if "t" in record else ""
        parts += ["", Text(f"state   {_cell(record['state'])}{when}")]
        parts.append(Text.assemble("action  ", (_cell(record["action"]), "bold")))
        parts.append(Text(f"value   {_cell(record['value'])}"))
        if options := record.get("options"):
            rows = (list(map(_cell, option.values())) for option in options)
            left = [heading != "value" for heading in options[0]]
            parts += ["", text_table(list(options[0]), rows, left)]
    if solution.truncation is not None:
        box = f"the solve was cut off at {tuple(solution.truncation.box.upper.tolist())}"
        parts += ["", Text(f"No proof supports these figures: {box}.")]
    elif not _are_exact(solution):
        parts += ["", Text("These values are approximate, and need not agree with one another.")]
    count = sum(len(rows) for found in batches for rows, _ in found)
    if (more := count - _MOST_SHOWN) > 0:
        parts += ["", Text(f"… and {more:,} more states; --out or --json gives them all")]
    return parts
