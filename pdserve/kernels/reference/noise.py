"""Sampling noise as a pure function of (seed, position, token id), so any worker can continue a request."""

import numpy as np
import numpy.typing as npt

Words = npt.NDArray[np.uint32]


def _mix(x: Words) -> Words:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return x ^ (x >> np.uint32(16))


def noise_bits(seeds: npt.NDArray[np.int64], positions: npt.NDArray[np.int32], vocab_size: int) -> Words:
    """[row, token] uniform 32-bit words."""
    low, high = seeds.astype(np.uint32), (seeds >> 32).astype(np.uint32)
    first = _mix(_mix(_mix(low + np.uint32(0x9E3779B9)) ^ high) + positions.astype(np.uint32))
    second = _mix(_mix(first ^ low) + high + np.uint32(0x7F4A7C15))
    tokens = np.arange(vocab_size, dtype=np.uint32)
    # Two keys: with one, the rows of different positions would be shifted copies of each other.
    return _mix(_mix(tokens[None, :] + first[:, None]) ^ second[:, None])


def gumbel(
    seeds: npt.NDArray[np.int64], positions: npt.NDArray[np.int32], vocab_size: int
) -> npt.NDArray[np.float32]:
    # 23 bits and a half step stay strictly inside (0, 1) in float32.
    steps = (noise_bits(seeds, positions, vocab_size) >> np.uint32(9)).astype(np.float32)
    uniform = (steps + np.float32(0.5)) * np.float32(2.0**-23)
    return -np.log(-np.log(uniform))
