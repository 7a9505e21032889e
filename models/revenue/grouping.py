"""Divide the legs into groups that are small enough to solve and gain most from being joined."""

import numpy as np

from lpadp.runtime.arrays import FloatArray, IntArray

_LEGS_PLACED = 1500
"""Over all restarts."""


def _grown(gains: FloatArray, sizes: FloatArray, room: float, order: IntArray) -> IntArray:
    """Start a group at each leg still free, and add the leg that gains most while any fits."""
    labels = np.full(len(order), -1)
    for leg in order:
        pull, left, label = np.zeros(len(order)), room, leg
        while labels[leg] < 0:
            labels[leg], pull, left = label, pull + gains[leg], left - sizes[leg]
            wanted = pull * ((labels < 0) & (sizes <= left))
            leg = wanted.argmax() if wanted.any() else leg
    return labels


def _polish(gains: FloatArray, sizes: FloatArray, room: float, labels: IntArray) -> None:
    """Move a leg, or swap two, for as long as that gains."""
    legs = np.arange(len(labels))
    pull = gains @ (labels[:, None] == legs)
    least_gain, changed = 1e-9 * gains.max(), True
    while changed:
        changed = False
        for leg in legs:
            own, left = labels[leg], room - np.bincount(labels, sizes, len(legs))
            joining, growth = pull[leg, labels] - pull[leg, own], sizes[leg] - sizes
            moves = joining * (sizes[leg] <= left[labels])
            swaps = joining + pull[:, own] - pull[legs, labels] - 2 * gains[leg]
            swaps *= (growth <= left[labels]) & (-growth <= left[own])
            best = np.maximum(moves, swaps)
            other = best.argmax()
            if best[other] > least_gain:
                changed = True
                swapped = [(other, own)] if swaps[other] > moves[other] else []
                for moved, label in [(leg, labels[other]), *swapped]:
                    pull[:, labels[moved]] -= gains[moved]
                    pull[:, label] += gains[moved]
                    labels[moved] = label


def best_groups(
    gains: FloatArray, cells: IntArray, most_cells: float, rng: np.random.Generator
) -> tuple[list[list[int]], float]:
    """Groups whose `cells` multiply to at most `most_cells`, and the sum of the gains inside them.

    `gains` is symmetric, with one entry for each pair of legs. A leg too large stays alone.
    """
    sizes, room = np.log(cells), np.log(most_cells) + 1e-9

    def attempt() -> IntArray:
        labels = _grown(gains, sizes, room, rng.permutation(len(cells)))
        _polish(gains, sizes, room, labels)
        return labels

    def gain(labels: IntArray) -> float:
        return float(gains[labels[:, None] == labels].sum() / 2)

    restarts = min(1 + _LEGS_PLACED // len(cells), 2 * len(cells))
    best = max((attempt() for _ in range(restarts)), key=gain)
    return [np.flatnonzero(best == label).tolist() for label in np.unique(best)], gain(best)
