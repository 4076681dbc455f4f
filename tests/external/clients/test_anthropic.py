"""Anthropic's client, with its own tool runner, against the router of a split cluster."""

import shutil
from typing import Literal

import anthropic
import pydantic
import pytest

from tests.api.scripted import TEMPLATE
from tests.support.cluster import Cluster

pytestmark = pytest.mark.clients
City = Literal["Rome", "Oslo"]


@pytest.fixture(scope="module")
def client(tiny_model, tmp_path_factory):
    """The model's weights are random, so each test makes it follow a grammar."""
    model = shutil.copytree(tiny_model, tmp_path_factory.mktemp("agent") / "model")
    tokenizer, template = model / "tokenizer.json", model / "tools.jinja"
    tokenizer.write_text(
        tokenizer.read_text().replace("<repo_name>", "<think>").replace("<reponame>", "</think>")
    )
    template.write_text(TEMPLATE)
    with Cluster.up(model, "--chat-template", template) as cluster:
        yield anthropic.Anthropic(base_url=cluster.url, api_key="none", max_retries=0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_of_several_turns(client, stream):
    asked = []

    @anthropic.beta_tool(strict=True)
    def weather(city: City) -> str:
        """The weather in a city."""
        asked.append(city)
        return f"Sun in {city}"

    runner = client.beta.messages.tool_runner(
        model="any",
        max_tokens=300,
        system=f"Streamed: {stream}",
        messages=[{"role": "user", "content": "How is the weather?"}],
        tools=[weather],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        max_iterations=3,
        stream=stream,
    )
    messages = [turn.get_final_message() if stream else turn for turn in runner]
    assert [message.stop_reason for message in messages] == ["tool_use"] * 3
    assert [message.content[-1].input["city"] for message in messages] == asked
    cached = [message.usage.cache_read_input_tokens for message in messages]
    prompts = [message.usage.input_tokens + message.usage.cache_read_input_tokens for message in messages]
    assert prompts[0] < prompts[1] < prompts[2] and cached[0] < cached[2]


def test_it_thinks_within_its_budget_and_then_answers_in_the_schema(client):
    class Trip(pydantic.BaseModel):
        city: City

    message = client.messages.parse(
        model="any",
        max_tokens=300,
        messages=[{"role": "user", "content": "Where to?"}],
        thinking={"type": "enabled", "budget_tokens": 20},
        output_format=Trip,
        extra_body={"seed": 1},
    )
    assert message.stop_reason == "end_turn" and isinstance(message.parsed_output, Trip)
    assert message.usage.output_tokens_details.thinking_tokens <= 20 + 2  # with its two tags
