"""A stream of /v1/responses survives its worker's death."""

import pytest

from tests.api.responses.checks import read_stream, summary

BODY = {"input": "Why is the sky blue?", "max_output_tokens": 120, "temperature": 0, "ignore_eos": True}


@pytest.mark.slow
def test_the_stream_is_unbroken_and_is_stored(text_rig):
    rig = text_rig
    _, decode = rig.start("prefill", "decode")
    _, undisturbed = rig.call("/v1/responses", BODY)
    decode.pace(0.05)
    with rig.open("/v1/responses", BODY | {"stream": True}) as stream:
        start = b""
        while start.count(b"event: response.output_text.delta") < 10:
            line = stream.readline()
            assert line
            start += line
        decode.kill()
        response = read_stream((start + stream.read()).decode())
    assert summary(response) == summary(undisturbed) and response["usage"]["output_tokens"] == 120
    assert rig.call(f"/v1/responses/{response['id']}") == (200, response)
    rig.check_clean()
