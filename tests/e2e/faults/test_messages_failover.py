"""A stream of /v1/messages survives its worker's death."""

import anthropic
import httpx2
import pytest

BODY = {
    "model": "any",
    "messages": [{"role": "user", "content": "Why is the sky blue?"}],
    "max_tokens": 60,
    "extra_body": {"temperature": 0, "ignore_eos": True},
}


@pytest.mark.slow
def test_the_official_client_gets_the_undisturbed_message(text_rig):
    rig = text_rig
    _, decode = rig.start("prefill", "decode")
    http = httpx2.Client(trust_env=False)
    with anthropic.Anthropic(base_url=rig.url, api_key="none", max_retries=0, http_client=http) as client:
        undisturbed = client.messages.create(**BODY)
        decode.pace(0.05)
        with client.messages.stream(**BODY) as stream:
            for _ in range(10):
                next(stream.text_stream)
            decode.kill()
            message = stream.get_final_message()
    assert [block.text for block in message.content] == [block.text for block in undisturbed.content]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 60)
    rig.check_clean()
