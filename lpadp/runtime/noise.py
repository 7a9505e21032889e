"""Random numbers. Each purpose has its own streams, so a seed can be reused across them."""

import zlib

import numpy as np

from lpadp.runtime.arrays import IntArray
from lpadp.runtime.compiled import inlined
from lpadp.runtime.errors import whole_number

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def generator(seed: int, purpose: str) -> np.random.Generator:
    """A generator that is independent of those for other seeds or other purposes."""
    return np.random.default_rng([whole_number("seed", seed, 0), zlib.crc32(purpose.encode())])


def stream_keys(rng: np.random.Generator, count: int) -> IntArray:
    """Keys for `count` streams of `uniform`."""
    return rng.integers(-(2**63), 2**63, count)


@inlined
def scramble(bits: np.uint64) -> np.uint64:
    """The output function of SplitMix64 (Steele, Lea and Flood 2014), a bijection."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inlined
def uniform(key: int, position: int) -> float:
    """Number `position` of the stream `key`, in [0, 1). Streams need no state."""
    bits = scramble(np.uint64(key) + np.uint64(position) * _GOLDEN)
    return float(np.int64(bits >> np.uint64(11))) * 2.0**-53


@inlined
def hash_state(state: IntArray) -> np.uint64:
    bits = _GOLDEN
    for coordinate in range(len(state)):
        bits = (bits ^ (bits >> np.uint64(29))) * _GOLDEN + np.uint64(state[coordinate])
    return scramble(bits)
