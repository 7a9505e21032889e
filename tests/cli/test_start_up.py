"""A small solve loads only what it needs, and skips no part of its answer."""

import subprocess
import sys

import numpy as np
import pytest

import lpadp

LIST_MODULES = """
import atexit, sys
atexit.register(lambda: print(*sys.modules))
from lpadp.cli import main
main()
"""
HEAVY = {"scipy.sparse", "scipy.linalg", "numba.np.arraymath", "highspy", "networkx", "pyomo"}


def test_a_warm_solve_of_a_small_table_imports_nothing_heavy(tmp_path):
    path = tmp_path / "model.csv"
    path.write_text("state,action,next_state,probability,cost\na,go,b,1,1\nb,go,a,1,2\n")
    command = [sys.executable, "-c", LIST_MODULES, "solve", path, "--discount=0.9"]
    runs = (subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(2))
    assert any(HEAVY.isdisjoint(run.stdout.split()) for run in runs)  # The first may compile.


@pytest.mark.parametrize("criterion", [{"discount": 0.9}, {"criterion": "average"}, {"horizon": 7}])
@pytest.mark.parametrize(("count", "tol"), [(5, 1e-6), (200, 0.1)])
def test_a_proved_figure_is_the_policys_own(criterion, count, tol):
    rng = np.random.default_rng(0)
    P = rng.dirichlet(np.full(count, 0.1), (count, 3))
    model = lpadp.TabularMDP(P, rewards=rng.random((count, 3)), **criterion)
    solution = lpadp.solve_exact(model, tol)
    shown = lpadp.compare(model, {"exact": solution}, exact=True)["exact"]
    assert shown.mean == pytest.approx(lpadp.evaluate_exact(model, solution.policy).mean, rel=1e-9)
    assert shown.half_width == 0
