"""Tabular models in .npz files."""

import io

import networkx
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import lpadp

RNG = np.random.default_rng(0)
P, COSTS = RNG.dirichlet(np.ones(3), (3, 2)), RNG.normal(size=(3, 2))
CSR = scipy.sparse.csr_array(P.reshape(6, 3))
SPARSE = {"data": CSR.data, "indices": CSR.indices, "indptr": CSR.indptr, "shape": CSR.shape}
DENSE = {"P": P, "costs": COSTS, "discount": 0.9}


def load(folder, arrays, **keywords):
    np.savez(folder / "model.npz", **arrays)
    return lpadp.load(folder / "model.npz", **keywords)


@pytest.mark.parametrize("matrix", [{"P": P}, SPARSE, {**SPARSE, "format": b"csr"}])
def test_both_forms_are_read(tmp_path, matrix):
    model = load(tmp_path, {**matrix, "rewards": COSTS, "criterion": "Average", "start": [2]})
    assert (model.sense, model.criterion.kind, model.start.item()) == ("max", "average", 2)
    np.testing.assert_allclose(model.transition_matrix.toarray(), P.reshape(6, 3))
    np.testing.assert_array_equal(model.costs, -COSTS)


def test_the_call_overrides_the_file(tmp_path):
    assert load(tmp_path, DENSE, discount=0.5).discount == 0.5
    assert load(tmp_path, DENSE, criterion="average").criterion.kind == "average"


@pytest.mark.parametrize(
    "criterion",
    [
        {"discount": 0.9},
        {"criterion": "average"},
        {"criterion": "total"},
        {"horizon": 4, "discount": 0.5, "terminal": [1, 2, 3]},
    ],
)
def test_a_saved_model_is_read_back(tmp_path, criterion):
    rewards = np.where([[0, 1], [0, 0], [0, 0]], -np.inf, COSTS)
    names = {"state_names": ["007", "=A1", "é"], "action_names": ["NA", "b"]}
    model = lpadp.TabularMDP(P, rewards=rewards, start=1, **names, **criterion)
    lpadp.save_model(model, tmp_path / "saved.npz")
    read = lpadp.load(tmp_path / "saved.npz")
    for field in ("criterion", "sense", "start", "state_names", "action_names"):
        assert getattr(read, field) == getattr(model, field)
    np.testing.assert_array_equal(read.costs, -rewards)
    np.testing.assert_allclose(read.transition_matrix.toarray(), model.transition_matrix.toarray())
    np.testing.assert_array_equal(read.terminal(read.box.states()), criterion.get("terminal", 0))


def test_each_state_keeps_its_own_action_names(tmp_path):
    lpadp.save_model(lpadp.from_graph(networkx.path_graph("abc"), "c"), tmp_path / "path.npz")
    read = lpadp.load(tmp_path / "path.npz")
    assert [read.labels[label] for label in read.action_labels[1]] == ["a", "c"]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    model = load(tmp_path, DENSE)
    before = (tmp_path / "model.npz").read_bytes()
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(lpadp.InputError, match="No space left"):
        lpadp.save_model(model, tmp_path / "model.npz")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


SPARSE_FILE = {**SPARSE, "costs": COSTS, "discount": 0.9}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"P": P, "costs": COSTS}, "no criterion"),
        ({"P": P, "cost": COSTS}, "did you mean 'costs'"),
        ({"arr_0": P}, "save each array by name"),
        ({"P": P, "discount": 0.9}, "either costs or rewards"),
        ({"costs": COSTS, "discount": 0.9}, "P is missing"),
        ({**DENSE, **SPARSE}, "not both"),
        ({**DENSE, "P": CSR}, "P is not a plain array"),
        ({**DENSE, "horizon": None}, "horizon is not a plain array"),
        ({**DENSE, "discount": [0.9, 0.8]}, "discount must be one value"),
        ({**DENSE, "costs": COSTS + 1j}, "costs must hold real numbers"),
        ({**DENSE, "P": 0.9 * P}, "state 0, action 0: the probabilities sum to 0.9"),
        ({**DENSE, "start": 3}, "start is 3"),
        ({**DENSE, "action_labels": np.ones((3, 2))}, "action_labels must"),
        ({**SPARSE_FILE, "indices": CSR.indices + 1}, "index out of range"),
        ({**SPARSE_FILE, "indices": CSR.indices - 1}, "index out of range"),
        ({**SPARSE_FILE, "indices": CSR.indices + 0.5}, "indices must be integers"),
        ({**SPARSE_FILE, "indptr": CSR.indptr[:-1]}, "not a CSR matrix"),
        ({**SPARSE_FILE, "shape": 6}, "not a CSR matrix"),
        ({**SPARSE_FILE, "format": "csc"}, "must be csr"),
    ],
)
def test_a_wrong_array_is_named(tmp_path, arrays, message):
    with pytest.raises(lpadp.InputError, match=f"model.npz: .*{message}"):
        load(tmp_path, arrays)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(0, 10**6), st.none() | st.integers(0, 255), st.booleans())
def test_a_damaged_file_is_never_misread(tmp_path_factory, place, byte, compressed):
    buffer = io.BytesIO()
    (np.savez_compressed if compressed else np.savez)(buffer, **SPARSE_FILE)
    data = bytearray(buffer.getvalue())
    place %= len(data)
    data[place:] = b"" if byte is None else bytes([byte]) + data[place + 1 :]
    path = tmp_path_factory.getbasetemp() / "damaged.npz"
    path.write_bytes(data)
    try:
        model = lpadp.load(path)
    except lpadp.InputError as error:
        assert "damaged.npz: " in str(error)
    else:
        np.testing.assert_array_equal(model.costs, COSTS)
        np.testing.assert_allclose(model.transition_matrix.toarray(), P.reshape(6, 3))
