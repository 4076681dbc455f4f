"""/abort_request, and Anthropic's stream across a failover, with real processes."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

from tests.support.cluster import wait_for

LONG = {"max_tokens": 900, "ignore_eos": True, "temperature": 0}
HELLO = [{"role": "user", "content": "Hello"}]
GENERATE = {"text": "Hello", "sampling_params": LONG, "return_logprob": True}


def aborted_stream(cluster, path, body, rid_of):
    """A stream's events. It is aborted after the first, by the id in that event."""
    events = []
    with cluster.open(path, body | {"stream": True}) as response:
        for line in response:
            if line.startswith(b"data: "):
                events.append(json.loads(line[6:]) if line[6:7] == b"{" else line[6:].strip().decode())
                if len(events) == 1:
                    assert cluster.call("/abort_request", {"rid": rid_of(events[0])})[0] == 200
    return events


def test_an_aborted_stream_ends_properly_in_each_protocol(split):
    *_, before, last, done = aborted_stream(split, "/generate", GENERATE, lambda e: e["meta_info"]["id"])
    assert (last["meta_info"]["finish_reason"]["type"], done) == ("abort", "[DONE]")
    assert last["output_ids"] == before["output_ids"] and last["text"].startswith(before["text"])

    options = LONG | {"return_token_ids": True, "stream_options": {"include_usage": True}}
    for path, body in [
        ("/v1/completions", {"prompt": "Hello", "echo": True, "logprobs": 1, "n": 2}),
        ("/v1/chat/completions", {"messages": HELLO, "logprobs": True, "n": 2}),
    ]:
        *chunks, usage, done = aborted_stream(split, path, body | options, lambda event: event["id"])
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        assert [c["finish_reason"] for c in choices if c["finish_reason"]] == ["abort"] * 2
        assert sum(len(c.get("token_ids", ())) for c in choices) == usage["usage"]["completion_tokens"]
        assert done == "[DONE]"

    *_, last = aborted_stream(split, "/v1/messages", LONG | {"messages": HELLO}, lambda e: e["message"]["id"])
    assert last == {"type": "error", "error": {"type": "api_error", "message": "The request was aborted."}}
    split.wait_clean()


def test_only_the_named_prompt_of_a_batch_is_aborted(split):
    body = {"text": ["One", "Two"], "rid": ["a", "ab"], "sampling_params": [LONG, LONG | {"max_tokens": 20}]}
    *events, _ = aborted_stream(split, "/generate", body, lambda _: "a")
    endings = {e["meta_info"]["id"]: e["meta_info"]["finish_reason"] for e in events}
    assert (endings["a"]["type"], endings["ab"]["type"]) == ("abort", "length")
    assert split.call("/abort_request", {"rid": "unknown"})[0] == 200
    assert split.call("/abort_request", {"rid": ""})[0] == 400


@pytest.mark.slow
def test_any_process_of_a_router_aborts_and_a_messages_stream_survives_its_worker(text_rig):
    rig = text_rig
    prefill, decode = rig.start(
        "prefill", "decode", router_flags=("--router-processes", 2, "--admin-api-key", "admin")
    )
    decode.pace(0.02)
    for _ in range(8):  # each connection reaches either process
        *_, last, _ = aborted_stream(rig, "/generate", GENERATE | {"rid": "again"}, lambda _: "again")
        assert last["meta_info"]["finish_reason"]["type"] == "abort"

    def in_flight():
        with rig.open("/metrics") as page:
            return next(float(x.split()[-1]) for x in page if x.startswith(b"pdserve_in_flight_requests"))

    prefill.freeze()  # so these are aborted before their first token
    bodies = [
        ("/generate", GENERATE),
        ("/v1/completions", LONG | {"prompt": "One two three", "echo": True, "logprobs": 1, "n": 2}),
        ("/v1/chat/completions", LONG | {"messages": HELLO}),
        ("/v1/messages", LONG | {"messages": HELLO}),
    ]
    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(rig.call, *each) for each in bodies]
        wait_for(lambda: in_flight() == 5)
        assert rig.call("/abort_request", {"abort_all": True})[0] == 401
        rig.headers["x-api-key"] = "admin"
        assert rig.call("/abort_request", {"abort_all": True})[0] == 200
        (_, generated), (_, completed), (_, chatted), (status, _) = [reply.result() for reply in replies]
    prefill.wake()
    assert generated["meta_info"]["finish_reason"]["type"] == "abort" and status == 499
    assert [c["finish_reason"] for c in completed["choices"] + chatted["choices"]] == ["abort"] * 3
    rig.heal()
    rig.wait_clean()

    body = {
        "model": "any",
        "max_tokens": 60,
        "messages": HELLO,
        "extra_body": {"temperature": 0, "ignore_eos": True},
    }
    with anthropic.Anthropic(base_url=rig.url, api_key="none", max_retries=0) as client:
        expected = client.messages.create(**body)
        decode.pace(0.15)  # so that the reply is still under way when its worker is killed
        with client.messages.stream(**body) as stream:
            for count, _ in enumerate(stream.text_stream):
                if count == 10:
                    decode.kill()
            survived = stream.get_final_message()
    assert survived.content[0].text == expected.content[0].text
    assert (survived.stop_reason, survived.usage.output_tokens) == ("max_tokens", 60)
    job = f"{survived.id.removeprefix('msg_')}-"
    wait_for(lambda: any(job in line and " leaves " in line for line in rig.router.log.splitlines()))
