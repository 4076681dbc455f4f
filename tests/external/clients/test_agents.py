"""OpenAI's Agents SDK, in its default mode, against a split cluster. Run `make test-clients`."""

import json
from pathlib import Path

import pytest

from tests.external.clients.tools import Tool

pytestmark = [pytest.mark.clients, pytest.mark.timeout(1800)]

AGENTS = Tool("openai-agents", ("openai-agents==0.30.0",))


def test_a_tool_loop_a_handoff_and_a_typed_answer(split, tmp_path):
    output = AGENTS.run("python", Path(__file__).with_name("agents_loop.py"), split.url, cwd=tmp_path)
    report = json.loads(output.splitlines()[-1])
    assert list(report) == ["default", "streamed", "stored"]
    for run in report.values():
        assert len(run["cities"]) == 3 and len(run["prompts"]) == 5 and run["coat"] in (True, False)
        assert run["prompts"][0] < run["prompts"][1] < run["prompts"][2]
