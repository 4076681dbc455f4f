"""The recurrent kernels against the reference, and the reference against a loop over tokens."""

import random
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
import triton

from pdserve.common.errors import UsageError
from pdserve.common.layout import StateLayout
from pdserve.kernels.cuda.launch import Gpu
from pdserve.kernels.interface import Batch, Chunk, Recurrence, StateTables
from pdserve.kernels.reference.recurrence import pending_parts, read_matrices, write_matrices
from pdserve.kernels.reference.recurrence import recur as reference
from tests.kernels.cases import DEVICE, TOLERANCE, ints, kernels, on_gpu, padded, randn

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(1)  # a first token whose q and k are nearly orthogonal has no relative precision
    # Fresh memory is often zero, which would hide a row that no kernel writes.
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda self, *size, **how: self.new_ones(*size, **how))


@pytest.fixture
def hopper_tiles(monkeypatch):
    """The interpreter otherwise gets an L4's smaller blocks."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(Gpu, "is_hopper", True)


@dataclass(frozen=True)
class Layer:
    rule: str
    dtype: torch.dtype
    heads: int = 2
    key_heads: int = 1
    key_dim: int = 16
    value_dim: int = 16
    taps: int = 3
    page: int = 112  # floats; pages then end inside a matrix, and inside a tap's channels
    stored: str = "float32"

    def __str__(self):
        return "-".join(map(str, vars(self).values()))

    def recurrence(self):
        """The second of three layers. Heads forget at rates from hardly at all to within a few tokens."""
        sizes = self.heads, self.key_heads, self.key_dim, self.value_dim, self.taps
        layout = StateLayout(3, *sizes, self.stored)
        weight, is_delta = randn(layout.channels, self.taps + 1, dtype=self.dtype) / 2, self.rule == "delta"
        bias = None if is_delta else randn(layout.channels, dtype=self.dtype) / 4
        skip = None if is_delta else randn(self.heads, dtype=FP32)
        rate = -torch.logspace(-2, 0.5, self.heads, device=DEVICE)
        return Recurrence(self.rule, layout, 1, weight, bias, rate, randn(self.heads, dtype=FP32) - 1, skip)


QWEN, WIDE_QWEN = (Layer("delta", BF16, heads, 16, 128, 128, page=1 << 18) for heads in (32, 48))
NEMOTRON = Layer("mamba2", BF16, 64, 8, 128, 64, page=3 << 15)


@dataclass(frozen=True)
class Run:
    """A sequence's part in a step."""

    position: int
    length: int = 1
    snapshot_at: int = 0
    is_scratch: bool = False


