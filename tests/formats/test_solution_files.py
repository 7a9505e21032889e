"""Stored samples of each format version, and files that are damaged or foreign."""

import contextlib
import copy
import json
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from saving_cases import contents, own_queue, refused, rewrite, table

import lpadp
from lpadp.saving import solutions

SAMPLES = Path(__file__).with_name("saved")
WANTED = json.loads((SAMPLES / "1" / "decisions.json").read_text())
FUZZ = settings(max_examples=300, deadline=None, derandomize=True, database=None)
JUNK = [None, True, -1, 0, 1, 2, 7, 10**12, 10**30, 0.5, -1e308, "", "x", "os:system", [], [[1]]]
JUNK += [{}, {"keys": {}}, {"number": "nan"}, {"piece": 0}, {"piece": 1}, {"array": "a2"}]


def load(name, path=None):
    model = own_queue(room=20) if name == "own-model" else None
    return lpadp.load_solution(path or SAMPLES / "1" / f"{name}.npz", model)


def assert_decides(solution, wanted):
    states, t = wanted["states"], wanted["t"]
    assert solution.policy(states, t).tolist() == wanted["actions"]
    assert solution.value(states, t) == pytest.approx(wanted["values"], rel=1e-9)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damage") / "plan.npz"


@pytest.mark.parametrize("name", WANTED)
def test_a_stored_sample_gives_its_decisions(name):
    assert_decides(load(name), WANTED[name])


@pytest.mark.parametrize("name", WANTED)
def test_a_stored_sample_gives_each_figure_that_it_holds(name):
    (header, arrays), loaded = contents(SAMPLES / "1" / f"{name}.npz"), load(name)
    for key, held in header["solution"]["keys"].items():
        if isinstance(held, dict) and "array" in held:
            np.testing.assert_array_equal(getattr(loaded, key), arrays[held["array"]])
        elif not isinstance(held, dict | list) and key not in ("repeat", "status"):
            assert getattr(loaded, key) == held
    assert loaded.describe() == header["solution"]["keys"]["lines"]


def test_a_file_cannot_supply_a_special_method(path):
    header, arrays = contents(SAMPLES / "1" / "network-alp.npz")
    fields = header["solution"]["keys"]
    fields["__deepcopy__"] = fields["policy"]
    rewrite(path, header, arrays)
    assert not hasattr(lpadp.load_solution(path), "__deepcopy__")


def test_each_version_has_samples():
    assert {int(folder.name) for folder in SAMPLES.iterdir()} == {*range(1, solutions.VERSION + 1)}


def test_foreign_files_are_named_for_what_they_are(path):
    refused("No such file", path.with_name("none.npz"))
    refused("not an ordinary file", path.parent)
    lpadp.save_model(table(), path)
    refused("holds a model", path)
    path.write_text("state,action\n")
    refused("not a saved solution", path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "hello")
    refused("not a saved solution", path)
    np.savez(path, lpadp_solution=np.array([print], object))
    refused("pickle", path)
    with pytest.raises(lpadp.InputError, match="load_solution"):
        lpadp.load(SAMPLES / "1" / "table-factors.npz")


def test_a_newer_file_or_a_changed_array_is_refused(path):
    header, arrays = contents(SAMPLES / "1" / "network-alp.npz")
    rewrite(path, {"version": solutions.VERSION + 1}, {})
    refused("upgrade lpadp", path)
    np.savez(path, **{**arrays, "a0": arrays["a0"] + 1})
    refused("checksum", path)
    header["pieces"][-1]["kind"] = "os:system"
    rewrite(path, header, arrays)
    refused("knows no such kind", path)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def fail(file, **arrays):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr(np, "savez_compressed", fail)
    with pytest.raises(lpadp.InputError, match="No space"):
        load("network-alp").save(path)
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


@FUZZ
@given(name=st.sampled_from(list(WANTED)), rng=st.randoms(use_true_random=False))
def test_damaged_bytes_are_refused_or_harmless(path, name, rng):
    data = bytearray((SAMPLES / "1" / f"{name}.npz").read_bytes())
    at, how = rng.randrange(len(data)), rng.randrange(3)
    if how == 0:
        del data[at:]
    else:
        data[at : at + 1] = rng.randbytes(rng.randrange(3)) if how == 1 else [data[at] ^ 4]
    path.write_bytes(data)
    with contextlib.suppress(lpadp.InputError):
        solution = load(name, path)
        assert how and solution.describe() == load(name).describe()
        assert_decides(solution, WANTED[name])


def places(node):
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(min(len(node), 12)):
            yield node, key
            yield from places(node[key])


def damaged(array, rng):
    how = rng.randrange(6)
    if how > 3 and array.size:
        array = array.astype(np.int64 if array.dtype.kind in "iub" else np.float64)
        levels = [-1, 0, 9, 10**6, -(2**62), 2**63 - 1] + [np.nan, np.inf] * (array.dtype == float)
        array.flat[rng.randrange(array.size)] = rng.choice(levels)
        return array
    choices = array[:-1], array[..., None], array.astype(rng.choice("?iUf")), array[::-1][:1]
    return choices[how % 4]


def use_forged(path, name, rng):
    header, arrays = contents(SAMPLES / "1" / f"{name}.npz")
    if rng.randrange(2):
        node, key = rng.choice(list(places(header)))
        node[key] = copy.deepcopy(rng.choice(JUNK))
    else:
        key = rng.choice(sorted(arrays.keys() - {solutions.HEADER, solutions.CHECKSUM}))
        with np.errstate(all="ignore"):
            arrays[key] = damaged(arrays[key], rng)
    rewrite(path, header, arrays)
    states, t = WANTED[name]["states"], WANTED[name]["t"]
    with contextlib.suppress(lpadp.LpadpError), np.errstate(all="ignore"):
        solution = load(name, path)
        assert len(solution.value(states, t)) == len(solution.policy(states, t)) == len(states)
        assert solution.action_values(states, t).chosen.sum() == len(states) * solution.model.parts


@FUZZ
@given(name=st.sampled_from([n for n in WANTED if "rollout" not in n]), seed=st.integers(0, 10**6))
def test_nonsense_under_a_valid_checksum_never_reaches_a_kernel(path, name, seed):
    use_forged(path, name, random.Random(seed))
