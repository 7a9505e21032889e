"""One entry point for every method."""

import contextlib
import importlib
from dataclasses import replace
from typing import Any

from lpadp.mdp.hooks import offers
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.solution import Bound, Method, Solution
from lpadp.runtime.errors import InputError, SolveError, suggestion
from lpadp.runtime.executors import AnyExecutor
from lpadp.runtime.interrupts import watching
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget, ProgressCallback, one_call, stoppable
from lpadp.study.proofs import checked_against, with_tightest

_GUARD_SECONDS, _GUARD_STEPS = 0.5, 1 << 20

# Each method is imported when it is used, which keeps the others out of a command's start-up.


def _by_alp(model: Model, **options: Any) -> Solution:
    from lpadp.alp.solve import solve_alp
    from lpadp.alp.suggestion import suggestion_for

    if model.criterion.kind != "average":
        return solve_alp(model, **options)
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


def _by_exact(model: Model, *, seed: int, **options: Any) -> Solution:
    from lpadp.exact.solve import solve_exact

    solution: Solution = solve_exact(model, **options)
    return solution


def _imported(module: str, function: str) -> Method:
    def method(model: Model, **options: Any) -> Solution:
        solution: Solution = getattr(importlib.import_module(module), function)(model, **options)
        return solution

    return method


def _by_policy_iteration(evaluator: str) -> Method:
    def method(model: Model, **options: Any) -> Solution:
        from lpadp import learning

        given = {key: options.pop(key) for key in ("trace", "incremental") if key in options}
        options.setdefault("evaluator", getattr(learning, evaluator)(**given))
        return learning.policy_iteration(model, **options)

    return method


METHODS: dict[str, Method] = {
    "alp": _by_alp,
    "aggregation": _imported("lpadp.aggregation.solve", "solve_aggregate"),
    "exact": _by_exact,
    "bellman": _by_bellman,
    "improvement": _imported("lpadp.improvement.search.solve", "improve"),
    "direct-search": _imported("lpadp.improvement.direct_search", "direct_search"),
    "avi": _imported("lpadp.learning", "value_iteration"),
    "q-learning": _imported("lpadp.learning", "q_learning"),
    "sarsa": _imported("lpadp.learning", "sarsa"),
    "api-td": _by_policy_iteration("TD"),
    "api-lstd": _by_policy_iteration("LSTD"),
    "api-lspe": _by_policy_iteration("LSPE"),
    "actor-critic": _imported("lpadp.learning", "actor_critic"),
    "policy-gradient": _imported("lpadp.learning", "policy_gradient"),
    "rollout": _imported("lpadp.learning", "rollout_iteration"),
}
_WITH_EXECUTOR = {"auto", "alp", "improvement"}


def methods_for(model: Model) -> dict[str, Method]:
    """The methods for any model, and those of its family."""
    return METHODS | dict(model.methods())


def method_named(model: Model, method: str) -> str:
    known = ["auto", *methods_for(model)]
    if str(method).casefold() not in known:
        raise InputError(f"unknown method {method!r}; {suggestion(str(method), known)}")
    return method.casefold()


@stoppable
def bound(
    model: Model, *, time_limit: float | None = None, progress: ProgressCallback | None = None
) -> Bound | None:
    """The best bound on the optimum that the model can prove for itself, if it can prove any."""
    require_model(model)
    budget = Budget(time_limit, progress)
    return model.prove_bound(budget)


def _with_own_bound(solution: Solution, budget: Budget) -> Solution:
    """Spend what is left of the budget on the model's own bound, and keep the tighter one."""
    model = solution.model
    is_exact = solution.gain is not None and solution.bound is not None
    is_done = is_exact or solution.proof is not None or solution.status == "interrupted"
    if is_done or not offers(model, "prove_bound"):
        return solution
    try:
        proved = model.prove_bound(budget)
    except KeyboardInterrupt:
        return replace(solution, status="interrupted")
    if proved is None:
        return solution
    status = proved.status if proved.status == "interrupted" else solution.status
    return replace(with_tightest(solution, [proved]), status=status, seconds=budget.elapsed)


def _guarded(solution: Solution, seed: int) -> Solution:
    """Without its bound, if a short measurement of its own policy refutes that."""
    is_exact = solution.method == "exact" and solution.proof is None
    if solution.bound is None or is_exact or solution.status == "interrupted":
        return solution
    from lpadp.simulation.evaluate import evaluate

    seed = int(generator(seed, "check of the bound").integers(2**62))
    try:
        limits: dict[str, Any] = {"time_limit": _GUARD_SECONDS, "max_steps": _GUARD_STEPS}
        figure = evaluate(solution.model, solution.policy, 0.05, seed, **limits)
    except KeyboardInterrupt:
        return replace(solution, status="interrupted")
    except SolveError:
        return solution
    return checked_against(solution, [figure])


def _after_ctrl_c(
    found: Solution | None, model: Model, name: str, options: dict[str, Any], budget: Budget
) -> Solution | None:
    """The best so far, where the method itself has nothing or has not measured what it has."""
    given = (options.get(key) for key in ("start", "initial", "baseline"))
    start = next((each for each in given if isinstance(each, Solution)), None)
    if start is not None and start.model is model and "constraints" not in options:
        from lpadp.study.starting import unless_unmeasured

        return unless_unmeasured(found, start, budget.elapsed)
    if found is None and name == "auto":
        from lpadp.study.auto import untested

        return untested(model, options.get("exclude"), budget)
    return found


def solve(
    model: Model,
    method: str = "auto",
    *,
    time_limit: float | None = None,
    seed: int = 0,
    prove: bool = True,
    start: Any = None,
    executor: "AnyExecutor | None" = None,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Solution:
    """Find a policy with the model's own settings. `options` go to the method.

    A model that can prove a bound of its own then gets the time that is left, unless
    `prove=False`. The methods that can spread their work over `executor` do so. `start` is a
    solution to begin from, or a saved one's path, for this model or one with other numbers.

    Ctrl-C returns the best so far. A named method that has no policy yet raises a `SolveError`
    that is also a `KeyboardInterrupt`.
    """
    budget = Budget(time_limit, progress)
    require_model(model)
    name = method_named(model, method)
    with watching() as watch, one_call(object()):
        if start is not None:
            from lpadp.study.starting import start_option

            options |= start_option(model, name, start)
        if name in _WITH_EXECUTOR and name not in model.methods():
            options["executor"] = executor
        if name == "auto":
            solver = _imported("lpadp.study.auto", "solve_automatically")
            options |= {"methods": methods_for(model), "prove": prove}
        else:
            solver = methods_for(model)[name]
        found = None
        with contextlib.suppress(KeyboardInterrupt):
            found = solver(model, time_limit=time_limit, seed=seed, progress=progress, **options)
        if found is None or found.status == "interrupted":
            found = _after_ctrl_c(found, model, name, options, budget)
        if found is None:
            raise KeyboardInterrupt
        if prove and not watch.is_interrupted:
            found = _with_own_bound(found, budget)
        if not watch.is_interrupted:
            found = _guarded(found, seed)
        is_unsaid = watch.is_interrupted and found.status != "interrupted"
        return replace(found, status="interrupted") if is_unsaid else found
