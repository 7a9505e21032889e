"""A study's results as one HTML page."""

import functools
from collections.abc import Callable, Iterable, Mapping

from lpadp.improvement.search.solve import PolicyCost
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.solution import Bound, Solution
from lpadp.mdp.storing import Stored
from lpadp.report import sections
from lpadp.report.html import Markup, Section, write_page
from lpadp.report.summary import distinct_names
from lpadp.report.window import Window
from lpadp.runtime.errors import InputError, LpadpError, TooLargeError
from lpadp.runtime.extras import require_extra
from lpadp.runtime.files import PathLike, check_writable
from lpadp.runtime.time_limits import Budget, ProgressCallback, stoppable
from lpadp.saving.fingerprint import outline, outline_difference
from lpadp.study.compare import Comparison, compare
from lpadp.study.validation.copies import fits
from lpadp.study.validation.validate import Validation, validate

_COMPARE_SECONDS, _VALIDATE_SECONDS = 3.0, 5.0
"""The limits on what a page measures for itself."""
_STATES, _PYTHON_STATES, _FACTORED_STATES = 20_000, 3_000, 1_024
_TABLE_ENTRIES = 2_000_000

Solutions = Solution | Iterable[Solution] | Mapping[str, Solution]


def _by_name(solutions: Solutions) -> dict[str, Solution]:
    given = solutions.values() if isinstance(solutions, Mapping) else solutions
    listed = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(each, Solution) for each in listed):
        raise InputError("write_report takes a path, then a Solution, or a list or dict of them")
    names = solutions if isinstance(solutions, Mapping) else (each.method for each in listed)
    return dict(zip(distinct_names(map(str, names)), listed, strict=True))


def _is_same_problem(model: Model, other: Model) -> bool:
    """So that a bound for one holds for the other, which equal dynamics alone do not ensure."""
    if not model.same_dynamics(other) or outline_difference(model, Stored(outline(other), None)):
        return False
    if model.horizon is None or (table := model.as_table()) is None:
        return True
    states = table.box.states()
    return bool((model.terminal(states) == other.terminal(states)).all())


def _shared_model(model: Model | None, solutions: Mapping[str, Solution]) -> Model:
    if model is None:
        if not solutions:
            raise InputError("a report with no solution needs model=")
        model = next(iter(solutions.values())).model
    require_model(model)
    for name, each in solutions.items():
        if not _is_same_problem(model, each.model):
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
    if isinstance(solution.value, PolicyCost) and not _is_quick(solution.model):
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


class _Builder:
    """Gathers sections. Neither a failure in one nor Ctrl-C loses the others."""

    def __init__(self, progress: ProgressCallback | None, is_interrupted: bool) -> None:
        self._budget, self._is_interrupted = Budget(None, progress), is_interrupted
        self._sections: list[Section] = []
        self._reasons: list[str | Markup] = []

    def add(
        self,
        title: str,
        make: Callable[[], sections.Parts],
        *opening: str,
        briefly: Callable[[], sections.Parts] | None = None,
    ) -> None:
        """`briefly` makes what is left of the section after Ctrl-C."""
        reason = "the run was interrupted"
        try:
            if not self._is_interrupted:
                self._budget.report("Drawing the report", title)
                self._sections.append(Section(title, [*opening, *make()]))
                return
        except KeyboardInterrupt:
            self._is_interrupted = True
        except LpadpError as error:
            reason = str(error)
        except Exception as error:
            reason = f"this failed with {type(error).__name__}: {error}"
        if self._is_interrupted and briefly is not None and (parts := list(briefly())):
            self._sections.append(Section(title, parts))
        else:
            self._reasons.append(f"{title}: {reason}.")

    def sections(self) -> list[Section]:
        left_out = [Section("Left out", self._reasons)] if self._reasons else []
        return self._sections + left_out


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
    for name, given, kind, source in (
        ("comparison", comparison, Comparison, "compare"),
        ("validation", validation, Validation | bool, "validate"),
        ("bound", bound, Bound, "lpadp.bound"),
    ):
        if not isinstance(given, kind | None):
            raise InputError(f"{name} must come from {source}, not be a {type(given).__name__}")

    def policies(plot: bool = True) -> sections.Parts:
        nonlocal comparison
        if plot and comparison is None:
            comparison = _quick_comparison(subject, named, seed)
            if comparison.interrupted:
                raise KeyboardInterrupt
        if comparison is not None:
            tightest = _tightest(subject, named.values(), bound)
            yield from sections.policies(subject, comparison, tightest, plot)

    builder = _Builder(progress, brief)
    if named:
        solves = functools.partial(sections.solves, named)
        builder.add("Solves", solves, briefly=solves)
    builder.add("Policies", policies, briefly=lambda: policies(plot=False))
    ranked = [name for name in [*(comparison or ()), *named] if name in named]

    def whose(name: str) -> list[str]:
        is_plain = len(named) == 1 and not (comparison and comparison.best != name)
        return [] if is_plain else [f"This is for {name}."]

    def values() -> sections.Parts:
        _require_values(window.solution)
        return sections.values(window)

    def errors() -> sections.Parts:
        if isinstance(validation, Validation):
            yield from sections.errors(validation)
            return
        name = min(ranked, key=lambda each: _is_exact(named[each]))
        yield from whose(name)
        if (found := _quick_validation(named[name], seed)).smaller_copy is not None:
            yield f"To be quick, this check takes at most {_quick_states(subject):,} states."
        yield from sections.errors(found)

    builder.add("Network", lambda: sections.network(named[ranked[0]] if ranked else subject))
    if ranked:
        window = Window(named[ranked[0]])
        builder.add("Switching regions", lambda: sections.regions(window), *whose(ranked[0]))
        builder.add("Value function", values, *whose(ranked[0]))
        builder.add("Convergence", lambda: sections.convergence(named))
    if isinstance(validation, Validation) or (ranked and validation is not False):
        builder.add("Errors against exact DP", errors)
    goal = "Least" if subject.sense == "min" else "Most"
    subtitle = f"{goal} {subject.payoff} {subject.criterion}"
    write_page(path, subject.name if title is None else title, builder.sections(), subtitle)
