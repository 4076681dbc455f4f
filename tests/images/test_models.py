"""Each family against Transformers, in one process."""

import pytest
import torch

from pdserve import LLM
from pdserve.common.errors import UsageError
from tests.images.pictures import FAMILIES, MARKER, data_url, greedy, picture, user

SMALL = {"dtype": "float32", "page_size": 16, "chunked_prefill_size": 80, "max_running_requests": 8}
SMALL |= {"max_total_tokens": 4096, "device": "cpu"}
QUICK = ("qwen3 vl", "gemma 3")
families = pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)


def error(reference, output, images):
    values = [each.value for each in output.logprobs]
    return reference.error(output.prompt_token_ids, output.token_ids, values, images)


def encoded(llm):
    return llm._engine.scheduler.counters.images_encoded


def check_family(llm, reference, tolerance):
    first, second, tall, other = picture(1), picture(2), picture(3, 45, 131), picture(4, 96, 96)
    turns = [user("Compare ", tall, " with", other, first), {"role": "assistant", "content": "No."}]
    cases = [
        ([user(first, "What is it?")], [first]),
        ([user(second, "What is it?")], [second]),  # the same tokens
        ([user("Only text.")], []),
        ([*turns, user("And ", second, "?")], [tall, other, first, second]),
    ]
    outputs = llm.chat([messages for messages, _ in cases], **greedy())
    assert outputs[0].prompt_token_ids == outputs[1].prompt_token_ids
    for output, (_, images) in zip(outputs, cases, strict=True):
        assert error(reference, output, images) < tolerance
    assert error(reference, outputs[1], [first]) > 2 * tolerance
    assert encoded(llm) == 4

    [again] = llm.chat([*turns, user("And ", second, ", is it another question?")], **greedy())
    assert again.cached_tokens > len(again.prompt_token_ids) // 2
    assert error(reference, again, cases[-1][1]) < tolerance
    assert encoded(llm) == 4


@families
def test_replies_equal_transformers(image_model, family):
    folder, reference = image_model(family)
    check_family(LLM(folder, **SMALL), reference, 2e-4)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("family", ["qwen3 vl", "gemma 3", "gemma 4", "qwen3.5", "smolvlm"])
def test_replies_on_a_gpu(image_model, family):
    """Qwen3.5 runs without graphs, so that both ways are covered."""
    folder, reference = image_model(family)
    llm = LLM(folder, **SMALL | {"device": "cuda", "disable_cuda_graph": family == "qwen3.5"})
    check_family(llm, reference, 5e-3)
    if family == "qwen3 vl":  # two of the images have one size
        assert (40, 56, 3) in llm._engine.runner.images._encoder.graphs.captured


def test_an_offline_caller_gives_images_in_any_form(image_model, tmp_path):
    folder, reference = image_model("qwen3 vl")
    llm, image, path = LLM(folder, **SMALL, max_image_tokens=12), picture(1, 32, 24), tmp_path / "one.png"
    image.save(path)
    forms, options = [image, path, str(path), path.read_bytes(), data_url(image)], greedy(2) | {"logprobs": 0}
    outputs = llm.generate(["<opening><image><closing>Hello"] * 5, image_data=forms, **options)
    outputs += llm.chat([{"role": "user", "content": [{"type": "image", "image": image}]}], **greedy(2))
    assert max(error(reference, output, [image]) for output in outputs) < 2e-4
    [large] = llm.generate("<image>?", image_data=picture(2, 400, 300), max_tokens=1)
    assert large.prompt_token_ids.count(MARKER) == 12
    with pytest.raises(ValueError, match="Image 1 cannot be used"):
        llm.generate("<image>?", image_data=b"not a picture")
    for wrong, named in ("photos/cat.png", "there is no file"), (torch.zeros(3), "not Tensor"):
        with pytest.raises(ValueError, match=named):
            llm.generate("<image>?", image_data=wrong)


def test_what_cannot_work_is_refused_by_name(image_model):
    folder, _ = image_model("gemma 3")
    with pytest.raises(UsageError, match="--chunked-prefill-size"):
        LLM(folder, **SMALL | {"chunked_prefill_size": 32})
    with pytest.raises(ValueError, match="--language-model-only"):
        LLM(folder, **SMALL, language_model_only=True).chat([user(picture(1))])
