"""The thinking budget and the answer's grammar hold across a hand-off and a failover."""

import json
import re
import shutil

import pytest

from tests.support.cluster import Cluster, wait_for

TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}<think>"
CLOSE = 4  # the id of <reponame>, which becomes </think>
BUDGET = 1500


@pytest.mark.slow
def test_reasoning_ends_at_its_budget_on_whichever_worker_has_the_request(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    path = model / "tokenizer.json"
    path.write_text(path.read_text().replace("<repo_name>", "<think>").replace("<reponame>", "</think>"))
    body = {
        "messages": [{"role": "user", "content": "Count."}],
        "regex": "[0-9]{12}",
        "logit_bias": {CLOSE: -100, 500: 100},  # it would never stop reasoning by itself
        "return_token_ids": True,
    }
    with Cluster() as cluster:
        cluster.add_router("--chat-template", TEMPLATE)
        cluster.add_worker(model, "prefill")
        first = cluster.add_worker(model, "decode")
        cluster.wait_ready(2)
        for budget in (0, 1, 7):
            _, reply = cluster.call("/v1/chat/completions", body | {"thinking_token_budget": budget})
            assert reply["choices"][0]["token_ids"].index(CLOSE) == budget
            assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == budget + 1
            assert re.fullmatch("[0-9]{12}", reply["choices"][0]["message"]["content"])

        tokens, answer = [], ""
        streamed = body | {"thinking_token_budget": BUDGET, "stream": True}
        with cluster.open("/v1/chat/completions", streamed) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    (choice,) = json.loads(line[6:])["choices"]
                    tokens += choice["token_ids"]
                    answer += choice["delta"].get("content", "")
                    if len(tokens) == 5:
                        first.popen.kill()
                        cluster.add_worker(model, "decode")
        assert tokens.index(CLOSE) == BUDGET and re.fullmatch("[0-9]{12}", answer)
        # Only workers that are still alive count.
        wait_for(lambda: cluster.counter(None, "tokens_generated") > BUDGET / 2)
