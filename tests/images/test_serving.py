"""Images through real clusters, against Transformers."""

import io
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image, ImageOps

from tests.adapters.peft_adapters import make_adapter
from tests.images.pictures import ImageReference, greedy, make_image_model, picture, saved, user
from tests.support.cluster import Cluster, wait_for

CHAT = "/v1/chat/completions"
SMALL = ("--page-size", 16, "--chunked-prefill-size", 72, "--max-total-tokens", 2048)
TOLERANCE = 5e-4


def body_of(parts, count, **options):
    return {"messages": [user(*parts)], "return_token_ids": True, **greedy(count), **options}


def ask(cluster, reference, parts, count=8, images=None, **options):
    status, reply = cluster.call(CHAT, body_of(parts, count, **options))
    assert status == 200, reply
    images = images or [part for part in parts if not isinstance(part, str)]
    for choice in reply["choices"]:
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
        prompt = reply.get("prompt_token_ids") or choice["prompt_token_ids"]
        assert reference.error(prompt, choice["token_ids"], logprobs, images) < TOLERANCE
    return reply


def ask_all(cluster, reference, count=8, seeds=range(4), **options):
    """At once, with a text among them."""
    cases = [[picture(seed), f"Is {seed} like", picture(9, 70, 33), "?"] for seed in seeds] + [["Only text."]]
    with ThreadPoolExecutor(len(cases)) as pool:
        return list(pool.map(lambda parts: ask(cluster, reference, parts, count, **options), cases))


def encoded(cluster, role):
    return cluster.counter(role, "images_encoded")


@pytest.fixture(scope="module")
def served(image_model):
    """Its pools are so small that long replies preempt each other."""
    folder, reference = image_model("qwen3 vl")
    pool = ("--max-total-tokens", 512, "--num-reserved-decode-tokens", 0)
    with Cluster.up(folder, *SMALL, *pool) as cluster:
        yield cluster, reference


