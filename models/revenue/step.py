"""One period as a MIP, with which the generic approximate LP searches all states."""

from typing import TYPE_CHECKING, Any

from lpadp.lp.step import Step

if TYPE_CHECKING:
    from lpadp.models.revenue.network import NetworkRevenue


def selling_step(model: "NetworkRevenue", m: Any, t: int) -> Step:
    """It accepts only what has seats. Accepting anything else is the same as refusing it."""
    import pyomo.environ as pyo

    capacities, chances = model.capacities.tolist(), model.probabilities[t].tolist()
    m.seats = pyo.Var(
        range(model.dimension), domain=pyo.Integers, bounds=lambda m, i: (0, capacities[i])
    )
    m.accept = pyo.Var(range(model.parts), domain=pyo.Binary)
    m.has_seat = pyo.ConstraintList()
    outcomes: list[tuple[Any, Any, Any]] = [(max(1 - sum(chances), 0.0), m.seats, 0)]
    for j, route in enumerate(model.incidence.T):
        left = list(m.seats.values())
        for leg in route.nonzero()[0].tolist():
            m.has_seat.add(m.accept[j] <= m.seats[leg])
            left[leg] = m.seats[leg] - m.accept[j]
        outcomes.append((chances[j], left, float(model.fares[j]) * m.accept[j]))
    return Step(state=m.seats, action=m.accept, outcomes=outcomes)
