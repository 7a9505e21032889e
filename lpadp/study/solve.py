"""One entry point for every method, with the start before it and the checked bound after it."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from lpadp.mdp.box import Box
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.solution import Bound, Solution
from lpadp.runtime.errors import InputError, SolveError
from lpadp.runtime.executors import AnyExecutor
from lpadp.runtime.interrupts import watching
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget, ProgressCallback, one_call, stoppable, until_stopped
from lpadp.simulation.estimate import Estimate
from lpadp.study.methods import method_named, methods_for, require_suited

_HALF_WIDTHS = 2.0
"""A tight bound lies outside one half-width of an optimal policy's figure in one run of 40."""
_ROUNDING = 1e-6
_CHECK_SECONDS = 0.5
_CHECK_STEPS = 1 << 20


def with_tightest(solution: Solution, sources: Iterable[Bound | Solution]) -> Solution:
    """With the first of the tightest bounds, its own included, and the name of that proof."""
    sign = solution.model.sign
    for source in sources:
        value = source.value if isinstance(source, Bound) else source.bound
        if value is not None and (solution.bound is None or sign * value > sign * solution.bound):
            solution = replace(solution, bound=value, proof=source.proof)
    return solution


def is_refuted(model: Model, bound: float | None, estimates: Iterable[Estimate]) -> bool:
    """Whether some policy's own figure beats the bound, beyond noise.

    Then a premise of the proof has failed, and the bound must not be shown.
    """
    return bound is not None and any(
        model.sign * (bound - each.mean) > _HALF_WIDTHS * each.half_width + _ROUNDING * abs(bound)
        for each in estimates
        if each.converged and each.stable
    )


def checked_against(solution: Solution, estimates: Iterable[Estimate]) -> Solution:
    """The solution, without its bound if these figures for policies of its model refute it."""
    # Under a budget, the bound does not speak of policies that overspend.
    if solution.prices is not None or not is_refuted(solution.model, solution.bound, estimates):
        return solution
    doubt = "its bound is withheld, because a policy measured better; please report this model"
    return replace(solution, bound=None, proof=None, notes=(*solution.notes, doubt))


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
    if is_done or (proved := model.prove_bound(budget)) is None:
        return solution
    status = proved.status if proved.status == "interrupted" else solution.status
    return replace(with_tightest(solution, [proved]), status=status, seconds=budget.elapsed)


def _with_checked_bound(solution: Solution, seed: int) -> Solution:
    """Without its bound, if a short measurement of its own policy refutes that."""
    is_exact = solution.method == "exact" and solution.proof is None
    if solution.bound is None or is_exact or solution.status == "interrupted":
        return solution
    from lpadp.simulation.evaluate import evaluate

    model, seed = solution.model, int(generator(seed, "check of the bound").integers(2**62))
    try:
        figure = evaluate(
            model, solution.policy, 0.05, seed, time_limit=_CHECK_SECONDS, max_steps=_CHECK_STEPS
        )
    except SolveError:
        return solution
    return checked_against(solution, [figure])


def _start_option(model: Model, method: str, start: Any) -> dict[str, Any]:
    """The keyword that gives a solution, or a saved one's path, to a method."""
    option = method_named(model, method).start_option
    if isinstance(start, str | os.PathLike):
        from lpadp.saving.solutions import read_solution

        start = _moved(read_solution(start, model, (), changed=True), model)
    elif not isinstance(start, Solution):
        return {option or "start": start}  # Some methods take policies or parameters.
    elif start.model is not model:
        start = _moved(start, model)
    if option is None:
        others = ", ".join(name for name, each in methods_for(model).items() if each.start_option)
        raise InputError(f"the method {method!r} cannot begin from a solution; use one of {others}")
    return {option: start}


def _moved(start: Solution, model: Model) -> Solution:
    """On a model with other states, as for a new capacity, the values are carried on."""
    from lpadp.basis.value import LinearValue
    from lpadp.exact.solution import TablePolicy, TableValue
    from lpadp.saving.fingerprint import order_difference
    from lpadp.simulation.policies import greedy

    old, value, policy = start.model, start.value, start.policy
    facts = ("dimension", "sense", "horizon", "action_shape")
    is_alike = all(getattr(old, key) == getattr(model, key) for key in facts)
    if not is_alike or model.is_numbered or order_difference(model, old):
        return start.for_model(model)
    # These class tests choose the data to carry: a table by state, or else weights.
    if isinstance(value, TableValue) and isinstance(policy, TablePolicy):
        spaces = {id(space): space for space in value.schedule.spaces}.values()
        listed = np.concatenate([space.states() for space in spaces])
        box = value.trusted or Box(listed.min(axis=0), listed.max(axis=0))
        value = TableValue(model, value.schedule, value.table, box)
        policy = TablePolicy(model, policy.schedule, policy.table, box)
    else:
        try:
            return start.for_model(model)
        except InputError:
            if not isinstance(value, LinearValue):
                raise
            policy = greedy(model, value)
    return replace(_as_start(start, 0.0), model=model, value=value, policy=policy)


def _as_start(start: Solution, seconds: float) -> Solution:
    kept = {key: getattr(start, key) for key in ("model", "status", "value", "policy", "weights")}
    return Solution(method="start", seconds=seconds, iterations=0, **kept)


def _after_ctrl_c(
    found: Solution | None, model: Model, name: str, options: dict[str, Any], budget: Budget
) -> Solution:
    """The best so far, where the method itself has nothing or has not measured what it has."""
    start = options.get(method_named(model, name).start_option or "start")
    if isinstance(start, Solution) and start.model is model and "constraints" not in options:
        if found is not None and found.winner is not None:  # A race has set it beside the start.
            return found
        kept = replace(_as_start(start, budget.elapsed), status="interrupted")
        return with_tightest(kept, [] if found is None or found.prices is not None else [found])
    if found is not None:
        return found
    if name != "auto":
        raise KeyboardInterrupt
    from lpadp.study.auto import untested

    return untested(model, options.get("exclude"), budget)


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
    entry, name = method_named(model, method), method.casefold()
    require_suited(model, name)
    with watching() as watch, one_call(object()):
        if start is not None:
            options |= _start_option(model, name, start)
        if entry.takes_executor:
            options["executor"] = executor
        if name == "auto":
            options["prove"] = prove
        found = None
        with contextlib.suppress(KeyboardInterrupt):
            found = entry(model, time_limit=time_limit, seed=seed, progress=progress, **options)
        if found is None or found.status == "interrupted":
            found = _after_ctrl_c(found, model, name, options, budget)
        with until_stopped() as ending:
            if prove and not watch.is_interrupted:
                found = _with_own_bound(found, budget)
            if not watch.is_interrupted:
                found = _with_checked_bound(found, seed)
        is_interrupted = watch.is_interrupted or ending.status == "interrupted"
        return replace(found, status="interrupted") if is_interrupted else found
