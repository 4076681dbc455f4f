"""A recurrent layer's kernels, in order. Only a round's width gives any of them another variant."""

import torch
from torch import Tensor

from pdserve.kernels.cuda.launch import Gpu
from pdserve.kernels.cuda.recurrent import step_hopper
from pdserve.kernels.cuda.recurrent.blocks import advance_blocks
from pdserve.kernels.cuda.recurrent.convolution import convolve_batch, convolve_starts
from pdserve.kernels.cuda.recurrent.plan import plan_sequences
from pdserve.kernels.cuda.recurrent.state import check_supported
from pdserve.kernels.cuda.recurrent.step import advance_tokens
from pdserve.kernels.cuda.recurrent.tiles import ANY_LENGTH, RecurrentTiles
from pdserve.kernels.interface import Batch, Recurrence


def recur(
    gpu: Gpu,
    tiles: RecurrentTiles,
    qkv: Tensor,
    gates: Tensor,
    recurrence: Recurrence,
    pool: Tensor,
    batch: Batch,
) -> Tensor:
    layout, has_chunks = recurrence.layout, bool(len(batch.chunks))
    assert batch.states and qkv.stride(1) == gates.stride(1) == 1 and recurrence.conv_weight.is_contiguous()
    check_supported(layout, pool)
    plan = batch.state_plan = batch.state_plan or plan_sequences(batch, tiles)
    # For a repeated token the delta rule's terms nearly cancel, and bfloat16 would leave errors of 6%. Its
    # keys have length 1, so the range of float16 is enough.
    is_coarse = recurrence.rule == "delta" and qkv.dtype == torch.bfloat16
    mixed = qkv.new_empty(qkv.shape, dtype=torch.float16 if is_coarse else qkv.dtype)
    out = qkv.new_empty(len(qkv), layout.heads * layout.value_dim)
    has_blocks = has_chunks and not tiles.is_deterministic
    if has_blocks:
        convolve_batch(gpu, tiles, qkv, recurrence, plan, mixed, out)
    elif has_chunks:
        out.zero_()
    convolve_starts(gpu, tiles, qkv, recurrence, pool, batch.states, plan, mixed)
    sequences, inputs = plan.sequences, (mixed, gates, recurrence, pool, batch)
    if step_hopper.serves(gpu, recurrence, pool) and not tiles.is_deterministic:
        longest = batch.max_chunk_length or ANY_LENGTH
        is_few = (batch.is_tentative or batch.repeats_round) and longest <= step_hopper.MOST_TOKENS
        taken = len(sequences) - (0 if is_few else len(batch.chunks))
        step_hopper.advance_few(gpu, *inputs, sequences[:taken], longest if is_few else 1, out)
        sequences = sequences[taken:]
    if len(sequences):
        advance_tokens(gpu, tiles, *inputs, sequences, out)
    if has_blocks and (batch.max_chunk_length is None or batch.max_chunk_length > tiles.short):
        advance_blocks(gpu, tiles, mixed, gates, recurrence, pool, batch, plan, out)
    return out