class Step:
    """A step's inputs. Every float of the pool that it has no right to read is NaN."""

    def __init__(self, layer, decodes, chunks, gap=0, recurrence=None, slots=None):
        self.layer, self.recurrence = layer, recurrence or layer.recurrence()
        layout, runs = self.recurrence.layout, [*decodes, *chunks]
        count, slots = -(-layout.total_bytes // (4 * layer.page)), slots or len(runs) + 1
        pages = (torch.randperm(2 * slots * count, device=DEVICE) + 1).int().view(2, slots, count)
        pages[:, 0] = 0  # slot 0 is the padding's
        self.tables = StateTables(*pages, ints([0] * slots))
        self.pool = torch.full((pages.numel() + 1, layer.page), torch.nan, device=DEVICE)
        positions, token_slots, rows = [], [], []
        for run, slot in zip(runs, (torch.randperm(slots - 1) + 1).tolist(), strict=False):
            self.tables.snapshot_at[slot] = run.snapshot_at
            if run.is_scratch:
                pages[0, slot] = 0
            elif run.position:
                self.pool[pages[0, slot]] = self.random_state(count, run.position % 4)
            spare = gap if len(rows) >= len(decodes) else 0
            rows.append(Chunk(len(positions) + spare, run.length, slot, run.position))
            positions += [0] * spare + list(range(run.position, run.position + run.length))
            token_slots += [0] * spare + [slot] * run.length
        rows = rows[len(decodes) :]
        self.batch = Batch(
            ints(positions), ints(token_slots), ints([[0]]), ints([len(decodes)]), len(decodes),
            ints(rows).view(-1, 4), rows, states=self.tables,
        )  # fmt: skip
        self.draw_inputs()

    def random_state(self, pages, pending):
        layout, floats = self.recurrence.layout, randn(pages * self.layer.page, dtype=FP32) / 4
        matrices, waiting = (floats[at.start : at.stop] for at in (layout.matrices(1), layout.pending(1)))
        matrices.view(getattr(torch, layout.matrix_dtype)).normal_(std=0.25)
        keys, updates, counts, decays = pending_parts(waiting, layout)
        counts[:], decays[:] = pending, 1 - decays.abs() / 4
        keys[:, pending:] = updates[:, pending:] = decays[:, pending:] = torch.nan
        return floats.view(pages, -1)

    def settled(self, pool):
        """With every state's pending updates applied, and its matrices apart, in float32."""
        pool, layout, matrices = pool.clone(), self.recurrence.layout, []
        for pages in [*self.tables.live.tolist(), *self.tables.snapshot.tolist()]:
            floats = pool[pages].flatten()[layout.pending(1).start : layout.pending(1).stop]
            if pages[0] and not (counts := pending_parts(floats, layout)[2]).isnan().all():
                assert (counts == counts[0, 0]).all()
                matrices.append(read_matrices(pool, pages, layout, 1))
                write_matrices(pool, pages, layout, 1, torch.zeros_like(matrices[-1]))
        return pool, torch.cat(matrices).flatten(1)

    def draw_inputs(self):
        """Columns of one projection, as a model passes them."""
        widths = [self.recurrence.layout.channels, self.layer.heads * (1 + (self.layer.rule == "delta")), 16]
        projected = randn(len(self.batch.positions), sum(widths), dtype=self.layer.dtype)
        self.qkv, self.gates, _ = projected.split(widths, 1)

    def pad(self, tokens, max_decodes, chunk_rows):
        """As a CUDA graph sees it. The padding's inputs are NaN."""
        used = len(self.qkv)
        self.batch = replace(padded(self.batch, tokens, max_decodes, chunk_rows), states=self.tables)
        self.draw_inputs()
        self.qkv[used:] = self.gates[used:] = torch.nan
        return self

    def run(self, recur):
        pool = self.pool.clone()
        return recur(self.qkv, self.gates, self.recurrence, pool, replace(self.batch)), pool

    def check(self):
        inputs = self.qkv.clone(), self.gates.clone()
        self.assert_matches(*self.run(kernels().recur))
        torch.testing.assert_close((self.qkv, self.gates), inputs, rtol=0, atol=0, equal_nan=True)

    def assert_matches(self, out, pool):
        expected, expected_pool = self.run(reference)
        (pool, matrices), (expected_pool, expected_matrices) = map(self.settled, (pool, expected_pool))
        assert torch.equal(pool.isnan(), expected_pool.isnan())
        assert torch.equal(pool.nan_to_num(), expected_pool.nan_to_num())  # the rest is copied or left
        for got, wanted in ((out, expected), (matrices, expected_matrices)):
            errors, sizes = (got.float() - wanted.float()).norm(dim=1), wanted.float().norm(dim=1)
            # A first token's output is its key times its query, which may nearly cancel.
            sizes = torch.where(sizes > 0, sizes.clamp(min=sizes.median() / 20), 0)
            assert (errors <= 2 * TOLERANCE[self.layer.dtype] * sizes).all()


def token_by_token(qkv, gates, recurrence):
    """As `Recurrence` words it, in float64. Yields each token's output and the state after it."""
    layout, weight = recurrence.layout, recurrence.conv_weight.double()
    heads, keys = layout.heads, layout.key_heads * layout.key_dim
    state = weight.new_zeros(heads, layout.value_dim, layout.key_dim)
    window, bias = torch.zeros_like(weight), 0 if recurrence.conv_bias is None else recurrence.conv_bias
    for x, gate in zip(qkv.double(), gates.double(), strict=True):
        window = torch.cat([window[:, 1:], x[:, None]], 1)
        q, k, v = F.silu((window * weight).sum(1) + bias).tensor_split([keys, 2 * keys])
        q, k = (
            each.view(-1, layout.key_dim)[torch.arange(heads) * layout.key_heads // heads] for each in (q, k)
        )
        v, step = v.view(heads, -1), F.softplus(gate[:heads] + recurrence.step_bias)[:, None]
        state = state * (step * recurrence.decay_rate[:, None]).exp()[:, None]
        if recurrence.rule == "delta":
            q, k = F.normalize(q) / layout.key_dim**0.5, F.normalize(k)
            update = gate[heads:, None].sigmoid() * (v - torch.einsum("hvk,hk->hv", state, k))
        else:
            update = step * v
        state = state + update[:, :, None] * k[:, None]
        out = torch.einsum("hvk,hk->hv", state, q)
        out += 0 if recurrence.skip is None else recurrence.skip[:, None] * v
        yield out.flatten().float(), state.flatten().float(), window[:, 1:].t().flatten().float()


@pytest.mark.parametrize("rule", ["delta", "mamba2"])
def test_the_reference_equals_a_loop_over_tokens(rule):
    step = Step(Layer(rule, FP32, heads=4, key_heads=2, value_dim=8), [], [Run(0, 150, snapshot_at=83)])
    recurrence, pool, tables, slot = step.recurrence, step.pool, step.tables, step.batch.host_chunks[0].slot
    outputs, matrices, inputs = zip(*token_by_token(step.qkv, step.gates, recurrence), strict=True)
    got = []
    for start, end in ((0, 2), (2, 3), (3, 149), (149, 150)):  # the single tokens are decodes
        chunks = ints([Chunk(0, end - start, slot, start)] * (end - start > 1)).view(-1, 4)
        positions, slots = step.batch.positions[start:end], step.batch.slots[start:end]
        decodes = ints([1 - len(chunks)])
        batch = replace(step.batch, positions=positions, slots=slots, num_decodes=decodes, chunks=chunks)
        got.append(reference(step.qkv[start:end], step.gates[start:end], recurrence, pool, batch))
    torch.testing.assert_close(torch.cat(got), torch.stack(outputs), rtol=1e-4, atol=1e-4)
    for table, tokens in ((tables.snapshot, 83), (tables.live, 150)):
        floats, layout = pool[table[slot]].flatten(), recurrence.layout
        torch.testing.assert_close(floats[layout.matrices(1)], matrices[tokens - 1], rtol=1e-4, atol=1e-4)
        assert torch.equal(floats[layout.conv_inputs(1)], inputs[tokens - 1])
        assert (~floats.isnan()).sum() == len(matrices[0]) + len(layout.pending(1)) + len(inputs[0])


DECODES = [Run(0), Run(7, snapshot_at=8), Run(3, is_scratch=True), Run(2, snapshot_at=2)]
SHORT = [Run(5, 2, snapshot_at=9), Run(0, 5, snapshot_at=2)]
LONG = [Run(0, 70, snapshot_at=70), Run(9, 90, snapshot_at=10), Run(4, 20, is_scratch=True)]
MANY = [Run(n, n, snapshot_at=n + n * 7 % 90) for n in range(1, 150, 7)]  # more than the scan takes at once


@pytest.mark.parametrize(
    ("layer", "decodes", "chunks"),
    [
        (Layer("delta", FP16), DECODES, SHORT + LONG),
        (Layer("mamba2", FP16, heads=1, key_dim=32, value_dim=48, page=352), DECODES[:2], LONG[1:]),
        (Layer("delta", FP16, stored="float16"), DECODES, SHORT + LONG[1:2]),
        on_gpu(replace(QWEN, stored="bfloat16"), DECODES, SHORT + LONG),
        (Layer("delta", FP32, key_heads=2, taps=2), [], [Run(3, 40, snapshot_at=22), Run(1, 1)]),
        (Layer("mamba2", FP32, heads=1, taps=4, page=256), [], [Run(0, 17, snapshot_at=16), SHORT[0]]),
        *(on_gpu(layer, DECODES, SHORT + LONG + MANY) for layer in (QWEN, WIDE_QWEN, NEMOTRON)),
        *(on_gpu(layer, [], [Run(0, 8192, 4001), Run(900, 3000)]) for layer in (QWEN, NEMOTRON)),
        *(
            on_gpu(replace(layer, dtype=dtype), DECODES, SHORT + LONG)
            for layer in (QWEN, NEMOTRON)
            for dtype in (FP16, FP32)
        ),
    ],
    ids=lambda value: str(value if isinstance(value, Layer) else len(value)),
)
def test_a_padded_mixed_step_equals_the_reference(layer, decodes, chunks, hopper_tiles):
    step = Step(layer, decodes, chunks, gap=2)
    step.pad(len(step.qkv) + 3, len(decodes) and len(decodes) + 1, len(chunks) + 1).check()


REAL_LAYERS = [on_gpu(layer) for layer in (QWEN, replace(QWEN, stored="bfloat16"), NEMOTRON)]


@pytest.mark.parametrize("layer", [Layer("delta", FP16, page=512), *REAL_LAYERS], ids=str)
def test_decodes_equal_the_reference(layer):
    step = Step(layer, DECODES if DEVICE.type == "cpu" else [*DECODES, *map(Run, range(4, 8))] * 12, [])
    step.pad(len(step.qkv) + 1, len(step.qkv) + 1, 0).check()


@pytest.mark.parametrize("layer", [Layer("delta", FP16, heads=1), on_gpu(QWEN), on_gpu(NEMOTRON)], ids=str)
def test_a_tentative_step_leaves_the_state_as_it_was(layer):
    step = Step(layer, [], [SHORT[1], Run(4, 40, snapshot_at=9)])
    step.batch.is_tentative = True
    out, pool = step.run(kernels().recur)
    step.assert_matches(out, pool)
    torch.testing.assert_close(step.settled(pool), step.settled(step.pool), rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [Layer("delta", FP16, heads=1), *REAL_LAYERS], ids=str)
def test_accepting_a_round_runs_only_the_accepted_tokens(layer):
    """Some fit among the pending updates, and some have the matrix rewritten, or a snapshot taken."""
    runs = [Run(6, 4, snapshot_at=9), Run(2, 4, snapshot_at=4), Run(1, 4), Run(4, 4), Run(5, 4), Run(0, 4)]
    step = Step(layer, [], runs)
    step.batch = replace(step.batch, host_chunks=None, max_chunk_length=4, is_tentative=True)
    out, pool = step.run(kernels().recur)
    step.assert_matches(out, pool)
    step.pool = pool
    step.batch = replace(step.batch, is_tentative=False, repeats_round=True)
    step.batch.chunks[:, 1] = ints([1, 3, 0, 3, 3, 2])
    step.assert_matches(step.run(reference)[0], step.run(kernels().recur)[1])  # nobody reads its outputs


@pytest.mark.parametrize("layer", [Layer("delta", FP16, heads=1), on_gpu(QWEN)], ids=str)
def test_a_repeated_token_does_not_upset_the_triangular_solve(layer, hopper_tiles):
    """Equal keys, full updates and no decay make the triangle all ones, whose powers reach 1e17."""
    step = Step(layer, [], [Run(0, 64)])
    step.qkv[:] = step.qkv[0].clone()
    step.gates[:, : layer.heads], step.gates[:, layer.heads :] = -20, 6
    step.check()


@pytest.mark.parametrize("layer", [Layer("delta", FP16, heads=1), on_gpu(QWEN), on_gpu(NEMOTRON)], ids=str)
def test_a_nan_reaches_its_own_request_and_no_other(layer):
    step = Step(layer, [Run(4), Run(4)], [Run(3, 20), Run(3, 17), Run(3, 2)])
    step.qkv[0, -1] = step.qkv[21, 0] = step.gates[40, 0] = torch.nan
    failed = set(step.run(kernels().recur)[0].isnan().any(1).nonzero().flatten().tolist())
    assert {0, 21, 40} <= failed <= {0, *range(2, 22), 40}


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (Layer("delta", FP16, key_dim=24), "keys of 16, 32, 64, 128 .* are 24 and 16"),
        (Layer("delta", FP16, value_dim=8), "are 16 and 8"),
        (Layer("delta", FP16, page=100), "of 64 bytes each, and it has 400 bytes; use a larger --page-size"),
    ],
    ids=["keys", "values", "page"],
)
def test_unsupported_sizes_are_refused_by_name(layer, message):
    with pytest.raises(UsageError, match=message):
        Step(layer, [Run(0)], []).run(kernels().recur)


