"""A forked child works on, whatever its parent's threads were doing."""

import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import highspy
import numpy as np
import pytest
import scipy.sparse
from numba.core.compiler_lock import global_compiler_lock

from lpadp.lp.description import Description
from lpadp.lp.mip import MixedProgram
from lpadp.runtime import transport, workers
from lpadp.runtime.compiled import kernel
from lpadp.runtime.threads import in_parallel

pytestmark = [
    pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


def in_a_child(work):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(work).get(120)


def best_load():
    weights = np.array([12.0, 7, 11, 8, 9, 6, 14])
    program = Description(
        objective=np.array([24.0, 13, 23, 15, 16, 10, 27]),
        matrix=scipy.sparse.csr_array(weights[None]),
        row_lower=np.zeros(1),
        row_upper=np.array([26.0]),
        lower=np.zeros(7),
        upper=np.ones(7),
        maximise=True,
        integer=np.ones(7, bool),
    )
    return program.objective @ MixedProgram(program).solve().values


def test_a_child_solves_after_highs_has_started_threads_in_its_parent():
    highspy.Highs.resetThreadScheduler(True)
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.setOptionValue("threads", 4)
    highs.addVar(0, 1)
    assert highs.run() == highspy.HighsStatus.kOk
    assert in_a_child(best_load) == 51
    assert best_load() == 51


def needs_every_lock():
    with workers._in_python, transport._opening:
        doubled = kernel(lambda number: 2 * number)
        return sum(in_parallel(lambda piece: doubled(piece.stop - piece.start), 10))


def test_a_child_finds_free_the_locks_that_another_thread_held():
    are_held, has_finished = threading.Event(), threading.Event()

    def hold():
        with workers._in_python, transport._opening:
            with global_compiler_lock:
                are_held.set()
                time.sleep(0.3)
            has_finished.wait()

    assert needs_every_lock() == 20
    with ThreadPoolExecutor(1) as thread:
        thread.submit(hold)
        are_held.wait()
        try:
            assert in_a_child(needs_every_lock) == 20
        finally:
            has_finished.set()
