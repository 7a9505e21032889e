"""The table of methods. A new method is a function, and one entry here or from `register_method`.

The command line's help reads the table, so each method is imported only when it is used.
"""

from __future__ import annotations

import contextlib
import inspect
import pkgutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from lpadp.runtime.errors import InputError, suggestion

if TYPE_CHECKING:
    from lpadp.mdp.model import Model
    from lpadp.mdp.solution import Method, Solution

_CAPABILITIES = {
    "lists_actions": "a list of each state's actions",
    "lists_outcomes": "a list of each action's outcomes",
    "has_dynamics": "a list of each state's actions, and their probabilities",
    "is_compiled": "compiled dynamics",
    "is_finite": "a known limit on its states",
}
_MOST_GRID_DIMENSIONS = 8
"""Beyond this, a grid that fits a rival's share of the time has about two levels to an axis."""


@dataclass(frozen=True)
class RaceTerms:
    """How the automatic race runs a method on one model."""

    share: float | None = None
    """Of the time limit. None is the race's usual share."""
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class MethodEntry:
    """All that `solve`, the automatic race and the commands know of a method."""

    function: Method | str
    """The function, or where it is: "package.module:function"."""
    needs: tuple[str, ...] = ()
    """The flags of a model that must be true."""
    start_option: str | None = None
    """The keyword that takes an earlier solution."""
    takes_executor: bool = False
    route: str | None = None
    """The name under which the automatic method uses it, and `exclude` keeps it out."""
    race_terms: Callable[[Model, Collection[str]], RaceTerms | None] | None = None
    """For a rival in the race: given the model and the routes, its terms, or None to stay out."""
    added_as: str | None = None
    """For a user's method, its name."""

    def suits(self, model: Model) -> bool:
        return all(getattr(model, flag) for flag in self.needs)

    def loaded(self) -> Method:
        function = self.function
        return pkgutil.resolve_name(function) if isinstance(function, str) else function

    def __call__(self, model: Model, **options: Any) -> Solution:
        from lpadp.mdp.solution import Solution

        function = self.loaded()
        try:
            found = function(model, **options)
        except TypeError as error:
            # A signature alone cannot tell, since many methods pass their options on.
            for name in options.keys() - inspect.signature(function).parameters.keys():
                if f"unexpected keyword argument {name!r}" in str(error):
                    raise InputError(f"this method has no option {name!r}") from None
            raise
        if self.added_as is None:
            return found
        if not isinstance(found, Solution) or found.model is not model:
            raise InputError(
                f"the method {self.added_as!r} must return a Solution whose model is the one "
                f"that it was given, not {found!r}"
            )
        return replace(found, method=self.added_as)


def _by_exact(model: Model, *, seed: int, **options: Any) -> Solution:
    from lpadp.exact.solve import solve_exact

    solution: Solution = solve_exact(model, **options)
    return solution


def _by_alp(model: Model, **options: Any) -> Solution:
    from lpadp.alp.solve import solve_alp
    from lpadp.alp.suggestion import suggestion_for

    if model.criterion.kind == "average":
        options.setdefault("discount", suggestion_for(model).discount)
    solution = solve_alp(model, **options)
    return _kept_working(solution, solution.criterion.discount, options)


def _by_bellman(model: Model, **options: Any) -> Solution:
    from lpadp.improvement.bellman import solve_bellman

    discount = options.get("discount") or model.discount
    return _kept_working(solve_bellman(model, **options), discount, options)


def _kept_working(solution: Solution, discount: float, options: dict[str, Any]) -> Solution:
    """Under average cost, a fit on the model's own basis gives up the options that can stall it."""
    is_own_fit = options.get("basis") is None and solution.prices is None
    if solution.model.criterion.kind != "average" or not is_own_fit:
        return solution
    from lpadp.improvement.cautious import without_stalling

    return replace(solution, policy=without_stalling(solution, discount))


def _by_policy_iteration(evaluator_name: str, model: Model, **options: Any) -> Solution:
    from lpadp import learning

    given = {key: options.pop(key) for key in ("trace", "incremental") if key in options}
    options.setdefault("evaluator", getattr(learning, evaluator_name)(**given))
    return learning.policy_iteration(model, **options)


def _usual_terms(model: Model, routes: Collection[str]) -> RaceTerms:
    return RaceTerms()


def _alp_terms(model: Model, routes: Collection[str]) -> RaceTerms | None:
    return RaceTerms() if model.has_dynamics else None


def _aggregation_terms(model: Model, routes: Collection[str]) -> RaceTerms | None:
    from lpadp.mdp.hooks import offers

    if model.dimension > _MOST_GRID_DIMENSIONS and "improvement" in routes:
        return None
    if model.has_dynamics:
        return RaceTerms()
    # A family that says how to store its values knows more than a grid does.
    return RaceTerms(0.2 if offers(model, "suggest_store") else 0.5)


def learner_terms(model: Model, routes: Collection[str]) -> RaceTerms | None:
    """On a simulator it takes the search's place, and shares 75% of the time with aggregation."""
    from lpadp.mdp.hooks import offers

    if model.has_dynamics:
        return None
    aggregation = _aggregation_terms(model, routes) or RaceTerms()
    share = 0.75 - (aggregation.share or 0.0)
    return RaceTerms(share, {"post_decision": offers(model, "post_decision")})


