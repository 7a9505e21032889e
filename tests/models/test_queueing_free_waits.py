"""Queues that cost nothing may grow for ever, so their load need not be below 1."""

import pytest
from queueing_bound_cases import queue

import lpadp
from lpadp.models.controlled_queue import ControlledQueue
from lpadp.models.queueing import QueueingNetwork

FREE = {"holding_cost": 0}
FINITE = {
    "alone": ([queue("a", "A", 1, 2, **FREE)], True, 0),
    "beside": ([queue("a", "A", 1, 0.5), queue("b", "A", 1, 3, **FREE)], True, 1),
    "beside, busy": ([queue("a", "A", 1, 0.5), queue("b", "A", 1, 3, **FREE)], False, 1),
    "after": ([queue("a", "A", 1, 0.5, next="b"), queue("b", "B", 0.1, **FREE)], True, 1),
    "shared": ([queue("a", "A", 1, 0.5, next="b"), queue("b", "A", 5, **FREE)], True, 1),
    "before": ([queue("a", "A", 1, 0.9, next="b", **FREE), queue("b", "B", 0.5)], True, 0),
    "feeding": ([queue("a", "A", 1, 2, next="b", **FREE), queue("b", "B", 3)], False, 0.5),
    "trap": ([queue("a", "A", 1, 0.5, next="b"), queue("b", "B", 1, next="b", **FREE)], False, 1),
}
"""Queues, idling, and the cost of the one M/M/1 queue that is paid for."""


@pytest.mark.parametrize("case", FINITE)
def test_the_cost_is_that_of_the_queues_that_are_paid_for(case):
    queues, idling, wanted = FINITE[case]
    network = QueueingNetwork(queues, idling=idling)
    solution = lpadp.solve_exact(network)
    assert solution.gain == pytest.approx(wanted, rel=2e-3, abs=1e-4)
    assert lpadp.bound(network, time_limit=0.2).value <= wanted + 1e-6
    measured = lpadp.evaluate(network, solution.policy, max_steps=10**7)
    assert measured.stable and measured.mean == pytest.approx(wanted, rel=0.03, abs=1e-6)


@pytest.mark.parametrize(
    ("queues", "idling"),
    [
        ([queue("a", "A", 1, 0.9, next="b", **FREE), queue("b", "B", 0.5)], False),
        ([queue("a", "A", 1, 0.9, next="b"), queue("b", "B", 0.5, capacity=9, **FREE)], True),
        ([queue("a", "A", 1, 1.1, next="b"), queue("b", "B", 5, **FREE)], True),
    ],
)
def test_an_overload_that_must_be_paid_for_is_refused(queues, idling):
    with pytest.raises(lpadp.ModelError, match="has a load of"):
        QueueingNetwork(queues, idling=idling)


def test_a_controlled_queue_that_costs_nothing_is_served_as_cheaply_as_it_can_be():
    model = ControlledQueue(0.6, [0.1, 0.3], [2, 5], holding_cost=0)
    assert lpadp.solve_exact(model).gain == pytest.approx(2)
