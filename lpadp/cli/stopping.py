"""What a command still does after Ctrl-C, in under two seconds."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import lpadp
from lpadp.runtime.interrupts import Watch

if TYPE_CHECKING:
    from lpadp.mdp.model import Model
    from lpadp.mdp.policy import AnyPolicy
    from lpadp.mdp.solution import Solution
    from lpadp.study.compare import Comparison

_MEASURE_SECONDS = 0.4


def solved(watch: Watch, model: "Model", method: str, **options: Any) -> "Solution | None":
    """None if Ctrl-C came before the method had a policy."""
    solution = watch.attempt(lambda: lpadp.solve(model, method, **options))
    watch.is_interrupted |= solution is not None and solution.status == "interrupted"
    return solution


def measured(
    watch: Watch,
    model: "Model",
    policies: Mapping[str, "AnyPolicy | Solution"],
    precision: float,
    seed: int,
    rivals: Callable[[], Mapping[str, "AnyPolicy"]] = dict,
    **options: Any,
) -> "Comparison":
    """The full comparison, or what it had at Ctrl-C, or else a short one with no `rivals`."""
    from lpadp.simulation.estimate import CTRL_C, undecided
    from lpadp.study.compare import Comparison

    def in_full() -> Comparison:
        everyone = {**policies, **rivals()}
        return lpadp.compare(model, everyone, precision, seed, **options)

    def briefly() -> Comparison:
        share = _MEASURE_SECONDS / len(policies)
        return lpadp.compare(model, policies, precision, seed, exact=False, time_limit=share)

    if not watch.is_interrupted and (found := watch.attempt(in_full)):
        watch.is_interrupted |= found.interrupted
        if not found.interrupted or any(found[name].stable is not None for name in policies):
            return found
    unknown = dict.fromkeys(policies, replace(undecided(0, CTRL_C), interrupted=True))
    return watch.attempt(briefly, 1.25 * _MEASURE_SECONDS) or Comparison(unknown, {})


def write_if_quick(watch: Watch, path: str, write: Callable[[], object], seconds: float) -> None:
    """After Ctrl-C, a file that takes more than `seconds` is left as it was."""

    def written() -> bool:
        write()
        return True

    if not watch.is_interrupted and watch.attempt(written):
        return
    if not watch.attempt(written, seconds):
        print(f"interrupted: there was no time to write {path}", file=sys.stderr)


def write_report(watch: Watch, path: str, *subjects: Any, **options: Any) -> None:
    """The full page, or as much as it had at Ctrl-C, or else a page with no plots."""

    def written(brief: bool) -> bool:
        lpadp.write_report(path, *subjects, brief=brief, **options)
        return True

    if watch.is_interrupted or not watch.attempt(lambda: written(brief=False)):
        written(brief=True)
