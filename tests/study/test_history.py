import numpy as np
import pytest

import lpadp
from lpadp.runtime.time_limits import Budget


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    chances = rng.dirichlet(np.full(30, 0.05), (30, 3))
    return lpadp.TabularMDP(chances, rewards=rng.random((30, 3)), discount=0.95)


def test_an_lps_history_ends_at_its_objective(table):
    solution = lpadp.solve(table, "alp")
    (trace,) = solution.history
    assert len(trace.figures) == solution.iterations
    assert trace.figures[-1] == pytest.approx(solution.objective)


def test_value_iterations_residual_contracts_by_the_discount(table):
    (trace,) = lpadp.solve_exact(table, method="vi").history
    figures = np.array(trace.figures)
    assert trace.is_error and len(figures) > 5
    assert (figures[1:] <= 0.95 * figures[:-1] + 1e-12).all()


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("aggregation", {"scheme": lpadp.aggregation.Automatic(8)}),
        ("bellman", {"max_iterations": 3}),
        ("improvement", {}),
        ("q-learning", {"iterations": 3}),
    ],
)
def test_a_history_lies_within_the_solve(table, method, options, monkeypatch):
    monkeypatch.setattr("lpadp.improvement.search.schedule._DEFAULT_WORK", 0.1)
    solution = lpadp.solve(table, method, **options)
    (trace,) = solution.history
    assert list(trace.seconds) == sorted(trace.seconds)
    assert trace.seconds[0] >= 0 and trace.seconds[-1] <= solution.seconds


def test_a_long_history_keeps_its_ends():
    budget = Budget(None)
    for figure in range(10_000):
        budget.note("count", figure)
    (trace,) = budget.trace("count")
    assert len(trace.figures) <= 1000
    assert (trace.figures[0], trace.figures[-1]) == (0, 9999)
