"""The sections of a report. One that does not apply raises an error that says why."""

import functools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from lpadp.formats.decisions import policy_table
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Bound, Solution
from lpadp.report import results, summary
from lpadp.report.html import Markup, figure, table
from lpadp.report.network import drawing_of
from lpadp.report.slices import Regions, ValueSlice, by_spread, parts_by_variety
from lpadp.report.window import Window, is_fixed
from lpadp.runtime.errors import InputError
from lpadp.study.compare import Comparison
from lpadp.study.proofs import is_refuted
from lpadp.study.validation.validate import Validation, own_criterion

Parts = Iterator[str | Markup]

_MOST_PANELS = 8
_MOST_ROWS, _MOST_TRACE_ROWS = 500, 50


def solves(solutions: Mapping[str, Solution]) -> Parts:
    for name, solution in solutions.items():
        yield "; ".join(summary.solution_lines(solution, name)) + "."


def policies(model: Model, comparison: Comparison, bound: Bound | None, plot: bool = True) -> Parts:
    best = comparison.best
    if best is not None:
        yield f"The best policy here is {best}, with a {model.payoff} of {comparison[best].brief}."
    if bound is None:
        yield "No bound on the optimum was proved."
    elif is_refuted(model, bound.value, comparison.values()):
        bound = None
        yield "The bound is withheld, because a policy measured better; please report this model."
    else:
        proof = f" ({bound.proof})" if bound.proof else ""
        claim = f"No policy does better than the proved bound{proof} of {bound.value:.7g}."
        if best and (share := summary.gap_share(model, bound.value, comparison[best])) is not None:
            claim += f" The gap is at most {summary.share_text(share, comparison[best])}."
        yield claim
    is_simulated = any(estimate.steps or estimate.half_width for estimate in comparison.values())
    caption = "Bars and ± are 95% intervals, from simulation on fresh random numbers."
    if not all(estimate.converged for estimate in comparison.values()):
        caption += " A hollow dot did not reach the precision asked for."
    if plot:
        yield figure(
            functools.partial(results.plot_policies, comparison, bound=bound, payoff=model.payoff),
            caption if is_simulated or best is None else "These figures are exact.",
            results.policies_size(comparison),
        )
    elif is_simulated:
        yield summary.INTERVAL_NOTE
    yield table(*summary.comparison_cells(model, comparison))
    yield from (f"{name}: {each.reason}." for name, each in comparison.items() if each.reason)


def network(subject: Model | Solution) -> Parts:
    drawing = drawing_of(subject)
    yield figure(drawing.draw, drawing.caption, drawing.size)
    if drawing.table is not None:
        yield table(*drawing.table, folded="The network as a table")


def convergence(solutions: Mapping[str, Solution]) -> Parts:
    traces = [(name, trace) for name, each in solutions.items() for trace in each.history]
    if not traces:
        raise InputError("no solve recorded its rounds")
    for name, trace in traces:
        if len(trace.figures) > 1:
            restarts = ", afresh on each larger box" if solutions[name].truncation else ""
            caption = f"{name}: {trace.name}{restarts}."
            yield figure(functools.partial(results.draw_trace, trace), caption)
    for name, trace in traces:
        rows = list(zip(trace.seconds, trace.figures, strict=True))
        if len(rows) == 1:
            yield f"{name} recorded one {trace.name}: {rows[0][1]:.6g}. {results.caveat(trace)}"
        else:
            thinned = [*rows[: -1 : len(rows) // _MOST_TRACE_ROWS + 1], rows[-1]]
            yield table(["seconds", trace.name], thinned, folded=f"The figures for {name}")


def values(window: Window) -> Parts:
    model, order = window.model, by_spread(window)
    varied = [c for c in order[1:] if c < model.dimension and np.ptp(window.seen[:, c]) > 0]
    alongs = [order[0], *varied[:1]]
    slices = [ValueSlice.of(window, along, None) for along in alongs]
    criterion = own_criterion(model, window.solution)
    relative = ", so only their differences matter" if criterion.kind == "average" else ""
    yield f"These values are for {model.payoff}s {criterion}{relative}."
    for each in slices:
        yield figure(each.draw, f"The value, by {window.names[each.x]}.")
    for each in slices:
        yield table(*each.table(), folded=f"The values by {window.names[each.x]}")


def regions(window: Window) -> Parts:
    solution, model = window.solution, window.model
    parts = sorted(parts_by_variety(solution)[:_MOST_PANELS])
    if len(parts) < model.parts:
        yield f"These are the {len(parts)} of {model.parts} parts whose choices vary most."
    panels = [Regions.of(window, part) for part in parts]
    if not panels[0].is_slice:
        yield "Each cell shows the choice made most often there in a short simulation."
    if any(panel.has_blanks for panel in panels):
        yield "Blank cells were not visited or solved."
    for panel in panels:
        yield figure(panel.draw, panel.caption)
    is_short = model.is_numbered and (model.state_count or math.inf) <= _MOST_ROWS
    if is_short and is_fixed(solution) and model.horizon is None:
        columns = policy_table(solution)
        yield table(list(columns), zip(*columns.values(), strict=True), "The policy as a table")


def errors(validation: Validation) -> Parts:
    yield from validation.notes
    shown, count = len(validation.sample.error), validation.states
    which = "Each dot is a state" if shown == count else f"{shown:,} of {count:,} states"
    caption = f"{which}. Larger dots are visited more."
    yield figure(functools.partial(results.plot_errors, validation), caption)
    yield table([], validation.figures().items())
    if validation.mistakes:
        yield table(*summary.mistake_cells(validation), folded="The costliest wrong decisions")
    verdict = "all hold" if validation.bounds_hold else "SOME FAIL"
    yield table(*summary.bound_cells(validation), folded=f"The theory's bounds: {verdict}")
