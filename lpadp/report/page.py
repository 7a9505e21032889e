"""A study's results as one HTML page."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from lpadp.formats.decisions import policy_table
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.solution import Bound, Solution
from lpadp.report import results, summary
from lpadp.report.html import figure, table, write_page
from lpadp.report.network import drawing_of
from lpadp.report.slices import Regions, ValueSlice, by_spread, parts_by_variety
from lpadp.report.summary import distinct_names
from lpadp.report.window import Window, is_fixed
from lpadp.runtime.errors import InputError, LpadpError, TooLargeError, failure_text, require_extra
from lpadp.runtime.files import PathLike, check_writable
from lpadp.runtime.time_limits import Budget, ProgressCallback, stoppable
from lpadp.saving.fingerprint import is_same_problem
from lpadp.study.compare import Comparison, compare
from lpadp.study.solve import is_refuted
from lpadp.study.validation.validate import Validation, fits, own_criterion, validate

_COMPARE_SECONDS, _VALIDATE_SECONDS = 3.0, 5.0
"""The limits on what a page measures for itself."""
_STATES, _PYTHON_STATES, _FACTORED_STATES = 20_000, 3_000, 1_024
_TABLE_ENTRIES = 2_000_000
_MOST_PANELS = 8
_MOST_ROWS, _MOST_TRACE_ROWS = 500, 50
_WITHHELD = "The bound is withheld, because a policy measured better; please report this model."

Parts = Iterator[str]
Solutions = Solution | Iterable[Solution] | Mapping[str, Solution]


def _by_name(solutions: Solutions) -> dict[str, Solution]:
    given = solutions.values() if isinstance(solutions, Mapping) else solutions
    listed = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(each, Solution) for each in listed):
        raise InputError("write_report takes a path, then a Solution, or a list or dict of them")
    names = solutions if isinstance(solutions, Mapping) else (each.method for each in listed)
    return dict(zip(distinct_names(map(str, names)), listed, strict=True))


def _shared_model(model: Model | None, solutions: Mapping[str, Solution]) -> Model:
    if model is None:
        if not solutions:
            raise InputError("a report with no solution needs model=")
        model = next(iter(solutions.values())).model
    require_model(model)
    for name, each in solutions.items():
        if not is_same_problem(model, each.model):
            raise InputError(
                f"a report is about one model, but {name} was found for another, {each.model!r}; "
                "solve the same model object each time"
            )
    return model


def _tightest(model: Model, solutions: Iterable[Solution], own: Bound | None) -> Bound | None:
    """A bound that holds only within a solution's budgets does not bind the other policies."""
    free = (each for each in solutions if each.prices is None)
    bounds = [Bound(s.bound, s.proof or s.method) for s in free if s.bound is not None]
    bounds += [] if own is None else [own]
    return max(bounds, key=lambda bound: model.sign * bound.value, default=None)


def _claim(model: Model, comparison: Comparison, bound: Bound | None) -> str:
    if bound is None:
        return "No bound on the optimum was proved."
    proof = f" ({bound.proof})" if bound.proof else ""
    claim = f"No policy does better than the proved bound{proof} of {bound.value:.7g}."
    if comparison.best is None:
        return claim
    best = comparison[comparison.best]
    if (share := summary.gap_share(model, bound.value, best)) is None:
        return claim
    return f"{claim} The gap is at most {summary.share_text(share, best)}."


def _quick_states(model: Model) -> int:
    """How many states an exact solve gets through in a moment."""
    if model.as_factored() is not None:  # Every state can lead to every other.
        return _FACTORED_STATES
    return _STATES if model.is_compiled else _PYTHON_STATES


def _is_quick(model: Model) -> bool:
    if (table := model.as_table()) is not None:
        entries = len(table.rows.entries) * (model.horizon or 1)
        return entries <= _TABLE_ENTRIES and table.state_count <= 5 * _STATES
    return model.has_dynamics and fits(model, _quick_states(model))


def _require_values(solution: Solution) -> None:
    """A heuristic's values come from an exact evaluation, which may be far from quick."""
    if getattr(solution.value, "is_deferred", False) and not _is_quick(solution.model):
        raise InputError("the policy is a heuristic, with no value function")


def _quick_comparison(model: Model, solutions: Mapping[str, Solution], seed: int) -> Comparison:
    rules = model.heuristics()
    names = distinct_names([*solutions, *rules])
    policies = dict(zip(names, [*solutions.values(), *rules.values()], strict=True))
    if not policies:
        raise InputError("there is no policy to measure")
    share = _COMPARE_SECONDS / len(policies)
    return compare(
        model, policies, 0.02, seed, loser_precision=0.05, exact=_is_quick(model), time_limit=share
    )


