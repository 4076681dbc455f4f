"""Run in the Agents SDK's environment, with a router's URL. Prints what each kind of run did, as JSON.

The model's weights are random, so each step offers it one thing to do, and a grammar makes it do that.
"""

import asyncio
import json
import sys
from typing import Literal

import agents
from openai import AsyncOpenAI
from pydantic import BaseModel

TURNS = 3
cities = []


class Answer(BaseModel):
    coat: bool


@agents.function_tool(is_enabled=lambda *_: len(cities) < TURNS)
def weather(city: Literal["Oslo", "Rome"]) -> str:
    """The weather in a city."""
    cities.append(city)
    return "Cold"


async def main():
    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(AsyncOpenAI(base_url=f"{sys.argv[1]}/v1", api_key="none"), False)
    adviser = agents.Agent("adviser", model="any", output_type=Answer)
    agent = agents.Agent(
        "forecaster",
        instructions="Look up the weather.",
        model="any",
        tools=[weather],
        handoffs=[agents.handoff(adviser, is_enabled=lambda *_: len(cities) >= TURNS)],
        model_settings=agents.ModelSettings(tool_choice="required", parallel_tool_calls=False),
        reset_tool_choice=False,
    )
    report = {}
    for mode in ("default", "streamed", "stored"):
        cities.clear()
        if mode == "streamed":
            result = agents.Runner.run_streamed(agent, "Do I need a coat?")
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(
                agent, "Do I need a coat?", auto_previous_response_id=mode == "stored"
            )
        prompts = [response.usage.input_tokens for response in result.raw_responses]
        report[mode] = {"cities": list(cities), "prompts": prompts, "coat": result.final_output.coat}
    print(json.dumps(report))


asyncio.run(main())
