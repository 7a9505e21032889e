"""The approximate linear program (Schweitzer and Seidmann 1985; de Farias and Van Roy 2003)."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from lpadp.alp.generation import Generated, generate_rows
from lpadp.alp.master import Unbounded
from lpadp.alp.rows import BellmanRows
from lpadp.alp.sampling import MAX_ENTRIES, AllStates, Sampler, as_shares
from lpadp.alp.scan import Scan
from lpadp.alp.suggestion import suggestion_for
from lpadp.basis.base import Basis, BasisLike, as_basis
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.budget import Budget, ProgressCallback
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.errors import InputError, SolveError, TooLargeError, whole_number
from lpadp.mdp.model import Model
from lpadp.mdp.noise import generator
from lpadp.mdp.parallel import serial_blas
from lpadp.mdp.solution import Occupancy, Solution
from lpadp.simulation.policies import greedy, random_actions

DEFAULT_SAMPLES = 40_000
_MOST_DOUBLINGS = 8

Relevance = ArrayLike | Callable[[IntArray], ArrayLike]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AlpSolution(Solution):
    basis: Basis
    states: IntArray
    """The states whose rows the LP has."""
    relevance: FloatArray
    """Their weights in a discounted objective, which sum to 1."""
    discount: float
    """The LP's own, and 1 under average cost."""
    violation: float | None
    """The most by which a row is violated. None if the solve stopped before it checked them all."""

    def describe(self) -> list[str]:
        kind = "average cost" if self.discount == 1 else f"discount {self.discount:g}"
        return [
            f"{self.basis} on {len(self.states):,} states, {kind}",
            f"LP objective {self.objective:.7g}, after {self.iterations} rounds",
        ]


def solve_alp(
    model: Model,
    basis: BasisLike | None = None,
    states: ArrayLike | Sampler | Literal["all"] | None = None,
    *,
    samples: int | None = None,
    decisions: int | None = None,
    relevance: Relevance | None = None,
    discount: float | None = None,
    time_limit: float | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
) -> AlpSolution:
    """Fit V = basis @ weights by an LP, and return it with its greedy policy.

    For costs, the LP maximises Σ relevance(x) V(x) subject to V(x) ≤ cost + discount × E V(x′),
    or under average cost g subject to g + V(x) ≤ cost + E V(x′).

    `states` holds the x: an array (n, d), "all", or a sampler that draws `samples` of them.
    Each has a row for every action, or for `decisions` random ones. `relevance` is a weight for
    each state, or a function that gives them. `discount` solves a discounted stand-in for the
    model. The basis and the sampler default to the model's own.
    """
    budget, rng = Budget(time_limit, progress), generator(seed, "constraint sampling")
    if basis is None or states is None:
        suggestion = suggestion_for(model)
        basis = suggestion.basis if basis is None else basis
        states = suggestion.sampler if states is None else states
    rows = BellmanRows(model, as_basis(basis), _discount(model, discount))
    if rows.has_gain and relevance is not None:
        raise InputError("relevance has no place in an average-cost LP; give a discount= as well")
    source = AllStates() if isinstance(states, str) and states == "all" else states
    if isinstance(source, AllStates) and source.relevance is not None and relevance is None:
        relevance = functools.partial(source.relevance.density, model)
    batch = _first_states(model, source, samples, decisions, relevance, rng)
    can_draw_more = isinstance(source, Sampler) and not isinstance(source, AllStates)

    for _ in range(_MOST_DOUBLINGS + 1):
        weights = np.ones(len(batch)) if relevance is None else relevance
        shares = as_shares(
            weights(batch) if callable(weights) else weights, len(batch), "relevance"
        )
        objective = rows.objective(batch, shares)
        scan = Scan(rows, *_with_decisions(model, batch, decisions, rng), rng)
        pilot = scan.pilot(None if relevance is None or decisions else shares)
        try:
            with serial_blas():
                found = generate_rows(objective, pilot, scan, budget)
            break
        except Unbounded:
            tried = len(batch)
            if not isinstance(source, Sampler) or not can_draw_more or 2 * batch.size > MAX_ENTRIES:
                raise _explain_unbounded(rows, tried, drawn=False) from None
            batch = np.concatenate(
                [batch, model.as_states(source.draw(model, max(tried, 100), rng))]
            )
    else:
        raise _explain_unbounded(rows, tried, drawn=True)

    value = rows.value(found.variables)
    is_complete = isinstance(source, AllStates) and decisions is None
    return AlpSolution(
        model=model,
        method="alp",
        status=found.status,
        value=value,
        policy=greedy(model, value, rows.discount),
        iterations=found.rounds,
        objective=model.sign * float(objective @ found.variables),
        weights=value.weights,
        bound=_bound(rows, found) if is_complete else None,
        occupancy=_occupancy(model, found),
        basis=rows.basis,
        states=batch,
        relevance=shares,
        discount=rows.discount,
        violation=None if found.violation is None else max(found.violation, 0.0),
        seconds=budget.elapsed,
    )


