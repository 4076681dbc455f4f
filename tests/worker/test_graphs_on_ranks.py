"""A GPU's start-up and padded steps, on CPU ranks. A collective that only some ranks run would hang here."""

import pytest

from pdserve.engine.execution.graphs import CudaGraphs, row_buckets
from pdserve.engine.execution.runner import Runner
from tests.engine.speculation.conftest import VOCABULARY, models  # noqa: F401
from tests.engine.speculation.mtp_heads import model_with_head
from tests.experts.ranks import Worker, assert_equal_to
from tests.experts.test_dispatch import BALANCE, DRAFTS, OVERLAP, sizes, staggered

pytestmark = pytest.mark.slow
RUNNING = 4


@pytest.fixture
def replayed(monkeypatch):
    """A graph is the function that it would have captured. Returns the shapes that were replayed."""
    shapes_seen, warm_up = [], Runner.warm_up

    def capture(graphs, shapes, load_padding, forward):
        for shape in shapes:
            load_padding(shape)
            forward(shape)
            graphs._graphs[shape] = forward

    def replay(graphs, shape):
        shapes_seen.append(shape)
        graphs._graphs[shape](shape)

    def warm_up_as_on_a_gpu(runner, capture_graphs):
        runner._row_buckets = row_buckets(RUNNING)
        runner.run_largest_step()
        warm_up(runner, True)

    monkeypatch.setattr(CudaGraphs, "capture", capture)
    monkeypatch.setattr(CudaGraphs, "replay", replay)
    monkeypatch.setattr(Runner, "warm_up", warm_up_as_on_a_gpu)
    return shapes_seen


def check(model, vocabulary, replayed, **settings):
    worker = Worker(model.target, disable_adaptive_speculation=True, max_running_requests=RUNNING, **settings)
    jobs = staggered(len(worker.leaders), vocabulary)
    replayed.clear()
    assert_equal_to(model.reference, jobs, worker.generate(jobs, 6))
    assert replayed


@pytest.mark.parametrize(("algorithm", "tp", "pp"), [("STANDALONE", 1, 2), ("EAGLE3", 2, 2), ("NGRAM", 1, 3)])
def test_a_pipeline_with_each_drafter(models, replayed, algorithm, tp, pp):  # noqa: F811
    drafting = {"speculative_algorithm": algorithm, "speculative_draft_model_path": models.paths[algorithm]}
    check(models, VOCABULARY, replayed, tp_size=tp, pp_size=pp, speculative_num_draft_tokens=3, **drafting)


@pytest.mark.parametrize(("family", "more"), [("deepseek v3", BALANCE), ("qwen3 next", {})])
def test_attention_sets_in_a_pipeline_with_a_multi_token_head(tmp_path, replayed, family, more):
    model = model_with_head(tmp_path, family, 512)
    check(model, 128, replayed, pp_size=2, **sizes(2, 2, 2) | OVERLAP | DRAFTS | more)
