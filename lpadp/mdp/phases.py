"""A phase of a method that must not outlast its share of the time."""

import contextlib
from collections.abc import Iterator

from lpadp.mdp.budget import Budget, OutOfTime, working_seconds
from lpadp.mdp.calls import deadline
from lpadp.mdp.interrupts import watching


def seconds_since(began: float) -> float:
    """From a reading of `working_seconds`. Never 0, so that a speed can be found from it."""
    return max(working_seconds() - began, 1e-7)


def share_of(budget: Budget, share: float) -> Budget:
    """A budget for this share of the time that is left."""
    return Budget(share * budget.remaining + 1e-9)


@contextlib.contextmanager
def within(budget: Budget, grace: float = 0.0) -> Iterator[None]:
    """Once the budget is spent, a call of the user's functions raises `OutOfTime`."""
    with deadline(budget, grace) as limit, watching() as watch:
        try:
            yield
        except KeyboardInterrupt:
            if watch.is_interrupted or not limit.has_struck:
                raise
            raise OutOfTime from None


def too_short(budget: Budget) -> str:
    """The note on a solution that is no more than its method's starting point."""
    cause = "the model's steps take too long; make its functions faster, or give more time"
    if budget.compile_seconds > budget.limit / 4:
        cause = f"compiling took {budget.compile_seconds:.0f} s, which the next run is spared"
    return (
        f"the limit of {budget.limit:.3g} s was too short to try anything, so the policy is the "
        f"one that the method starts from: {cause}"
    )