def _is_exact(solution: Solution) -> bool:
    return solution.method == "exact" and solution.status in ("solved", "truncated")


def _quick_validation(solution: Solution, seed: int) -> Validation:
    model = solution.model
    if solution.status == "interrupted":
        raise InputError("the solve was interrupted")
    if _is_exact(solution):
        raise InputError("this solution comes from exact DP itself")
    if solution.prices is not None:
        raise InputError("exact DP would ignore this solution's budgets")
    if not model.has_dynamics:
        raise InputError("exact DP needs every action and its probabilities")
    _require_values(solution)
    try:
        if model.is_numbered and not _is_quick(model):  # It has no smaller copy.
            raise TooLargeError
        most = _quick_states(model)
        return validate(model, solution, max_states=most, time_limit=_VALIDATE_SECONDS, seed=seed)
    except TooLargeError:
        raise InputError("the model is too large for a quick exact solve; try validate") from None


@dataclass
class _Study:
    """Each public method makes a section. One that does not apply raises an error that says why."""

    model: Model
    solutions: Mapping[str, Solution]
    comparison: Comparison | None
    validation: Validation | None
    bound: Bound | None
    seed: int

    @property
    def _ranked(self) -> list[str]:
        """The solutions' names, the best first."""
        names = [*(self.comparison or ()), *self.solutions]
        return [name for name in names if name in self.solutions]

    @functools.cached_property
    def _window(self) -> Window:
        return Window(self.solutions[self._ranked[0]])

    def _whose(self, name: str) -> Parts:
        if len(self.solutions) > 1 or (self.comparison and self.comparison.best != name):
            yield f"This is for {name}."

    def solves(self) -> Parts:
        for name, solution in self.solutions.items():
            yield "; ".join(summary.solution_lines(solution, name)) + "."

    def policies(self) -> Parts:
        if self.comparison is None:
            self.comparison = _quick_comparison(self.model, self.solutions, self.seed)
            if self.comparison.interrupted:
                raise KeyboardInterrupt
        return self.measured(plot=True)

    def measured(self, plot: bool = False) -> Parts:
        """The policies' figures, if there are any yet."""
        if (comparison := self.comparison) is None:
            return
        model, best = self.model, comparison.best
        bound = _tightest(model, self.solutions.values(), self.bound)
        if best is not None:
            cost = comparison[best].brief
            yield f"The best policy here is {best}, with a {model.payoff} of {cost}."
        is_withheld = bound is not None and is_refuted(model, bound.value, comparison.values())
        bound = None if is_withheld else bound
        yield _WITHHELD if is_withheld else _claim(model, comparison, bound)
        is_simulated = any(each.steps or each.half_width for each in comparison.values())
        caption = "Bars and ± are 95% intervals, from simulation on fresh random numbers."
        if not all(estimate.converged for estimate in comparison.values()):
            caption += " A hollow dot did not reach the precision asked for."
        if plot:
            yield figure(
                lambda ax: results.plot_policies(comparison, ax, bound=bound, payoff=model.payoff),
                caption if is_simulated or best is None else "These figures are exact.",
                results.policies_size(comparison),
            )
        elif is_simulated:
            yield summary.INTERVAL_NOTE
        yield table(*summary.comparison_cells(model, comparison))
        yield from (f"{name}: {each.reason}." for name, each in comparison.items() if each.reason)

    def network(self) -> Parts:
        drawing = drawing_of(self._window.solution if self.solutions else self.model)
        yield figure(drawing.draw, drawing.caption, drawing.size)
        if drawing.table is not None:
            yield table(*drawing.table, folded="The network as a table")

    def convergence(self) -> Parts:
        traces = [(name, trace) for name, each in self.solutions.items() for trace in each.history]
        if not traces:
            raise InputError("no solve recorded its rounds")
        for name, trace in traces:
            if len(trace.figures) > 1:
                restarts = ", afresh on each larger box" if self.solutions[name].truncation else ""
                caption = f"{name}: {trace.name}{restarts}."
                yield figure(functools.partial(results.draw_trace, trace), caption)
        for name, trace in traces:
            rows = list(zip(trace.seconds, trace.figures, strict=True))
            if len(rows) == 1:
                yield f"{name} recorded one {trace.name}: {rows[0][1]:.6g}. {results.caveat(trace)}"
            else:
                thinned = [*rows[: -1 : len(rows) // _MOST_TRACE_ROWS + 1], rows[-1]]
                yield table(["seconds", trace.name], thinned, folded=f"The figures for {name}")

    def values(self) -> Parts:
        _require_values((window := self._window).solution)
        yield from self._whose(self._ranked[0])
        model, order = window.model, by_spread(window)
        varied = [c for c in order[1:] if c < model.dimension and np.ptp(window.seen[:, c]) > 0]
        alongs = [order[0], *varied[:1]]
        slices = [ValueSlice(window, along, None) for along in alongs]
        criterion = own_criterion(model, window.solution)
        relative = ", so only their differences matter" if criterion.kind == "average" else ""
        yield f"These values are for {model.payoff}s {criterion}{relative}."
        for each in slices:
            yield figure(each.draw, f"The value, by {window.names[each.x]}.")
        for each in slices:
            yield table(*each.table(), folded=f"The values by {window.names[each.x]}")

    def regions(self) -> Parts:
        yield from self._whose(self._ranked[0])
        window, solution, model = self._window, self._window.solution, self.model
        parts = sorted(parts_by_variety(solution)[:_MOST_PANELS])
        if len(parts) < model.parts:
            yield f"These are the {len(parts)} of {model.parts} parts whose choices vary most."
        panels = [Regions(window, part) for part in parts]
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

    def errors(self) -> Parts:
        if (validation := self.validation) is None:
            name = min(self._ranked, key=lambda each: _is_exact(self.solutions[each]))
            yield from self._whose(name)
            validation = _quick_validation(self.solutions[name], self.seed)
            if validation.smaller_copy is not None:
                yield f"To be quick, this check takes at most {_quick_states(self.model):,} states."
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


def _sections(
    study: _Study, wanted: Mapping[str, Callable[[], Parts]], is_interrupted: bool, budget: Budget
) -> dict[str, list[str]]:
    """Neither a failure in one section nor Ctrl-C loses the others."""
    sections, reasons = dict[str, list[str]](), dict[str, str]()
    briefly: dict[str, Callable[[], Parts]] = {"Solves": study.solves, "Policies": study.measured}
    for title, make in wanted.items():
        try:
            if not is_interrupted:
                budget.report("Drawing the report", title)
                sections[title] = list(make())
        except KeyboardInterrupt:
            is_interrupted = True
        except LpadpError as error:
            reasons[title] = str(error)
        except Exception as error:
            reasons[title] = f"this failed with {failure_text(error)}"
        if is_interrupted and title in briefly and (parts := list(briefly[title]())):
            sections[title] = parts
        elif is_interrupted:
            reasons[title] = "the run was interrupted"
    left_out = [f"{title}: {reason}." for title, reason in reasons.items()]
    return sections | {"Left out": left_out} if left_out else sections


@stoppable
def write_report(
    path: PathLike,
    solutions: Solutions,
    comparison: Comparison | None = None,
    validation: Validation | bool | None = None,
    *,
    model: Model | None = None,
    bound: Bound | None = None,
    title: str | None = None,
    brief: bool = False,
    seed: int = 0,
    progress: ProgressCallback | None = None,
) -> None:
    """Write one self-contained HTML page about a solution, or a list or dict of them.

    With no `comparison`, they are measured briefly beside the model's heuristics. With no
    `validation`, the best is set beside exact DP if that is quick; False leaves that out.
    `bound` adds one from `lpadp.bound`. `model` is needed only where there is no solution.
    `brief` draws and measures nothing, as for the rest of a page after Ctrl-C.
    """
    require_extra("matplotlib")
    check_writable(path)
    named = _by_name(solutions)
    subject = _shared_model(model, named)
    for name, argument, kind, source in (
        ("comparison", comparison, Comparison, "compare"),
        ("validation", validation, Validation | bool, "validate"),
        ("bound", bound, Bound, "lpadp.bound"),
    ):
        if not isinstance(argument, kind | None):
            raise InputError(f"{name} must come from {source}, not be a {type(argument).__name__}")

    given = validation if isinstance(validation, Validation) else None
    study = _Study(subject, named, comparison, given, bound, seed)
    has_errors = given is not None or (named and validation is not False)
    wanted = {
        heading: make
        for heading, make, applies in (
            ("Solves", study.solves, named),
            ("Policies", study.policies, True),
            ("Network", study.network, True),
            ("Switching regions", study.regions, named),
            ("Value function", study.values, named),
            ("Convergence", study.convergence, named),
            ("Errors against exact DP", study.errors, has_errors),
        )
        if applies
    }
    sections = _sections(study, wanted, brief, Budget(None, progress))
    goal = "Least" if subject.sense == "min" else "Most"
    subtitle = f"{goal} {subject.payoff} {subject.criterion}"
    write_page(path, subject.name if title is None else title, sections, subtitle)
