"""Trimming a step's chunk so that it is not padded to a much larger CUDA graph, or left without one."""

import bisect
import math

STEP_OVERHEAD_TOKENS = 128  # a step's fixed cost, as prompt tokens that take as long on an H100
MATMUL_TILE_TOKENS = 128  # outside a graph, a step still takes as long as whole tiles would


def trim_to_graph(sizes: tuple[int, ...], decodes: int, budget: int) -> int:
    """The prompt tokens for a step with these decodes: all of `budget`, or what fills the next smaller graph.

    A step's time follows its padded size, so the choice is the one that computes prompts at the higher rate.
    """
    index = bisect.bisect_left(sizes, tokens := decodes + budget)
    if not index:
        return budget
    smaller = sizes[index - 1]
    larger = (
        sizes[index] if index < len(sizes) else math.ceil(tokens / MATMUL_TILE_TOKENS) * MATMUL_TILE_TOKENS
    )
    trimmed = smaller - decodes
    is_faster = trimmed / (smaller + STEP_OVERHEAD_TOKENS) > budget / (larger + STEP_OVERHEAD_TOKENS)
    return trimmed if is_faster else budget


def stay_in_graph(largest: int, decodes: int, budget: int) -> int:
    """For a step too large for any graph: the prompt tokens that fit, unless under half of `budget`."""
    room = largest - decodes
    return room if 2 * room >= budget else budget
