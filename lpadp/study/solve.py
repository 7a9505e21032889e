"""One entry point for every method."""

import contextlib
from dataclasses import replace
from typing import Any

from lpadp.mdp.hooks import offers
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.solution import Bound, Solution
from lpadp.runtime.errors import SolveError
from lpadp.runtime.executors import AnyExecutor
from lpadp.runtime.interrupts import watching
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget, ProgressCallback, one_call, stoppable
from lpadp.study.methods import method_named, require_suited
from lpadp.study.proofs import checked_against, with_tightest

_CHECK_SECONDS = 0.5
_CHECK_STEPS = 1 << 20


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
    except KeyboardInterrupt:
        return replace(solution, status="interrupted")
    except SolveError:
        return solution
    return checked_against(solution, [figure])


def _after_ctrl_c(
    found: Solution | None, model: Model, name: str, options: dict[str, Any], budget: Budget
) -> Solution | None:
    """The best so far, where the method itself has nothing or has not measured what it has."""
    start = options.get(method_named(model, name).start_option or "start")
    if isinstance(start, Solution) and start.model is model and "constraints" not in options:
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
    entry, name = method_named(model, method), method.casefold()
    require_suited(model, name)
    with watching() as watch, one_call(object()):
        if start is not None:
            from lpadp.study.starting import start_option

            options |= start_option(model, name, start)
        if entry.takes_executor:
            options["executor"] = executor
        if name == "auto":
            options["prove"] = prove
        found = None
        with contextlib.suppress(KeyboardInterrupt):
            found = entry(model, time_limit=time_limit, seed=seed, progress=progress, **options)
        if found is None or found.status == "interrupted":
            found = _after_ctrl_c(found, model, name, options, budget)
        if found is None:
            raise KeyboardInterrupt
        if prove and not watch.is_interrupted:
            found = _with_own_bound(found, budget)
        if not watch.is_interrupted:
            found = _with_checked_bound(found, seed)
        return replace(found, status="interrupted") if watch.is_interrupted else found
