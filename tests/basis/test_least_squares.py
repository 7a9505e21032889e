import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lpadp.basis.least_squares import (
    least_squares,
    orthonormal_in_order,
    orthonormaliser,
    ridge_solver,
)

problems = given(st.integers(1, 30), st.integers(1, 8), st.integers(0, 999))


def features(count, width, rng):
    """Small integers, so that ranks are exact. Some columns are 0, or sums of earlier ones."""
    matrix = rng.integers(-3, 4, (count, width)).astype(float)
    matrix[:, 0] = 1
    for column in range(1, width):
        if rng.random() < 0.4:
            matrix[:, column] = matrix[:, :column] @ rng.integers(-1, 2, column)
    return matrix


@problems
def test_weighted_residuals_are_orthogonal_to_the_features(count, width, seed):
    rng = np.random.default_rng(seed)
    matrix = features(count, width, rng)
    targets, weights = rng.normal(size=count), rng.uniform(0.1, 1, count)
    residuals = matrix @ least_squares(matrix, targets, weights) - targets
    np.testing.assert_allclose((weights * residuals) @ matrix, 0, atol=1e-8)


def test_a_tall_fit_counts_every_block_of_rows():
    rng = np.random.default_rng(0)
    matrix, targets, weights = features(10_000, 5, rng), *rng.uniform(0.1, 1, (2, 10_000))
    roots = np.sqrt(weights)
    shortest = np.linalg.pinv(matrix * roots[:, None], 1e-10) @ (roots * targets)
    np.testing.assert_allclose(least_squares(matrix, targets, weights), shortest, atol=1e-10)


@problems
def test_normal_equations_give_the_projection_in_any_units(count, width, seed):
    rng = np.random.default_rng(seed)
    plain, targets = features(count, width, rng), rng.normal(size=count)
    matrix = plain * 10.0 ** rng.integers(-8, 9, width)
    gram = matrix.T @ matrix
    fitted = matrix @ ridge_solver(gram, np.diag(gram))(targets @ matrix)
    np.testing.assert_allclose(fitted, plain @ np.linalg.pinv(plain, 1e-10) @ targets, atol=1e-3)


@problems
def test_rotated_columns_are_orthonormal_or_zero(count, width, seed):
    matrix = features(count, width, np.random.default_rng(seed))
    rotation, is_zero = orthonormaliser(matrix)
    rotated = matrix @ rotation
    np.testing.assert_allclose(rotated.T @ rotated, np.diag(~is_zero), atol=1e-9)
    assert np.linalg.matrix_rank(rotation) == width


@problems
def test_columns_that_depend_on_earlier_ones_are_left_out(count, width, seed):
    rng = np.random.default_rng(seed)
    plain = features(count, width, rng)
    matrix = plain * 10.0 ** rng.integers(-8, 9, width)
    axes, rotation = orthonormal_in_order(matrix)
    ranks = [np.linalg.matrix_rank(plain[:, : column + 1]) for column in range(width)]
    assert rotation.any(axis=1).tolist() == (np.diff([0, *ranks]) > 0).tolist()
    np.testing.assert_allclose(matrix @ rotation, axes, atol=1e-9)
    np.testing.assert_allclose(axes.T @ axes, np.eye(ranks[-1]), atol=1e-9)