def _discount(model: Model, discount: float | None) -> float:
    if discount is not None and model.horizon is None:
        return Criterion.of(discount, criterion="discounted").discount
    if model.criterion.kind not in ("discounted", "average"):
        raise InputError(
            f"the approximate LP takes discounted and average costs, not costs {model.criterion}"
        )
    return model.discount


def _first_states(
    model: Model,
    source: ArrayLike | Sampler,
    samples: int | None,
    decisions: int | None,
    relevance: Relevance | None,
    rng: np.random.Generator,
) -> IntArray:
    is_drawn = isinstance(source, Sampler) and not isinstance(source, AllStates)
    if samples is not None and not is_drawn:
        raise InputError("samples= needs states= to be a sampler, such as Geometric(0.9)")
    if is_drawn and relevance is not None and not callable(relevance):
        raise InputError("with sampled states, relevance must be a function of the states")
    if isinstance(source, str):
        raise InputError(f"states must be an array, a sampler or 'all', not {source!r}")
    if isinstance(source, Sampler):
        count = DEFAULT_SAMPLES if samples is None else whole_number("samples", samples)
        _check_size(model, count)
        source = source.draw(model, count, rng)
    batch = model.as_states(source)
    if not len(batch):
        raise InputError("states is empty")
    if decisions is not None:
        _check_size(model, len(batch) * whole_number("decisions", decisions))
    return batch


def _check_size(model: Model, count: int) -> None:
    if count * model.dimension > MAX_ENTRIES:
        raise TooLargeError(
            f"{count:,} states are over the limit of {MAX_ENTRIES // model.dimension:,}"
        )


def _with_decisions(
    model: Model, states: IntArray, decisions: int | None, rng: np.random.Generator
) -> tuple[IntArray, IntArray | None]:
    if decisions is None:
        return states, None
    repeated = np.repeat(states, int(decisions), axis=0)
    return repeated, random_actions(model, repeated, rng)


def _explain_unbounded(rows: BellmanRows, count: int, drawn: bool) -> SolveError:
    return SolveError(
        f"the LP is unbounded: the {count:,} states {'drawn' if drawn else 'given'} do not pin "
        f"down its {rows.count} variables, because the value can be raised without limit at "
        "states that they lead to. Spread more states more widely, with some near the start, "
        "or use a smaller basis"
    )


def _bound(rows: BellmanRows, found: Generated) -> float | None:
    """Lowering V by violation / (1 − discount), or g by the violation, satisfies every row."""
    model = rows.model
    if (
        found.violation is None
        or rows.discount != model.discount
        or model.criterion.kind == "total"
    ):
        return None
    if rows.has_gain:
        return model.sign * (rows.gain(found.variables) - found.violation)
    start = float(rows.value(found.variables)(model.start[None])[0])
    return start - model.sign * found.violation / (1 - rows.discount)


def _occupancy(model: Model, found: Generated) -> Occupancy | None:
    if found.duals is None:
        return None
    labels, duals = found.duals
    actions = labels[:, model.dimension :].reshape(len(labels), *model.action_shape)
    return Occupancy(labels[:, : model.dimension], actions, duals)