def random_runs(rng, longest):
    def run(length):
        position = rng.choice([0, 1, 16, rng.randrange(999)])
        return Run(position, length, rng.choice([0, position + rng.randint(1, length)]))

    chunks = [run(rng.randint(1, rng.choice([2, 16, longest]))) for _ in range(rng.randrange(4))]
    return [run(1) for _ in range(rng.choice([1, 2, 16]))], chunks


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [QWEN, NEMOTRON], ids=str)
def test_one_graph_serves_any_step_that_fits(layer):
    rng, graph, recur = random.Random(0), torch.cuda.CUDAGraph(), kernels().recur
    fixed = Step(layer, [Run(0)], [], slots=20).pad(512, 16, 4)

    def tensors(step):
        batch, tables = step.batch, step.tables
        step_inputs = batch.positions, batch.slots, batch.num_decodes, batch.chunks
        return step.qkv, step.gates, step.pool, *step_inputs, *vars(tables).values()

    fixed.run(recur)
    with torch.cuda.graph(graph):
        out, pool = fixed.run(recur)
    for _ in range(20):
        step = Step(layer, *random_runs(rng, 160), recurrence=fixed.recurrence, slots=20).pad(512, 16, 4)
        for target, source in zip(tensors(fixed), tensors(step), strict=True):
            target.copy_(source)
        graph.replay()
        step.assert_matches(out, pool)


@pytest.mark.gpu
def test_pages_beyond_two_billion_floats():
    step = Step(QWEN, DECODES[:2], SHORT + LONG[:2])
    pool = torch.empty((1 << 31) // QWEN.page + len(step.pool), QWEN.page, device=DEVICE)
    shift, tables = len(pool) - len(step.pool), step.tables
    pool[shift:] = step.pool
    moved = StateTables(tables.live + shift, tables.snapshot + shift, tables.snapshot_at)
    out = kernels().recur(step.qkv, step.gates, step.recurrence, pool, replace(step.batch, states=moved))
    step.assert_matches(out, pool[shift:])


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [QWEN, NEMOTRON], ids=str)
def test_after_one_step_with_a_chunk_nothing_compiles(layer, monkeypatch):
    rng, compiled = random.Random(0), []
    Step(layer, [], [Run(0, 2, is_scratch=True)]).run(kernels().recur)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **what: compiled.append(what["repr"]))
    for _ in range(40):
        step = Step(layer, *random_runs(rng, 600))
        step.recurrence.layer, step.batch.is_tentative = rng.randrange(3), rng.random() < 0.3
        step.run(kernels().recur)
    assert compiled == []
