"""Damaged tables, archives and airline files: an InputError, or what a plain parser reads."""

import csv
import io
import re
import tracemalloc
import zipfile
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lpadp
from lpadp.models.revenue.files import read_arrays

SEEDED = settings(derandomize=True, deadline=None, max_examples=200, database=None)
PLACES = st.integers(0, 10**6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("malformed")


def read_or_refuse(read, path, data):
    path.write_bytes(data)
    try:
        return read(path)
    except lpadp.InputError as error:
        assert path.name in str(error)
        return None


@st.composite
def damaged_text(draw, text, separator, cells):
    """Up to two changes, each to a byte, a cell or a line."""
    data = text.encode()
    for _ in range(draw(st.integers(1, 2))):
        unit = draw(st.sampled_from(["byte", "cell", "cell", "line"]))
        if unit == "byte":
            pieces = [data[at : at + 1] for at in range(len(data))]
            fresh = st.sampled_from([bytes([byte]) for byte in b' "\n\r\t\0,;.-e019[#\xff'])
        elif unit == "cell":
            pieces = re.split(b"(?=[%s\n])|(?<=[%s\n])" % (separator, separator), data)
            fresh = st.sampled_from(cells).map(str.encode) | st.sampled_from(pieces)
        else:
            pieces = data.splitlines(keepends=True) or [b""]
            fresh = st.sampled_from(pieces)
        at = draw(PLACES) % max(len(pieces), 1)
        new, before, after = [draw(fresh)], pieces[:at], pieces[at:]
        choices = new + after[1:], new + after[1:], new + after, after[1:], []
        data = b"".join(before + draw(st.sampled_from(choices)))
    return data


CELLS = ["", "0", "1", "-1", "7.5", "1e308", "1e999", "nan", "NA", "9" * 5000, "1e9", "x" * 200_000]
TABLE = """\
state,action,next_state,probability,cost
NA,=A1,NA,0.75,15
NA,=A1,007,0.25,-1.5
NA,[bold],NA,1,4
007,=A1,1e5,1,3.25
007,[bold],NA,1,12
1e5,TRUE,NA,1,20
1e5,=A1,1e5,1,8
"""


def plain_table(data):
    """{(state, action): (expected cost, {next state: probability})}."""
    lines = io.StringIO(data.decode(), newline="").readlines()
    columns = ("state", "action", "nextstate", "probability", "cost")
    while not set(columns) <= set(header := re.sub("[^a-z0-9,]", "", lines[0]).split(",")):
        del lines[0]
    places = list(map(header.index, columns))
    rows = [row for row in csv.reader(lines, skipinitialspace=True) if any(row)]
    pairs = defaultdict(lambda: [0.0, {}])
    for row in rows[1:]:
        state, action, after, chance, cost = (row[place].strip() for place in places)
        assert after not in pairs[state, action][1]
        if float(chance):
            pairs[state, action][0] += float(chance) * float(cost)
            pairs[state, action][1][after] = float(chance)
    return {pair: figures for pair, figures in pairs.items() if figures[0] < np.inf}


@SEEDED
@given(damaged_text(TABLE, b",", CELLS))
def test_a_damaged_table(folder, data):
    model = read_or_refuse(lambda path: lpadp.load(path, discount=0.9), folder / "t.csv", data)
    if model is None:
        return
    wanted, names = plain_table(data), model.state_names
    P = model.transition_matrix.toarray().reshape(*model.costs.shape, -1)
    assert np.isfinite(model.costs).sum() == len(wanted)
    for (state, action), (cost, chances) in wanted.items():
        at = names.index(state), model.action_names.index(action)
        assert model.costs[at] == pytest.approx(cost, rel=1e-4)
        np.testing.assert_allclose(P[at], [chances.get(name, 0) for name in names], atol=1e-4)


AIRLINE = """\
# periods
2
2
1 0 30
0 2 20
3
1 0 0 24.5
0 2 0 40
1 2 1 96
0 [ 1 0 0 ] 0.25 [ 0 2 0 ] 0.125 [ 1 2 1 ] 0.0
1 [ 1 0 0 ] 0.1 [ 0 2 0 ] 0.2 [ 1 2 1 ] 3.5E-2
"""


def plain_airline(data):
    """The file as one run of numbers, whatever its lines."""
    numbers = iter(map(float, re.sub(r"#[^\r\n]*|[][]", " ", data.decode()).split()))

    def take(count):
        return tuple(next(numbers) for _ in range(count))

    periods = int(next(numbers))
    legs = {take(2): next(numbers) for _ in range(int(next(numbers)))}
    fares = {take(3): next(numbers) for _ in range(int(next(numbers)))}
    chances = [take(1) and {take(3): next(numbers) for _ in fares} for _ in range(periods)]
    assert next(numbers, None) is None
    return {
        "capacities": list(legs.values()),
        "incidence": [[leg in ((a, 0), (0, b)) for a, b, _ in fares] for leg in legs],
        "fares": list(fares.values()),
        "probabilities": [[period[key] for key in fares] for period in chances],
    }


@SEEDED
@given(damaged_text(AIRLINE, b" ", CELLS))
def test_a_damaged_airline_file(folder, data):
    if (read := read_or_refuse(read_arrays, folder / "a.txt", data)) is not None:
        for key, wanted in plain_airline(data).items():
            np.testing.assert_array_equal(read[key], wanted)


ARRAYS = {
    "data": np.array([0.5, 0.5, 1, 1, 1]),
    "indices": np.array([0, 1, 0, 1, 0]),
    "indptr": np.array([0, 2, 3, 4, 5]),
    "shape": np.array([4, 2]),
    "costs": np.array([[1.0, 2], [3, 4]]),
    "horizon": np.array(3),
    "terminal": np.array([5.0, 6]),
    "state_names": np.array(["NA", "007"]),
    "start": np.array(1),
}


def packed(arrays, save=np.savez):
    buffer = io.BytesIO()
    save(buffer, **arrays)
    return buffer.getvalue()


def assert_holds(model, arrays):
    P = np.zeros((4, 2))
    for row in range(4):
        for entry in range(*map(int, arrays["indptr"][row : row + 2])):
            P[row, int(arrays["indices"][entry])] += arrays["data"][entry]
    P[arrays["costs"].ravel() == np.inf] = 0
    np.testing.assert_allclose(model.transition_matrix.toarray(), P, atol=1e-4)
    np.testing.assert_array_equal(model.costs, arrays["costs"])
    np.testing.assert_array_equal(model.terminal(model.box.states()), arrays["terminal"])
    assert model.horizon == arrays["horizon"].item()
    assert arrays["start"].item() in (model.start.item(), model.state_names[model.start.item()])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_each_byte_of_an_archives_list_of_members_damaged(folder, save):
    clean = packed(ARRAYS, save)
    for place in range(clean.rindex(b"PK\1\2", 0, clean.rindex(b"PK\1\2")), len(clean)):
        for bits in (0x0C, 0x80):
            data = clean[:place] + bytes([clean[place] ^ bits]) + clean[place + 1 :]
            if model := read_or_refuse(lpadp.load, folder / "m.npz", data):
                assert_holds(model, ARRAYS)


def with_entry(value):
    def change(array):
        changed = array.astype(np.result_type(array, np.array(value)))
        changed.flat[-1] = value
        return changed

    return change


KINDS = ["f2", "f4", ">f8", "i1", "u8", ">i4", "?", "c16", "U3", "S3", "O", "m8[s]", "V8", "i4,i4"]
CHANGES = [
    *(lambda array, kind=kind: np.ones(array.shape, kind) for kind in KINDS),
    *(lambda array, kind=kind: array.astype(kind) for kind in KINDS[:11]),
    *map(with_entry, [0, -1, 2, 0.5, 2**31, 2**62, 1e308, np.inf, -np.inf, np.nan]),
    *(lambda a: a.T, lambda a: a[None], lambda a: a.ravel()[1:], lambda a: a.ravel()[:0]),
    *(lambda a: a.ravel()[::-1], lambda a: a.ravel()[0], lambda a: np.tile(a, 2)),
]


@pytest.mark.parametrize("key", ARRAYS)
def test_each_array_of_an_archive_changed(folder, key):
    for change in CHANGES:
        try:
            arrays = {**ARRAYS, key: np.asarray(change(ARRAYS[key]))}
        except (ValueError, TypeError):  # Text has no such form.
            continue
        if model := read_or_refuse(lpadp.load, folder / "m.npz", packed(arrays)):
            assert_holds(model, arrays)


@pytest.mark.parametrize(
    ("kind", "shape", "size", "message"),
    [
        ("<f8", (10**6, 10**6), 64, "its header says"),
        ("<f4", (2, 2), 10**5, "its header says"),
        ("<U0", (10**12,), 0, "its header says"),
        ("<f8", (-2, -2), 32, "not a plain array"),
        ("|i1", (4 * 10**6,), 4 * 10**6, "would take about 36 MB"),
        ("<U1", (10**6,), 4 * 10**6, "would take about 154 MB"),
    ],
)
def test_a_false_or_huge_header_is_refused_unread(folder, monkeypatch, kind, shape, size, message):
    monkeypatch.setattr("lpadp.runtime.memory.memory_limit", lambda: 2e7)
    path, header = folder / "m.npz", {"descr": kind, "fortran_order": False, "shape": shape}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file, file.open("P.npy", "w") as array:
        np.lib.format.write_array_header_1_0(array, header)
        array.write(bytes(size))
    read_or_refuse(lpadp.load, folder / "imports.npz", b"")
    tracemalloc.start()
    try:
        with pytest.raises(lpadp.InputError, match=message):
            lpadp.load(path)
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()
