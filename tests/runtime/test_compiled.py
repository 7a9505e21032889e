import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from lpadp.runtime import ModelError, kernel_cache, numba_internals
from lpadp.runtime.compiled import inlined, kernel

# `max` and `round` come from Numba's own library, which is compiled through `jit` as well.
FAMILY = """
from typing import NamedTuple
import numba, numpy, rates
from lpadp.runtime.compiled import inlined, kernel, record

@record()
class Shop(NamedTuple):
    stock: numpy.ndarray

    def worth(self, factor):
        return max(round(self.stock[0]), factor * rates.price())

@kernel
def total(shop):
    return shop.worth(1)

def report():
    print(total(Shop(numpy.zeros(2))), total.stats.cache_hits.total())
"""
RATES = "import numba\nPRICE = {}\n@numba.njit\ndef price():\n    return PRICE\n"
AS_MODEL_FILE = "import runpy; runpy.run_path('family.py', run_name='gone')['report']()"


@pytest.fixture
def run(tmp_path):
    """Run an outside package's kernel in a new process, for its answer and its cache hits."""
    (tmp_path / "family.py").write_text(FAMILY)
    usual = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}

    def call(price=1, program="import family; family.report()", first="", **environment):
        (tmp_path / "rates.py").write_text(RATES.format(price))
        command = [sys.executable, "-B", "-c", f"{first}\n{program}"]
        output = subprocess.check_output(command, cwd=tmp_path, env=usual | environment)
        return tuple(map(int, output.split()))

    return call


def test_an_outside_kernel_is_cached_and_sees_edits_in_another_file(run):
    assert [run(1), run(2), run(2), run(1)] == [(1, 0), (2, 0), (2, 1), (1, 1)]


def test_a_kernel_that_calls_a_used_kernel_is_cached(run, tmp_path):
    twice = "@kernel\ndef twice(shop):\n    return 2 * total(shop)\n"
    (tmp_path / "family.py").write_text(FAMILY + twice)
    program = """
from family import *
report()
print(twice(Shop(numpy.zeros(2))), twice.stats.cache_hits.total())
"""
    assert [run(3, program), run(3, program)] == [(3, 0, 6, 0), (3, 1, 6, 1)]


def test_a_file_that_cannot_be_imported_again_is_cached_too(run):
    assert [run(4, AS_MODEL_FILE), run(4, AS_MODEL_FILE)] == [(4, 0), (4, 1)]


def test_a_constant_that_changed_after_it_was_compiled_does_not_spoil_the_cache(run):
    first = "import rates; rates.price(); rates.PRICE = 7"
    assert run(5, first=first) == (5, 0)
    assert run(5, first="import rates; rates.PRICE = 7") == (7, 0)


def test_a_global_that_changes_between_two_kernels_is_refused(run):
    program = """
import family, rates, lpadp
from lpadp.runtime import kernel
family.report()
rates.PRICE = 9
try:
    kernel(lambda: rates.price())()
except lpadp.ModelError:
    print(-1)
"""
    assert run(1, program) == (1, 0, -1)


def test_a_global_that_only_shares_a_name_with_a_field_may_change(run):
    program = """
import family, numpy
family.stock = 1
family.report()
family.stock = 2
print(family.total(family.Shop(numpy.zeros(2, numpy.float32))))
"""
    assert run(1, program) == (1, 0, 1)


HELPERS = {
    "cached by Numba": "@numba.njit(cache=True)\ndef price():\n    return PRICE",
    "overloaded": "def price(): ...\nnumba.extending.overload(price)(lambda: lambda: PRICE)",
}


@pytest.mark.parametrize("helper", HELPERS.values(), ids=HELPERS)
def test_code_whose_constants_cannot_be_seen_is_not_cached(run, tmp_path, helper):
    (tmp_path / "helper.py").write_text(f"import numba\nfrom rates import PRICE\n{helper}\n")
    (tmp_path / "family.py").write_text(FAMILY.replace("numpy, rates", "numpy, helper as rates"))
    assert run(3) == (3, 0)
    assert not list(tmp_path.rglob("family*.nbc"))


