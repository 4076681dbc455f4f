"""Which tile comes next, and the warps that load it.

In each program, four warps (the producer) fill a ring of stages in shared memory: weights and their scales
by TMA, and tokens by gathering their rows. One or two warpgroups (the consumers) multiply and free them.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from pdserve.kernels.cuda.gluon_names import gather, tma_load

PRODUCER_THREADS = gl.constexpr(128)
EXPERT_BITS = gl.constexpr(12)
_BAND = gl.constexpr(16)  # tiles of tokens that run side by side, and so share weights in the L2 cache


class Ring(NamedTuple):
    """Each has a leading axis for the stage."""

    weights: Any
    group_scales: Any  # [group, output]
    zero_points: Any
    inputs: Any
    input_scales: Any
    full: Any  # barriers
    empty: Any


class TileSchedule(NamedTuple):
    """A linear layer is one expert that has every token, with no `counts` and no `members`."""

    tiles: Any
    starts: Any  # in shared memory: each expert's first tile of tokens, above EXPERT_BITS of its index
    counts: Any
    members: Any
    tokens: Any


@gluon.jit
def locate(index, work, P: gl.constexpr):
    """A tile's expert, the place of its first token, the tokens from there on, and its first output."""
    ACROSS: gl.constexpr = (P.height + P.columns - 1) // P.columns
    if work.counts is None:
        expert, count = 0, work.tokens
    else:
        # Every warp holds all of them, so no warp waits for another.
        lanes: gl.constexpr = gl.BlockedLayout([1, work.starts.shape[0] // 32], [1, 32], [4, 1], [1, 0])
        starts = work.starts.load(gl.SliceLayout(0, lanes))
        start = gl.max(gl.where(starts >> EXPERT_BITS <= index // ACROSS, starts, 0), 0)
        expert = start & ((1 << EXPERT_BITS) - 1)
        index -= (start >> EXPERT_BITS) * ACROSS
        count = gl.load(work.counts + expert)
    top, within = index // (_BAND * ACROSS) * _BAND, index % (_BAND * ACROSS)
    band = gl.minimum((count + P.tokens - 1) // P.tokens - top, _BAND)
    first = (top + within % band) * P.tokens
    return expert, expert * work.tokens + first, count - first, within // band * P.columns


@gluon.jit
def pairs_of(work, place, remaining, COUNT: gl.constexpr, layout: gl.constexpr):
    """The rows of the output for so many of a tile's tokens, and which of them exist."""
    token = gl.arange(0, COUNT, layout)
    valid = token < remaining
    if work.counts is None:
        return place + token, valid
    else:
        return gl.load(work.members + place + token, mask=valid, other=0), valid


@gluon.jit
def acquire(ring, step, P: gl.constexpr, wanted=True):
    """Waits until a step's stage is loaded."""
    stage = step % P.stages
    mbarrier.wait(ring.full.index(stage), step // P.stages & 1, pred=wanted)
    return stage


@gluon.jit
def release(ring, step, wanted, P: gl.constexpr):
    mbarrier.arrive(ring.empty.index(step % P.stages), pred=wanted)


@gluon.jit
def produce(ring, work, weight, group_scale, zero_point, x, x_scale, P: gl.constexpr):
    STEPS: gl.constexpr = (P.width + P.depth - 1) // P.depth
    GROUPS: gl.constexpr = (P.width + P.group - 1) // P.group
    VECTOR: gl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    rows: gl.constexpr = gl.BlockedLayout([1, VECTOR], [4, 8], [4, 1], [1, 0])
    flat: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    column = gl.arange(0, P.depth, gl.SliceLayout(0, rows))[None, :]
    step = 0
    for index in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        expert, place, remaining, output = locate(index, work, P)
        pair, valid = pairs_of(work, place, remaining, P.tokens, gl.SliceLayout(1, rows))
        inputs = x + (pair // P.row_pairs).to(gl.int64)[:, None] * P.width + column
        if P.kind == "block":
            scaled, has_scale = pairs_of(work, place, remaining, P.tokens, flat)
            input_scales = x_scale + scaled // P.row_pairs * GROUPS
        for k in range(STEPS):
            stage = step % P.stages
            mbarrier.wait(ring.empty.index(stage), (step // P.stages & 1) ^ 1)
            full = ring.full.index(stage)
            mbarrier.expect(full, P.stage_bytes)
            corner = [expert * P.height + output, k * weight.block_type.shape[1]]
            tma_load(weight, corner, full, ring.weights.index(stage))
            group = expert * GROUPS + k * P.depth // P.group
            if group_scale is not None:
                tma_load(group_scale, [group, output], full, ring.group_scales.index(stage))
            if zero_point is not None:
                tma_load(zero_point, [group, output], full, ring.zero_points.index(stage))
            inside = valid[:, None]
            if P.width % P.depth != 0:
                inside &= column < P.width - k * P.depth
            gather(ring.inputs.index(stage), inputs + k * P.depth, inside)
            if P.kind == "block":
                gather(ring.input_scales.index(stage), input_scales + k, has_scale)
            async_copy.mbarrier_arrive(full, increment_count=False)
            step += 1
    async_copy.commit_group()
    async_copy.wait_group(0)
