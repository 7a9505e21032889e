import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import lpadp
from lpadp.runtime.compiled import inlined, kernel
from lpadp.runtime.kernel_cache import _FilePerSignature

HEADER = "from lpadp.runtime.compiled import inlined, kernel\n"
# `max` and `round` come from Numba's own library, which is compiled through `jit` as well.
OUTER = """from lpadp.inner import inner
@kernel
def outer(numbers):
    return max(round(numbers[0]), inner())
"""


@pytest.fixture
def package(tmp_path):
    """A copy of the package with one cached kernel, and a way to call it in a new process."""
    source, copy = Path(lpadp.__file__).parent, tmp_path / "lpadp"
    shutil.copytree(source / "mdp", copy / "mdp", ignore=shutil.ignore_patterns("__pycache__"))
    (copy / "__init__.py").touch()
    (copy / "outer.py").write_text(HEADER + OUTER)
    usual = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}

    def call(answer=1, first="", **environment):
        (copy / "inner.py").write_text(HEADER + f"@inlined\ndef inner():\n    return {answer}\n")
        program = f"import numpy; from lpadp.outer import outer\n{first}\n"
        program += "print(outer(numpy.zeros(2)), outer.stats.cache_hits.total())"
        command = [sys.executable, "-B", "-c", program]
        output = subprocess.check_output(command, cwd=tmp_path, env=usual | environment)
        return tuple(map(int, output.split()))

    return call


def test_editing_a_function_that_a_cached_kernel_calls_takes_effect(package):
    assert [package(1), package(2), package(2)] == [(1, 0), (2, 0), (2, 1)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and cache folders")
def test_a_cache_that_cannot_be_written_is_done_without(package, tmp_path):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert package(first=full) == (1, 0)
    folder = tmp_path / "lpadp" / "__pycache__"
    folder.rmdir()  # No part of a file is left in it.
    folder.touch()  # Even root cannot make a folder here.
    assert package(XDG_CACHE_HOME=str(folder), NUMBA_CACHE_DIR=str(folder)) == (1, 0)


def test_without_the_jit_only_the_users_functions_stay_in_python(package):
    check = "import numba; outer(numpy.ones(1)); f = lambda: 0; assert numba.njit(f) is f"
    assert package(3, first=check, NUMBA_DISABLE_JIT="1") == (3, 0)


def test_a_damaged_file_is_a_miss_and_is_replaced(tmp_path):
    cache = _FilePerSignature(tmp_path, "kernel", "stamp")
    cache.save("signature", b"machine code")
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole))]
    for damaged in *flipped, *(whole[:n] for n in range(len(whole))), bytes(4), bytes(len(whole)):
        path.write_bytes(damaged)
        assert cache.load("signature") is None
    cache.save("signature", b"machine code")
    assert cache.load("signature") == b"machine code"


def test_processes_that_fill_the_cache_at_once_keep_their_kernels_apart(tmp_path):
    def save(number):
        _FilePerSignature(tmp_path, "kernel", "stamp").save(("signature", number), number)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(save, range(200)))
    cache = _FilePerSignature(tmp_path, "kernel", "stamp")
    assert [cache.load(("signature", number)) for number in range(201)] == [*range(200), None]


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