def test_a_file_named_like_a_standard_module_is_watched_too(run, tmp_path):
    (tmp_path / "family.py").write_text(FAMILY.replace("numpy, rates", "numpy, sched as rates"))
    for price in 1, 2:
        (tmp_path / "sched.py").write_text(RATES.format(price))
        assert run() == (price, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and cache folders")
def test_a_cache_that_cannot_be_written_is_done_without(run, tmp_path):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert run(first=full) == (1, 0)
    folder = tmp_path / "__pycache__"
    folder.rmdir()  # No part of a file is left in it.
    folder.touch()  # Even root cannot make a folder here.
    assert run(XDG_CACHE_HOME=str(folder), NUMBA_CACHE_DIR=str(folder)) == (1, 0)


def test_without_the_jit_only_the_users_functions_stay_in_python(run):
    program = """
import numba, numpy
from lpadp.runtime.compiled import inlined, kernel
inner = inlined(lambda: 3)
print(kernel(lambda numbers: max(round(numbers[0]), inner()))(numpy.zeros(1)))
assert numba.njit(plain := lambda: 0) is plain
"""
    assert run(program=program, NUMBA_DISABLE_JIT="1") == (3,)


def test_this_numba_has_every_private_name_that_we_use():
    assert numba_internals.MISSING == []


def test_without_numbas_private_names_results_are_the_same(run):
    hide = """
import pkgutil
def missing(name):
    raise AttributeError(name)
usual, pkgutil.resolve_name = pkgutil.resolve_name, missing
from lpadp.runtime import numba_internals
pkgutil.resolve_name = usual
assert len(numba_internals.MISSING) > 10
"""
    program = """
import family, lpadp
family.report()
outcomes = lambda state, action: [(0.5, (0,), action), (0.5, (1,), 3 - 2 * action)]
model = lpadp.MDP(lambda state: [0, 1], outcomes, start=(0,), horizon=3)
print(round(lpadp.solve_exact(model).value([[0]])[0]))
"""
    assert run(2, program, first=hide) == (2, 0, 3)


def test_a_damaged_file_is_a_miss(tmp_path):
    kernel_cache.write_checked(path := tmp_path / "kernel.nbc", b"machine code")
    whole = path.read_bytes()
    assert kernel_cache.read_checked(path) == b"machine code"
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole))]
    for damaged in *flipped, *(whole[:n] for n in range(len(whole))), bytes(4), bytes(len(whole)):
        path.write_bytes(damaged)
        assert kernel_cache.read_checked(path) is None


def test_writers_that_fill_the_cache_at_once_leave_one_whole_file(tmp_path):
    path, contents = tmp_path / "kernel.nbc", [bytes([n]) * 10_000 for n in range(200)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda content: kernel_cache.write_checked(path, content), contents))
    assert list(tmp_path.iterdir()) == [path]
    assert kernel_cache.read_checked(path) in contents


def test_an_error_in_an_inlined_function_reaches_the_caller():
    @inlined
    def halved(number):
        if number % 2:
            raise ValueError("odd")
        return number // 2

    quartered = kernel(lambda number: halved(halved(number)))
    assert quartered(12) == 3
    with pytest.raises(ValueError, match="odd"):
        quartered(6)


def test_a_record_without_its_decorator_is_named():
    class Forgotten(NamedTuple):
        size: int

    with pytest.raises(ModelError, match="Forgotten needs @record"):
        kernel(lambda dynamics: dynamics.open())(Forgotten(1))


def test_observing_runs_is_cached_even_after_plain_simulation(run):
    program = """
import numpy, lpadp
from lpadp.simulation import replications
model = lpadp.TabularMDP(numpy.ones((1, 2, 1)), [[1.0, 2.0]], discount=0.5)
policy = lpadp.solve_exact(model).policy
runs = replications.Replications(model, policy, numpy.random.default_rng(0), 2)
runs.advance(1)
runs.trace(numpy.array([1]))
print(replications._trace.stats.cache_hits.total())
"""
    run(program=program)
    assert run(program=program) == (1,)
