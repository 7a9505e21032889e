import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import lpadp
from lpadp.mdp.compiled import _FilePerSignature, inlined, kernel


def test_editing_a_function_that_a_cached_kernel_calls_takes_effect(tmp_path):
    source, copy = Path(lpadp.__file__).parent, tmp_path / "lpadp"
    shutil.copytree(source / "mdp", copy / "mdp", ignore=shutil.ignore_patterns("__pycache__"))
    (copy / "__init__.py").touch()
    header = "from lpadp.mdp.compiled import inlined, kernel\n"
    (copy / "outer.py").write_text(
        header + "from lpadp.inner import inner\n@kernel\ndef outer():\n    return inner()\n"
    )
    command = [sys.executable, "-B", "-c", "from lpadp.outer import outer; print(outer())"]
    for answer in (1, 2):
        (copy / "inner.py").write_text(header + f"@inlined\ndef inner():\n    return {answer}\n")
        assert int(subprocess.check_output(command, cwd=tmp_path)) == answer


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