@pytest.mark.slow
def test_prefill_alone_encodes_an_image_and_only_once(served):
    cluster, reference = served
    ask(*served, [picture(1), "What is it?"], n=2, temperature=1)
    assert ask(*served, [picture(2), "What is it?"])["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert ask(*served, [picture(1), "Why is it?"])["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    ask(cluster, reference, ["Something else first: ", picture(1), picture(3, 45, 131)])
    wait_for(lambda: encoded(cluster, "prefill") == 3)
    wait_for(lambda: cluster.counter("decode", "kv_bytes_received"))
    assert not encoded(cluster, "decode")


@pytest.mark.slow
def test_files_as_people_save_them(served):
    base, turned = picture(5, 64, 32), Image.Exif()
    turned[0x0112] = 6
    clear = base.convert("RGBA")
    clear.putalpha(picture(6, 64, 32).convert("L"))
    files = [saved(base, kind, exif=turned) for kind in ("JPEG", "PNG", "WEBP")]
    files += [
        saved(clear),
        saved(clear, "WEBP"),
        saved(clear.convert("LA")),
        saved(base.convert("L"), "JPEG"),
    ]
    files += [saved(base.convert("CMYK"), "JPEG"), saved(base.convert("1")), saved(picture(7, 1, 1))]
    files += [
        saved(base.convert("P"), "GIF", transparency=0, save_all=True, append_images=[picture(8, 64, 32)])
    ]
    for file in files:
        ask(*served, [file, "?"], 2, [ImageOps.exif_transpose(Image.open(io.BytesIO(file)))])


@pytest.mark.slow
def test_damage_that_only_decoding_shows_is_a_400(served):
    whole = saved(picture(1, 96, 96), "GIF")
    status, reply = served[0].call(CHAT, body_of([picture(1), whole[:1000] + whole[-2:]], 2))
    assert status == 400 and "Image 2 cannot be used: it is damaged" in reply["error"]["message"]
    served[0].wait_clean()


@pytest.mark.slow
def test_images_are_decoded_in_another_process_whose_death_loses_nothing(served):
    def decoders():
        children = psutil.Process(pid).children()
        return [each for each in children if "image_process" in " ".join(each.cmdline())]

    [pid] = [each["pid"] for each in served[0].call("/workers")[1] if each["role"] == "prefill"]
    [first] = decoders()
    first.kill()
    ask_all(*served, 2, range(20, 24))
    [second] = decoders()
    assert second.pid != first.pid


@pytest.mark.slow
def test_a_preempted_request_gets_its_pixels_on_the_decode_worker(served):
    ask_all(*served, 200)
    wait_for(lambda: served[0].counter("decode", "preemptions") and encoded(served[0], "decode"))
    served[0].wait_clean()


@pytest.mark.soak
def test_bench_serve_sends_a_new_image_with_each_request(served, tmp_path):
    cluster, sizes = (
        served[0],
        ("--input-len", 9, "--output-len", 2, "--num-requests", 2, "--warmup-requests", 0),
    )
    for endpoint in ("chat", "responses", "messages", "generate"):
        before = cluster.counter_after_a_probe("prefill", "images_encoded")
        file = tmp_path / f"{endpoint}.json"
        images = ("--images", 2, "--image-size", "64x48", "--endpoint", endpoint, "--json", file)
        bench = cluster.run("bench", "serve", "--url", cluster.url, *sizes, *images)
        assert bench.popen.wait(120) == 0, bench.log
        assert json.loads(file.read_text())["summary"]["completed"] == 2
        wait_for(lambda before=before: encoded(cluster, "prefill") == before + 4)


@pytest.mark.soak
def test_ranks_adapters_and_an_update_in_place(image_model, tmp_path):
    import peft

    folder, reference = image_model("qwen3 vl")
    adapter, newer = (
        make_adapter(folder, tmp_path / "lora"),
        make_image_model(tmp_path / "new", "qwen3 vl", 1),
    )
    layout = ("--prefill-pp-size", 2, "--decode-tp-size", 2, "--lora-paths", f"a={adapter}")
    with Cluster.up(folder, *SMALL, *layout, "--speculative-algorithm", "NGRAM") as cluster:
        ask_all(cluster, reference, 24)
        adapted = ImageReference(folder)
        peft.PeftModel.from_pretrained(adapted.model, adapter)  # it changes the model in place
        ask_all(cluster, adapted, lora_path="a")
        status, reply = cluster.call("/update_weights_from_disk", {"model_path": newer})
        assert status == 200, reply
        ask_all(cluster, ImageReference(newer))


LAYOUTS = {
    "attention sets": ("qwen3 vl moe", "--tp-size", 2, "--attn-dp-size", 2, "--ep-size", 2),
    "tensor parallel prefill": ("gemma 4 small", "--prefill-tp-size", 2),
    "a hybrid with a host cache": ("qwen3.5", "--enable-hierarchical-cache", "--prefill-pp-size", 2),
    "windows and a draft model": ("gemma 3", "--speculative-algorithm", "STANDALONE"),
}


@pytest.mark.soak
@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_layouts_under_an_itl_limit(image_model, layout):
    family, *flags = LAYOUTS[layout]
    folder, reference = image_model(family)
    flags += ["--speculative-draft-model-path", folder] if "STANDALONE" in flags else []
    flags += ["--enable-two-batch-overlap"] if "--ep-size" in flags else []
    with Cluster.up(folder, *SMALL, *flags, "--slo-itl-ms", 30, "--slo-ttft-ms", 500) as cluster:
        ask_all(cluster, reference, 40)
        ask_all(cluster, reference, 8, range(2, 7))
        cluster.wait_clean()


@pytest.mark.soak
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_reply_survives_its_decode_worker(image_model, ending):
    (folder, reference), image = image_model("qwen3 vl"), picture(1)
    with Cluster() as cluster:
        cluster.add_router()
        cluster.add_worker(folder, "prefill", *SMALL)
        decode = cluster.add_worker(folder, "decode", *SMALL)
        cluster.wait_ready(2)
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(ask, cluster, reference, [image, "Go on."], 300)
            wait_for(lambda: cluster.counter("decode", "tokens_generated"))
            decode.popen.send_signal(ending)
            reply.result()
        wait_for(lambda: cluster.counter("prefill", "tokens_generated") > 1)


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_smolvlm_with_its_trained_weights_replies_as_transformers_does():
    import torch
    import transformers
    from PIL import ImageDraw

    name, question = "HuggingFaceTB/SmolVLM-256M-Instruct", "What shape and colour is this?"
    image = Image.new("RGB", (640, 150), "white")
    ImageDraw.Draw(image).ellipse((260, 15, 380, 135), "red")
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    content = [{"type": "image"}, {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[image], return_tensors="pt")
    out = model.generate(
        **inputs, max_new_tokens=16, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    prompt, expected = (
        inputs["input_ids"][0].tolist(),
        out.sequences[0, inputs["input_ids"].shape[1] :].tolist(),
    )
    with Cluster.up(name, "--max-total-tokens", 2048) as cluster:
        options = {"max_tokens": 16, "temperature": 0, "logprobs": True, "return_token_ids": True}
        status, reply = cluster.call(CHAT, {"messages": [user(image, question)], **options}, timeout=900)
        assert status == 200, reply
        wait_for(lambda: cluster.counter("decode", "kv_bytes_received"))
    [choice] = reply["choices"]
    assert (reply["prompt_token_ids"], choice["token_ids"]) == (prompt, expected)
    assert "red" in choice["message"]["content"].lower()
    for each, logits, token in zip(choice["logprobs"]["content"], out.logits, expected, strict=False):
        assert each["logprob"] == pytest.approx(float(logits[0].log_softmax(-1)[token]), abs=1e-3)
