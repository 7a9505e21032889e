import _thread
import signal
import time

import highspy
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from lpadp import LpadpError
from lpadp.lp import LinearProgram


def random_program(seed, rows=60, columns=6, **options):
    rng = np.random.default_rng(seed)
    objective = rng.normal(size=columns)
    program = LinearProgram(objective, -50, 50, **options)
    program.add_rows(rng.normal(size=(rows, columns)), upper=rng.uniform(1, 2, rows))
    return program, objective


@given(st.integers(0, 999), st.booleans())
def test_answers_meet_the_optimality_conditions_in_either_sense(seed, maximise):
    program, objective = random_program(seed, maximise=maximise)
    outcome = program.solve()
    slack = program.row_upper - program.matrix @ outcome.values
    assert slack.min() > -1e-7
    assert ((1 if maximise else -1) * outcome.row_duals).min() > -1e-7
    np.testing.assert_allclose(outcome.row_duals * slack, 0, atol=1e-7)
    priced = outcome.row_duals @ program.matrix + outcome.column_duals
    np.testing.assert_allclose(priced, objective, atol=1e-7)


def test_slack_rows_can_go_and_the_next_solve_starts_hot():
    program, _ = random_program(0, presolve="off")
    first = program.solve()
    program.keep_rows(first.row_duals != 0)
    program.add_rows(scipy.sparse.csr_array(np.ones((1, 6))), upper=1e6)
    assert program.solve().objective == pytest.approx(first.objective)
    assert program._highs.getInfo().simplex_iteration_count == 0


@pytest.mark.parametrize("entry", [np.nan, np.inf, 1e15])
def test_entries_that_highs_would_mishandle_are_refused(entry):
    with pytest.raises(LpadpError, match="coefficient"):
        LinearProgram(np.ones(1)).add_rows(np.array([[entry]]), upper=1)


@pytest.mark.parametrize("bound", [np.nan, 1e20])
def test_a_huge_bound_is_not_taken_for_infinity(bound):
    with pytest.raises(LpadpError, match="bound"):
        LinearProgram(np.ones(1)).add_rows(np.ones((1, 1)), upper=bound)


def test_small_entries_count():
    program = LinearProgram(np.array([1.0, 0.0]), [0, 1e9], [10, 1e9], maximise=True)
    program.add_rows(np.array([[1.0, 1e-10]]), upper=1)
    assert program.solve().objective == pytest.approx(0.9)


def test_an_answer_that_rests_on_a_dropped_entry_is_refused():
    program = LinearProgram(np.array([1.0, 0.0]), [0, 1e12], [10, 1e12], maximise=True)
    program.add_rows(np.array([[1.0, 1e-13]]), upper=1)
    with pytest.raises(LpadpError, match="no accurate solution"):
        program.solve()


def test_a_bad_option_is_not_ignored():
    with pytest.raises(LpadpError, match="no_such_option"):
        LinearProgram(np.ones(1), no_such_option=1)


def test_too_many_nonzeros_are_refused(monkeypatch):
    monkeypatch.setattr("lpadp.lp.highs.MAX_NONZEROS", 100)
    with pytest.raises(LpadpError, match="nonzeros"):
        random_program(0)


def test_unbounded_and_infeasible_programs_say_so():
    assert LinearProgram(np.ones(2), maximise=True).solve().status == "unbounded"
    program = LinearProgram(np.ones(1), 0, 1)
    program.add_rows(np.ones((1, 1)), lower=2)
    assert program.solve().status == "infeasible"


def test_maximising_with_dualisation_does_not_crash():
    plain, _ = random_program(1, maximise=True)
    dualised, _ = random_program(1, maximise=True, simplex_dualize_strategy=1, presolve="off")
    assert dualised.solve().objective == pytest.approx(plain.solve().objective)


def test_the_time_limit_is_for_each_solve():
    program, _ = random_program(0, rows=2000, columns=60)
    assert program.solve(1e-9).status == "time_limit"
    assert program.solve().status == "optimal"
    spent = program._highs.getRunTime()
    program.solve(5)
    assert program._highs.getOptionValue("time_limit")[1] >= spent + 5


@pytest.mark.parametrize("status", ["kUnknown", "kInfeasible"])
def test_a_false_status_is_retried(monkeypatch, status):
    expected = random_program(0)[0].solve().objective
    lies, truth = [getattr(highspy.HighsModelStatus, status)] * 3, highspy.Highs.getModelStatus
    monkeypatch.setattr(highspy.Highs, "getModelStatus", lambda h: lies.pop() if lies else truth(h))
    assert random_program(0)[0].solve().objective == pytest.approx(expected)


def test_ctrl_c_stops_a_large_solve_and_is_raised_again(monkeypatch):
    program, _ = random_program(0, rows=3000, columns=100)
    run, before = highspy.Highs.run, signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupted(highs):
        _thread.interrupt_main()
        time.sleep(0.2)
        return run(highs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(highspy.Highs, "run", interrupted)
        program.solve()
    signal.signal(signal.SIGINT, before)
    assert program.solve().status == "optimal"
