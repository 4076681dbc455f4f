"""The warps that multiply a tile and store it.

The tensor cores take 64 rows of their left operand at a time, from shared memory or from registers, and
as few as 8 of the right. So the weights are on the left when tokens are few, and when they must be widened.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from pdserve.kernels.cuda.linear.hopper.pipeline import acquire, locate, pairs_of, release
from pdserve.kernels.cuda.linear.hopper.widen import FP4_SUM_FACTOR, widen
from pdserve.kernels.cuda.linear.rowwise import gated


class Results(NamedTuple):
    """What is applied to a tile's sums, and where they go."""

    x_scale: Any  # of each token
    scale: Any  # of each output
    bias: Any
    out: Any
    out_scale: Any  # of each 128 outputs, if they are stored in fp8


@gluon.constexpr_function
def _sums_layout(columns, dtype):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // dtype.primitive_bitwidth])


@gluon.constexpr_function
def _rows_layout(columns, vector):
    """Each thread has `vector` neighbours of a row."""
    across = min(columns // vector, 32)
    return gl.BlockedLayout([1, vector], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def _halves(tile):
    """The left and the right columns. No value leaves its register."""
    left, right = gl.split(tile.reshape([tile.shape[0], 2, tile.shape[1] // 2]).permute((0, 2, 1)))
    return left, right


@gluon.jit
def _alternate(tile):
    """The even and the odd columns."""
    return gl.split(tile.reshape([tile.shape[0], tile.shape[1] // 2, 2]))


@gluon.jit
def _finish(sums, work, results, expert, place, remaining, output, P: gl.constexpr):
    """Scales sums of [token, output], and adds the bias."""
    layout: gl.constexpr = sums.type.layout
    line = output + gl.arange(0, sums.shape[1], gl.SliceLayout(0, layout))
    inside, line = line < P.height, expert * P.height + line
    if P.kind == "fp4":
        sums *= FP4_SUM_FACTOR
    if P.kind == "fp8":
        pair, valid = pairs_of(work, place, remaining, sums.shape[0], gl.SliceLayout(1, layout))
        sums *= gl.load(results.x_scale + pair // P.row_pairs, mask=valid, other=0.0)[:, None]
    if results.scale is not None:
        sums *= gl.load(results.scale + line, mask=inside, other=0.0)[None, :]
    if results.bias is not None:
        sums += gl.load(results.bias + line, mask=inside, other=0.0).to(gl.float32)[None, :]
    return sums


@gluon.jit
def _store(values, work, out, place, remaining, output, P: gl.constexpr):
    """Stores [token, output] values, each token's in its own row."""
    WIDTH: gl.constexpr = P.height if P.activation is None else P.height // 2
    layout: gl.constexpr = _rows_layout(values.shape[1], 128 // values.dtype.primitive_bitwidth)
    pair, valid = pairs_of(work, place, remaining, values.shape[0], gl.SliceLayout(1, layout))
    column = gl.multiple_of(output, 32) + gl.arange(0, values.shape[1], gl.SliceLayout(0, layout))[None, :]
    target, inside = out + pair.to(gl.int64)[:, None] * WIDTH + column, valid[:, None] & (column < WIDTH)
    values = gl.convert_layout(values, layout)
    if P.add:
        values += gl.load(target, mask=inside)
    gl.store(target, values, mask=inside)


@gluon.jit
def _product(ring, step, TOP: gl.constexpr, sums, P: gl.constexpr):
    """A tile's sums, for operands that need no scale on the way. Two steps are in flight."""
    STEPS: gl.constexpr = (P.width + P.depth - 1) // P.depth
    pending = warpgroup_mma_init(sums)
    for k in range(STEPS):
        stage = acquire(ring, step + k, P)
        left, right = ring.inputs.index(stage), ring.weights.index(stage)
        if P.swapped:
            left, right = right, left.slice(0, sums.shape[1], 0)
        pending = warpgroup_mma(
            left.slice(TOP, sums.shape[0], 0), right.permute((1, 0)), pending, is_async=True
        )
        pending = warpgroup_mma_init(warpgroup_mma_wait(1, deps=[pending]))
        release(ring, step + k - 1, k > 0, P)
    sums = warpgroup_mma_wait(0, deps=[pending])
    release(ring, step + STEPS - 1, True, P)
    return sums


@gluon.jit
def _widened_product(ring, step, TOP: gl.constexpr, sums, P: gl.constexpr):
    """One part of a stage is widened while the part before it is multiplied.

    Each step ends with no product in flight, or the assembler would wait after every instruction.
    """
    layout: gl.constexpr = sums.type.layout
    for k in range((P.width + P.depth - 1) // P.depth):
        stage = acquire(ring, step + k, P)
        inputs, pending = ring.inputs.index(stage).slice(0, sums.shape[1], 0), warpgroup_mma_init(sums)
        for part in gl.static_range(P.depth // P.part):
            weights = widen(ring, stage, TOP, part * P.part, P.part, layout, P)
            right = inputs.slice(part * P.part, P.part, 1).permute((1, 0))
            pending = warpgroup_mma(weights, right, pending, is_async=True)
        sums = warpgroup_mma_wait(0, deps=[pending])
        release(ring, step + k, True, P)
    return sums


@gluon.jit
def _scales(ring, stage, FIRST: gl.constexpr, COUNT: gl.constexpr, layout: gl.constexpr, AXIS: gl.constexpr):
    """A stage's block scales for so many outputs, which lie along this axis of the sums."""
    stored = ring.group_scales.index(stage).slice(0, 1, 0).slice(FIRST, COUNT, 1)
    if AXIS == 0:  # transposed in registers, as in `widen.py`
        row = stored.load(gl.zeros([COUNT, 1], gl.int8, layout).permute((1, 0)).type.layout)
        scales = gl.convert_layout(row.permute((1, 0)), layout, assert_trivial=True)
    else:
        scales = stored.load(layout)
    if scales.dtype == gl.uint8:
        scales = (scales.to(gl.int32) << 23).to(gl.float32, bitcast=True)
    return scales


@gluon.jit
def _swapped_steps(ring, step, TOP: gl.constexpr, sums, COUNT: gl.constexpr, P: gl.constexpr):
    """So many steps' products are in flight together."""
    layout: gl.constexpr = sums.type.layout
    started = ()  # type: Any
    for k in gl.static_range(COUNT):
        stage = acquire(ring, step + k, P)
        weights = ring.weights.index(stage).slice(TOP, sums.shape[0], 0)
        inputs = ring.inputs.index(stage).slice(0, sums.shape[1], 0).permute((1, 0))
        started += (warpgroup_mma(weights, inputs, gl.zeros_like(sums), use_acc=False, is_async=True),)
    for k in gl.static_range(COUNT):
        stage = (step + k) % P.stages
        of_weights = _scales(ring, stage, TOP, sums.shape[0], layout, 0)
        of_inputs = ring.input_scales.index(stage).slice(0, sums.shape[1], 0).load(gl.SliceLayout(0, layout))
        product = warpgroup_mma_wait(COUNT - 1 - k, deps=[started[k]])
        release(ring, step + k, True, P)
        sums += product * of_weights * of_inputs[None, :]
    return sums


@gluon.jit
def _swapped_blocks(ring, step, TOP: gl.constexpr, sums, P: gl.constexpr):
    """A narrow product is over sooner than its wait, so they go in pairs if the registers allow."""
    STEPS: gl.constexpr = (P.width + P.depth - 1) // P.depth
    AT_ONCE: gl.constexpr = 2 if sums.shape[0] * sums.shape[1] <= 4096 else 1
    for k in range(0, STEPS - STEPS % AT_ONCE, AT_ONCE):
        sums = _swapped_steps(ring, step + k, TOP, sums, AT_ONCE, P)
    if STEPS % AT_ONCE != 0:
        sums = _swapped_steps(ring, step + STEPS - 1, TOP, sums, 1, P)
    return sums


@gluon.jit
def _store_swapped(sums, work, results, expert, place, remaining, output, P: gl.constexpr):
    """Stores sums of [output, token], in pieces that need little shared memory to be transposed."""
    ROWS: gl.constexpr = sums.shape[0]
    TOKENS: gl.constexpr = sums.shape[1]
    if ROWS * TOKENS > 4096:
        left, right = _halves(sums)
        _store_swapped(left, work, results, expert, place, remaining, output, P)
        _store_swapped(right, work, results, expert, place + TOKENS // 2, remaining - TOKENS // 2, output, P)
    else:
        dtype: gl.constexpr = results.out.dtype.element_ty
        values = _finish(sums.permute((1, 0)), work, results, expert, place, remaining, output, P).to(dtype)
        if P.activation is not None:
            if P.shuffles:
                values = values.reshape([TOKENS, ROWS // 64, 8, 4, 2]).permute((0, 1, 3, 2, 4))
            values = gl.convert_layout(values.reshape([TOKENS, ROWS]), _rows_layout(ROWS, 16))
            gate, up = _alternate(values.to(gl.float32))
            values, output = gated(gate, up, P.activation, P.limit).to(dtype), output // 2
        _store(values, work, results.out, place, remaining, output, P)


@gluon.jit
def _swapped_tile(
    ring, step, work, results, expert, place, remaining, output,
    TOP: gl.constexpr, TOKENS: gl.constexpr, P: gl.constexpr,
):  # fmt: skip
    """Takes the narrowest product that holds the tile's tokens."""
    if P.fewest < TOKENS and remaining <= TOKENS // 2:
        _swapped_tile(ring, step, work, results, expert, place, remaining, output, TOP, TOKENS // 2, P)
    else:
        layout: gl.constexpr = _sums_layout(TOKENS, ring.inputs.dtype)
        sums = gl.zeros([P.columns // P.consumers, TOKENS], gl.float32, layout)
        if P.kind == "block":
            sums = _swapped_blocks(ring, step, TOP, sums, P)
        elif P.kind == "fp4" or P.kind == "int4":
            sums = _widened_product(ring, step, TOP, sums, P)
        else:
            sums = _product(ring, step, TOP, sums, P)
        _store_swapped(sums, work, results, expert, place, remaining, output + TOP, P)


@gluon.jit
def _beside(left, right):
    return gl.join(left, right).permute((0, 2, 1)).reshape([left.shape[0], 2 * left.shape[1]])


@gluon.jit
def _uniform_factors(ring, stage, of_inputs, FIRST: gl.constexpr, COLUMNS: gl.constexpr):
    """Both scales' products, for outputs of which the first eight of each 64 have the scales of all."""
    if COLUMNS == 8:
        layout: gl.constexpr = _sums_layout(8, gl.float8e4nv)
        of_inputs = gl.convert_layout(of_inputs, gl.SliceLayout(1, layout), assert_trivial=True)
        return _scales(ring, stage, FIRST, 8, layout, 1) * of_inputs[:, None]
    else:
        left = _uniform_factors(ring, stage, of_inputs, FIRST, COLUMNS // 2)
        if COLUMNS <= 64:
            return _beside(left, left)
        else:
            return _beside(left, _uniform_factors(ring, stage, of_inputs, FIRST + COLUMNS // 2, COLUMNS // 2))


@gluon.jit
def _block_factors(ring, stage, of_inputs, FIRST: gl.constexpr, sums, P: gl.constexpr):
    layout: gl.constexpr = sums.type.layout
    if P.uniform:
        factors = _uniform_factors(ring, stage, of_inputs, FIRST, sums.shape[1])
        return gl.convert_layout(factors, layout, assert_trivial=True)
    else:
        return _scales(ring, stage, FIRST, sums.shape[1], layout, 1)


@gluon.jit
def _add_scaled(sums, product, factors, of_inputs, P: gl.constexpr):
    if not P.uniform:
        product *= of_inputs[:, None]
    # In order: the compiler would otherwise delay these until after the next product, and spill registers.
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [product, factors, sums], gl.float32, False, 1
    )


@gluon.jit
def _plain_blocks(ring, step, TOP: gl.constexpr, never, P: gl.constexpr):
    """The tensor cores cannot scale a step's product, and registers hold only half of one beside the sums.

    `never` is false, but the assembler cannot know that, so it gives every product the same registers.
    Waiting for a stage and freeing one are both done while a product is in flight.
    """
    STEPS: gl.constexpr = (P.width + P.depth - 1) // P.depth
    ROWS: gl.constexpr = P.tokens // P.consumers
    HALF: gl.constexpr = P.columns // 2
    layout: gl.constexpr = _sums_layout(HALF, ring.inputs.dtype)
    product = gl.zeros([ROWS, HALF], gl.float32, layout)
    left, right = product, product
    acquire(ring, step, P)
    for k in range(STEPS):
        stage = (step + k) % P.stages
        inputs, weights = ring.inputs.index(stage).slice(TOP, ROWS, 0), ring.weights.index(stage)
        first, second = weights.slice(0, HALF, 0), weights.slice(HALF, HALF, 0)
        pending = warpgroup_mma(inputs, first.permute((1, 0)), product, use_acc=never, is_async=True)
        release(ring, step + k - 1, k > 0, P)
        of_inputs = ring.input_scales.index(stage).slice(TOP, ROWS, 0).load(gl.SliceLayout(1, layout))
        factors = _block_factors(ring, stage, of_inputs, 0, left, P)
        product = warpgroup_mma_wait(0, deps=[pending])
        left = _add_scaled(left, product, factors, of_inputs, P)
        pending = warpgroup_mma(inputs, second.permute((1, 0)), product, use_acc=never, is_async=True)
        factors = _block_factors(ring, stage, of_inputs, HALF, right, P)
        acquire(ring, step + k + 1, P, k < STEPS - 1)
        product = warpgroup_mma_wait(0, deps=[pending])
        right = _add_scaled(right, product, factors, of_inputs, P)
    release(ring, step + STEPS - 1, True, P)
    return _beside(left, right)


@gluon.jit
def _store_plain(values, work, out, place, remaining, output, P: gl.constexpr):
    if values.shape[0] * values.shape[1] * values.dtype.primitive_bitwidth > 4096 * 16:
        left, right = _halves(values)
        _store_plain(left, work, out, place, remaining, output, P)
        _store_plain(right, work, out, place, remaining, output + left.shape[1], P)
    else:
        _store(values, work, out, place, remaining, output, P)


@gluon.jit
def _plain_tile(
    ring, step, work, results, expert, place, remaining, output, TOP: gl.constexpr, P: gl.constexpr
):
    ROWS: gl.constexpr = P.tokens // P.consumers
    if P.kind == "block":
        sums = _plain_blocks(ring, step, TOP, work.tokens < 0, P)
    else:
        sums = gl.zeros([ROWS, P.columns], gl.float32, _sums_layout(P.columns, ring.inputs.dtype))
        sums = _product(ring, step, TOP, sums, P)
    values = _finish(sums, work, results, expert, place, remaining, output, P)
    if P.activation is not None:
        gate, up = _alternate(values)
        values, output = gated(gate, up, P.activation, P.limit), output // 2
    if results.out_scale is not None:
        unit = gl.maximum(gl.max(gl.abs(values), 1), 1e-12) / 448.0
        of_tokens: gl.constexpr = unit.type.layout
        pair, valid = pairs_of(work, place, remaining, ROWS, of_tokens)
        gl.store(results.out_scale + pair * ((P.height + 255) // 256) + output // 128, unit, mask=valid)
        values *= (1.0 / unit)[:, None]
    _store_plain(values.to(results.out.dtype.element_ty), work, results.out, place, remaining, output, P)


@gluon.jit
def consume(ring, work, results, CONSUMER: gl.constexpr, P: gl.constexpr):
    """The consumers share the left operand's rows."""
    STEPS: gl.constexpr = (P.width + P.depth - 1) // P.depth
    TOP: gl.constexpr = CONSUMER * (P.columns if P.swapped else P.tokens) // P.consumers
    step = 0
    for index in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        expert, place, remaining, output = locate(index, work, P)
        if CONSUMER > 0 and (P.height - output if P.swapped else remaining) <= TOP:  # its share is empty
            for k in range(STEPS):
                acquire(ring, step + k, P)
                release(ring, step + k, True, P)
        elif P.swapped:
            _swapped_tile(ring, step, work, results, expert, place, remaining, output, TOP, P.tokens, P)
        else:
            _plain_tile(ring, step, work, results, expert, place + TOP, remaining - TOP, output, TOP, P)
        step += STEPS
