"""Trimming a step's chunk so that it is not padded to a much larger CUDA graph, or left without one."""

import bisect

STEP_OVERHEAD_TOKENS = 128  # a step's fixed cost, as prompt tokens that take as long on an H100


def trim_to_graph(sizes: tuple[int, ...], decodes: int, budget: int) -> int:
    """The prompt tokens for a step with these decodes: all of `budget`, or what fills the next smaller graph.

    A step's time follows its padded size, so the choice is the one that computes prompts at the higher rate.
    """
    index = bisect.bisect_left(sizes, decodes + budget)
    if not index:
        return budget
    smaller = sizes[index - 1]
    trimmed = smaller - decodes
    if index == len(sizes):
        # Without a graph, launching a mixture of experts' kernels can take twice as long as running them.
        return trimmed if 2 * trimmed >= budget else budget
    is_faster = trimmed / (smaller + STEP_OVERHEAD_TOKENS) > budget / (sizes[index] + STEP_OVERHEAD_TOKENS)
    return trimmed if is_faster else budget
