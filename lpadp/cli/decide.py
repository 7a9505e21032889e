"""`lpadp decide`."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

import lpadp
from lpadp.cli import options
from lpadp.cli.outputs import Outputs
from lpadp.cli.terminal import show, show_long_json, working
from lpadp.runtime.errors import InputError
from lpadp.runtime.time_limits import one_call

if TYPE_CHECKING:
    from lpadp.mdp.model import Model
    from lpadp.mdp.solution import Solution
    from lpadp.report.decisions import Found
    from lpadp.runtime.arrays import IntArray, States

_STATES_AT_ONCE = 8192


def _questions(
    model: "Model", texts: list[str], file: str | None, t: int | None
) -> tuple["States", "IntArray"]:
    """The states, and the time of each."""
    import numpy as np

    from lpadp.formats.states import parse_state, read_states

    times = None
    if file is None:
        states = np.concatenate([parse_state(model, text) for text in texts])
    else:
        states, times = read_states(file, model)
    if t and model.horizon is None:
        raise InputError(f"{model.name} has no horizon, so leave out --t")
    if times is not None and t is not None:
        raise InputError(f"{file} has a column t, so leave out --t")
    times = np.full(len(states), model.as_time(t or 0)) if times is None else times
    if not len(states):
        raise InputError("there are no states to decide in")
    return model.as_states(states), times


def _decisions(
    solution: "Solution", states: "States", times: "IntArray", brief: bool
) -> list["Found"]:
    """In batches, since text takes many times the memory of the arrays that it is made from."""
    import numpy as np

    from lpadp.formats.decisions import take_actions, weigh_actions

    decide_at = take_actions if brief else weigh_actions

    def batch(first: int) -> "Found":
        some, when = (each[first : first + _STATES_AT_ONCE] for each in (states, times))
        groups = [(np.flatnonzero(when == time), time) for time in np.unique(when).tolist()]
        return [(rows.tolist(), decide_at(solution, some[rows], time)) for rows, time in groups]

    return list(map(batch, range(0, len(states), _STATES_AT_ONCE)))


def decide(
    plan: Annotated[str, typer.Argument(metavar="PLAN", help="A file from `lpadp solve --out`.")],
    state: Annotated[
        list[str] | None, typer.Option(help="A state: 3,0 or q1=3,q2=0, or its name. May repeat.")
    ] = None,
    states: Annotated[
        str | None, typer.Option(metavar="FILE", help="A CSV file with a state in each row.")
    ] = None,
    t: Annotated[int | None, typer.Option("--t", help="With a horizon, the time, from 0.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="FILE", help="The model, if it is your own code.")
    ] = None,
    discount: options.Discount = None,
    horizon: options.Horizon = None,
    criterion: options.CriterionName = None,
    brief: Annotated[bool, typer.Option("--brief", help="Leave out the other actions.")] = False,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the answers as CSV.")
    ] = None,
    time_limit: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="For extending a truncated solve to these states."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Give a saved solution's action in a state, with each action's value."""
    overrides: dict[str, Any] = {"discount": discount, "horizon": horizon, "criterion": criterion}
    with working("an answer") as progress, one_call():
        if bool(state) == (states is not None):
            raise InputError("give either --state or --states")
        if model is None and any(each is not None for each in overrides.values()):
            raise InputError("--discount, --horizon and --criterion go with --model")
        outputs = Outputs({"--out": out}, model, plan, states)
        from lpadp.formats.decisions import covering, write_columns
        from lpadp.report import decisions as report

        given = lpadp.load(model, **overrides) if model else None
        solution: Solution = lpadp.load_solution(plan, given)
        outputs.check(solution.model)
        batch, times = _questions(solution.model, state or [], states, t)
        asked = {time: batch[times == time] for time in set(times.tolist())}
        solution = covering(solution, asked, time_limit, progress)
        found = _decisions(solution, batch, times, brief)
        if out is not None:
            write_columns(map(report.columns, found), outputs.spared(out))
    if as_json:
        show_long_json(report.about(solution), "decisions", report.data(found))
    elif out is None:
        show(*report.text(solution, found))
    else:
        sys.stderr.writelines(f"{note}\n" for note in solution.notes)
    outputs.exit_if_moved()
