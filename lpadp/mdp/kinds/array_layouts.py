"""The layouts in which users give figures by transition: probabilities, costs or rewards."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy

from lpadp.mdp.kinds.sparse_rows import DenseRows, SparseRows, as_csr, real_entries, sparse_rows
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.compiled import Record
from lpadp.runtime.errors import InputError
from lpadp.runtime.memory import require_memory

_FORMS = "(S, A), (S, A, S) or (A, S, S)"


@contextlib.contextmanager
def _numbers(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error


def _matrices(given: Any) -> list[Any] | None:
    """The entries of a list of NumPy or SciPy matrices. Nested lists are an array instead."""
    is_list = isinstance(given, list | tuple) or getattr(given, "dtype", None) == np.object_
    if not is_list or not all(getattr(each, "ndim", 0) == 2 for each in given):
        return None
    return list(given) or None


def _shape(given: Any) -> tuple[int, ...]:
    if (matrices := _matrices(given)) is None:
        return tuple(np.shape(given))
    if len(shapes := {each.shape for each in matrices}) > 1:
        raise ValueError(f"its matrices have different shapes, {sorted(shapes)}")
    return len(matrices), *shapes.pop()


def _by_state(given: Any, states: int, actions: int, first_axis: str | None, name: str) -> Any:
    """An array (S, A, S), or a CSR matrix with row s·A + a."""
    wanted = {"state": (states, actions, states), "action": (actions, states, states)}
    if hasattr(given, "tocsr"):
        if given.shape != (flat := (states * actions, states)):
            raise InputError(
                f"as a sparse matrix, {name} must have shape {flat}, not {given.shape}"
            )
        stacked, first_axis = given.tocsr(), first_axis or "state"
    else:
        matrices = _matrices(given)
        array = given if matrices else np.asarray(given)
        usual = ["action"] if matrices else list(wanted)
        shape, allowed = _shape(array), [first_axis] if first_axis else usual
        if not (fitting := [axis for axis in allowed if wanted[axis] == shape]):
            forms = " or ".join(f"{wanted[axis]} by {axis}" for axis in allowed)
            raise InputError(f"{name} must have shape {forms}, not {shape}")
        first_axis = fitting[0]
        if matrices is None:
            if len(fitting) > 1 and not np.array_equal(array, array.swapaxes(0, 1)):
                raise InputError(
                    f"with {states} states and as many actions, {name} can be read in two ways; "
                    f'give first_axis="state" for {name}[state, action, next state], '
                    f'or first_axis="action" for {name}[action, state, next state]'
                )
            return array.swapaxes(0, 1) if first_axis == "action" else array
        if not any(map(scipy.sparse.issparse, matrices)):
            return np.stack(list(map(np.asarray, matrices)), axis=int(first_axis == "action"))
        stacked = scipy.sparse.vstack(list(map(scipy.sparse.csr_array, matrices)), format="csr")
    if first_axis == "state":
        return stacked
    return stacked[np.arange(states * actions).reshape(actions, states).T.ravel()]


def _rows(P: Any, states: int, actions: int, first_axis: str | None) -> Record:
    if isinstance(P, SparseRows):  # A reader's finished rows.
        return P
    with _numbers("P"):
        found = _by_state(P, states, actions, first_axis, "P")
    if hasattr(found, "tocsr"):
        return sparse_rows(found)
    return DenseRows(states, real_entries(found).reshape(-1))


def _expected(rows: Record, paid: Any, barred: float) -> FloatArray:
    """For each row. What is paid on a transition that cannot happen plays no part, except that
    `barred` in a row with no transitions marks its action as unavailable."""
    chances = as_csr(rows, paid.shape[-1]).tocoo()
    owners, after, weights = (each[chances.data > 0] for each in (*chances.coords, chances.data))
    count = chances.shape[0]
    table: Any = scipy.sparse.csr_array(paid) if hasattr(paid, "tocsr") else paid.reshape(count, -1)
    figures = np.asarray(table[owners, after], np.float64) if len(owners) else 0.0
    totals, sums = (np.bincount(owners, weights * each, count) * 1.0 for each in (1, figures))
    if len(empty := np.flatnonzero(totals == 0)):
        is_barred: Any = table[empty] == barred
        sums[empty[is_barred.sum(axis=1) > 0]] = barred
    return np.asarray(sums / np.where(totals > 0, totals, 1))


def read_layout(
    P: Any, payoffs: Any, name: str, first_axis: str | None
) -> tuple[Record, FloatArray]:
    """Rows with row s·A + a, and a copy of the expected "costs" or "rewards", of shape (S, A)."""
    if first_axis not in (None, "state", "action"):
        raise InputError(f'first_axis must be "state" or "action", not {first_axis!r}')
    with _numbers(name):
        shape = _shape(payoffs)
    is_sparse = hasattr(payoffs, "tocsr")
    if len(shape) not in (2, 3) or not all(shape):
        raise InputError(f"{name} must have shape {_FORMS}, not {shape}")
    if len(shape) == 2 and not is_sparse:
        require_memory(8 * math.prod(shape), f"a copy of the {name}", "use fewer states or actions")
        with _numbers(name):
            expected = np.array(payoffs, np.float64, order="C")
        return _rows(P, *shape, first_axis), expected
    states = shape[-1]
    actions, extra = divmod(math.prod(shape[:-1]), states)
    if extra:
        forms = "(S·A, S), as a sparse matrix" if is_sparse else _FORMS
        raise InputError(f"{name} must have shape {forms}, not {shape}")
    rows = _rows(P, states, actions, first_axis)
    with _numbers(name):
        paid = _by_state(payoffs, states, actions, first_axis, name)
        barred = np.inf if name == "costs" else -np.inf
        return rows, _expected(rows, paid, barred).reshape(states, actions)
