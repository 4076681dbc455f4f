"""Pipelines, and hand-offs between unequal layouts, against Transformers."""

import threading

import pytest

from pdserve.common.layout import Shard, stage_layers
from pdserve.engine.execution.graphs import CudaGraphs
from pdserve.models.architectures import parse_spec
from pdserve.models.shapes import SHAPES
from tests.adapters.peft_adapters import make_adapter
from tests.adapters.test_models import assert_equal_peft
from tests.engine.driving import replies
from tests.engine.speculation.conftest import VOCABULARY, models  # noqa: F401
from tests.engine.speculation.mtp_heads import model_with_head
from tests.models.test_architectures import TOLERANCE, VARIANTS
from tests.support.models import Reference, make_model, random_prompt
from tests.worker.layouts import hand_off, logprob_error, start_ranks

slow = pytest.mark.slow
ALWAYS = {"speculative_num_draft_tokens": 3, "disable_adaptive_speculation": True}


@pytest.mark.parametrize(
    ("variant", "one", "other"),
    [
        ("llama, tied and sharded", (1, 2), (2, 1)),
        ("gemma 4 small", (1, 2), (2, 1)),
        ("glm 5", (1, 2), (1, 1)),
        ("nemotron 3", (2, 2), (1, 3)),
        pytest.param("gpt-oss", (2, 2), (1, 1), marks=slow),
        pytest.param("gemma 4", (1, 3), (2, 2), marks=slow),
        pytest.param("deepseek v3", (1, 3), (2, 2), marks=slow),
        pytest.param("deepseek v3.2", (1, 3), (1, 2), marks=slow),
        pytest.param("qwen3.5", (1, 3), (4, 1), marks=slow),
    ],
    ids=str,
)
def test_each_cache_kind_passes_both_ways_between_layouts(tmp_path, variant, one, other):
    kind, overrides = VARIANTS[variant]
    folder = make_model(tmp_path, kind, **overrides)
    reference, layouts = Reference(folder), [start_ranks(folder, *sizes) for sizes in (one, other)]
    assert layouts[0][0].fingerprint == layouts[1][0].fingerprint
    for seed, (senders, receivers) in enumerate([layouts, layouts[::-1]]):
        prompt = random_prompt(seed, 120)
        assert logprob_error(reference, prompt, *hand_off(senders, receivers, prompt, 6)) < TOLERANCE
    # Several steps in flight: chunks beside decodes, a prefix hit, and more requests than slots.
    prompts = [random_prompt(variant, length) for length in (1, 16, 17, 47, 48, 49, 100, 140, 3)] + [prompt]
    answers = replies(layouts[0][0], prompts, 5)
    assert answers == [reference.choices(*each) for each in zip(prompts, answers, strict=True)]


def assert_drafts_as_on_one_rank(folder, reference, sizes, **drafting):
    """A drafter that is given wrong KV or features changes no token, but has other drafts accepted."""
    prompt, accepted = random_prompt(0, 70, VOCABULARY), []
    for pair in (sizes, [(1, 1)] * 2):
        senders, receivers = (start_ranks(folder, *each, **ALWAYS | drafting) for each in pair)
        assert logprob_error(reference, prompt, *hand_off(senders, receivers, prompt, 60)) < TOLERANCE
        counters = receivers[0].scheduler.counters
        accepted.append((counters.draft_rounds, counters.draft_tokens_accepted))
    assert accepted[0] == accepted[1] and all(accepted[0])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek v3", "qwen3.5", "deepseek v4"])
def test_a_multi_token_head_in_the_last_stage(tmp_path, family):
    made = model_with_head(tmp_path, family)
    assert_drafts_as_on_one_rank(made.target, made.reference, [(1, 3), (2, 2)], speculative_algorithm="NEXTN")


@slow
@pytest.mark.parametrize("algorithm", ["EAGLE3", "STANDALONE", "NGRAM"])
def test_the_other_drafters(models, algorithm):  # noqa: F811
    drafting = {"speculative_algorithm": algorithm, "speculative_draft_model_path": models.paths[algorithm]}
    assert_drafts_as_on_one_rank(models.target, models.reference, [(1, 2), (1, 3)], **drafting)


@pytest.mark.parametrize("algorithm", ["STANDALONE", "NGRAM"])
def test_stages_capture_their_graphs_in_step(models, algorithm, monkeypatch):  # noqa: F811
    """Only the last stage has a drafter. A round that it ran alone would wait for the others for ever."""
    drafting = {"speculative_algorithm": algorithm, "speculative_draft_model_path": models.paths[algorithm]}
    engines = start_ranks(models.target, pp=2, max_running_requests=2, **ALWAYS | drafting)
    replayed = [[], []]
    monkeypatch.setattr(CudaGraphs, "capture", lambda _, shapes, load, run: list(map(load, shapes)))
    for engine, shapes in zip(engines, replayed, strict=True):
        monkeypatch.setattr(CudaGraphs, "replay", staticmethod(shapes.append))
        engine.call(engine.runner.warm_up, True)
    assert replayed[0] == replayed[1] != []


def test_the_chunks_of_one_prompt_are_in_all_stages_at_once(tmp_path):
    folder, together = make_model(tmp_path, num_hidden_layers=3), threading.Barrier(3, timeout=30)
    engines, prompt = start_ranks(folder, pp=3), random_prompt(0, 3 * 48)

    def meet_in_chunk(model, chunk):
        def tap(hidden):
            seen.append(len(hidden))
            if len(seen) == chunk + 1:
                together.wait()

        seen = []
        model.taps = {model.stage.layers.start: tap}

    for chunk, engine in enumerate(engines):  # the last stage is in chunk 0 while the first is in chunk 2
        meet_in_chunk(engine.runner.model, chunk)
    assert replies(engines[0], [prompt], 2) == [Reference(folder).greedy(prompt, 2)]


@pytest.mark.parametrize(
    ("cuts", "stages", "ends"),
    [
        (range(62), 4, [16, 31, 46, 61]),
        (range(4), 3, [1, 2, 3]),
        ((0, 1, 2, 30), 3, [1, 2, 30]),
        ((0, 4, 8, 12, 14), 2, [8, 14]),
    ],
)
def test_stages_are_as_even_as_the_model_allows(cuts, stages, ends):
    assert [each.stop for each in stage_layers(tuple(cuts), stages)] == ends


@pytest.mark.parametrize("shape", ["8b", "20b-window", "9b-hybrid"])
def test_a_stage_needs_only_its_share_of_the_memory(shape):
    spec = parse_spec(SHAPES[shape])
    whole = spec.pool_layout(spec.cache_groups(), 64, 2)
    part = whole.of(Shard(stage=1, stages=4))
    assert (4 * part.page_bytes, part.state_pages) == (whole.page_bytes, whole.state_pages)


@slow
def test_each_stage_takes_its_own_layers_of_an_adapter(tmp_path):
    folder = make_model(tmp_path / "model")
    adapter = make_adapter(folder, tmp_path / "adapter")
    leader, _ = start_ranks(folder, pp=2, enable_lora=True, lora_paths=f"a={adapter}")
    assert_equal_peft(leader, folder, {"a": adapter}, ["a", None])