METHODS = {
    "auto": MethodEntry(
        "lpadp.study.auto:solve_automatically", start_option="start", takes_executor=True
    ),
    "alp": MethodEntry(_by_alp, takes_executor=True, route="alp", race_terms=_alp_terms),
    "aggregation": MethodEntry(
        "lpadp:solve_aggregate",
        start_option="baseline",
        route="aggregation",
        race_terms=_aggregation_terms,
    ),
    "exact": MethodEntry(_by_exact, ("has_dynamics",), start_option="initial", route="exact"),
    "bellman": MethodEntry(_by_bellman, start_option="start"),
    "improvement": MethodEntry(
        "lpadp:improve", start_option="start", takes_executor=True, route="improvement"
    ),
    "direct-search": MethodEntry("lpadp:direct_search"),
    "avi": MethodEntry("lpadp.learning:value_iteration"),
    "q-learning": MethodEntry("lpadp.learning:q_learning"),
    "sarsa": MethodEntry("lpadp.learning:sarsa"),
    "api-td": MethodEntry(partial(_by_policy_iteration, "TD")),
    "api-lstd": MethodEntry(
        partial(_by_policy_iteration, "LSTD"), route="improvement", race_terms=learner_terms
    ),
    "api-lspe": MethodEntry(partial(_by_policy_iteration, "LSPE")),
    "actor-critic": MethodEntry("lpadp.learning:actor_critic"),
    "policy-gradient": MethodEntry("lpadp.learning:policy_gradient"),
    "rollout": MethodEntry("lpadp.learning:rollout_iteration"),
}

_REGISTERED: dict[str, MethodEntry] = {}
_added = ContextVar("the user's methods", default=_REGISTERED)


def register_method(
    name: str,
    function: Method | str,
    *,
    needs: Iterable[str] | str = (),
    start_option: str | None = None,
    takes_executor: bool = False,
    races: bool = False,
) -> None:
    """Make `function` a method of `solve`, `sweep`, `validate` and the commands.

    It is called as function(model, time_limit=, seed=, progress=, **options), and returns a
    `Solution`. `needs` names the flags that a model must have, such as "lists_outcomes".
    `start_option` is the keyword that takes an earlier solution. With `races`, the automatic
    method runs it beside its own. A second call with the same name replaces the first.
    """
    if (
        not isinstance(name, str)
        or not name
        or name.casefold() in (*METHODS, "heuristics", "start")
    ):
        raise InputError(f"a new method needs a name that lpadp does not use, not {name!r}")
    name, needs = name.casefold(), (needs,) if isinstance(needs, str) else tuple(needs)
    for flag in needs:
        if flag not in _CAPABILITIES:
            raise InputError(f"needs has no flag {flag!r}; {suggestion(str(flag), _CAPABILITIES)}")
    if not isinstance(function, str):
        try:
            inspect.signature(function).bind_partial("model", time_limit=1, seed=0, progress=None)
        except TypeError as error:
            raise InputError(
                f"the method {name!r} must take (model, time_limit, seed, progress): {error}"
            ) from None
    route, terms = (name, _usual_terms) if races else (None, None)
    entry = MethodEntry(function, needs, start_option, takes_executor, route, terms, name)
    _added.get()[name] = entry


def methods_for(model: Model) -> dict[str, MethodEntry]:
    """The built-in methods, the registered ones, and those of the model's family."""
    own = {name: MethodEntry(function) for name, function in model.methods().items()}
    return METHODS | _added.get() | own


def installed_methods() -> dict[str, MethodEntry]:
    """Those of other packages. The search is slow, so it waits until a name is unknown."""
    from importlib import metadata

    return {
        each.name.casefold(): MethodEntry(each.value, added_as=each.name.casefold())
        for each in metadata.entry_points(group="lpadp.methods")
    }


def method_named(model: Model, name: str) -> MethodEntry:
    known, folded = methods_for(model), str(name).casefold()
    if folded not in known:
        known = installed_methods() | known
    if folded not in known:
        raise InputError(f"unknown method {name!r}; {suggestion(str(name), known)}")
    return known[folded]


def require_suited(model: Model, name: str) -> None:
    for flag in method_named(model, name).needs:
        if not getattr(model, flag):
            raise InputError(
                f"the method {name!r} needs {_CAPABILITIES[flag]}, which {model.name} does not "
                "have; leave the choice to the method 'auto'"
            )


def routes_for(model: Model) -> list[str]:
    """What the automatic method may use. A family's own methods come first."""
    routes = [entry.route for entry in methods_for(model).values() if entry.route]
    return list(dict.fromkeys([*model.methods(), "exact", "heuristics", *routes]))


def added_methods_in(model: Model, name: str) -> dict[str, MethodEntry]:
    """The user's methods, imported, if a solve by this name calls any. One may call another."""
    entry, added = method_named(model, name), _added.get()
    if entry.added_as is not None:
        added = added | {name: entry}
    elif name != "auto" or not any(each.race_terms for each in added.values()):
        return {}
    return {key: replace(each, function=each.loaded()) for key, each in added.items()}


@contextlib.contextmanager
def with_added_methods(methods: dict[str, MethodEntry]) -> Iterator[None]:
    """For one task on a worker: these stand in for whatever its process has registered."""
    token = _added.set(methods)
    try:
        yield
    finally:
        _added.reset(token)
