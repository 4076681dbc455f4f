"""/v1/responses on real processes."""

import json

import psutil
import pytest

from tests.api.responses.checks import read_stream, summary
from tests.api.test_clusters import client_of
from tests.support.cluster import Cluster, wait_for

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "name": "weather", "parameters": CITY, "strict": True},
    {
        "type": "custom",
        "name": "add",
        "format": {"type": "grammar", "syntax": "regex", "definition": r"[1-9]\+1"},
    },
]


def test_the_official_client_runs_a_tool_loop_on_a_split_cluster(split):
    with client_of(split) as client:
        body = {"model": "any", "input": "How warm is it?", "tools": TOOLS, "temperature": 0}
        previous = None
        for tool in (TOOLS[0], TOOLS[1], TOOLS[0]):
            choice = {"type": tool["type"], "name": tool["name"]}
            with client.responses.stream(**body, tool_choice=choice) as stream:
                response = stream.get_final_response()
            (call,) = response.output
            if call.type == "function_call":
                assert json.loads(call.arguments)["city"] in ("Oslo", "Rome")
            else:
                assert call.input[1:] == "+1"
            if previous:
                assert response.usage.input_tokens > previous.usage.input_tokens
                assert response.usage.input_tokens_details.cached_tokens > previous.usage.input_tokens / 2
            result = {"type": f"{call.type}_output", "call_id": call.call_id, "output": "20"}
            body |= {"input": [result], "previous_response_id": response.id}
            previous = response
        text = {"format": {"type": "json_schema", "name": "city", "schema": CITY}}
        answer = client.responses.create(**body, tool_choice="none", text=text)
        assert json.loads(answer.output_text)["city"] in ("Oslo", "Rome")
        assert len(list(client.responses.input_items.list(answer.id))) == 7


@pytest.mark.slow
def test_a_routers_processes_share_the_store_and_it_outlives_a_child(tiny_model):
    with Cluster() as cluster:
        router = cluster.add_router("--router-processes", 2, "--response-store-count", 20)
        cluster.add_worker(tiny_model, "null")
        cluster.wait_ready(workers=1)

        def create(previous=None):
            body = {"input": "Hi", "max_output_tokens": 2, "previous_response_id": previous}
            status, response = cluster.call("/v1/responses", body)
            assert status == 200, response
            return response

        def fetch(response):
            return cluster.call(f"/v1/responses/{response['id']}")

        # Each call is a new connection, which the kernel gives to either process.
        chain = [create()]
        while len(chain) < 24:
            chain.append(create(chain[-1]["id"]))
        assert [fetch(response)[0] for response in chain] == [404] * 4 + [200] * 20

        def counted():
            with cluster.open("/metrics") as response:
                lines = response.read().decode().splitlines()
            return sum(float(line.split()[-1]) for line in lines if line.startswith("pdserve_requests_total"))

        wait_for(lambda: counted() == 24)
        (child,) = psutil.Process(router.pid).children()
        child.kill()
        wait_for(lambda: "starting another" in router.log)
        assert [summary(fetch(response)[1]) for response in chain[4:]] == list(map(summary, chain[4:]))
        with client_of(cluster) as client:
            client.responses.delete(chain[-1]["id"])
        assert {fetch(chain[-1])[0] for _ in range(20)} == {404}
        assert "Traceback" not in router.log


def test_an_aborted_stream_does_not_look_completed(split):
    body = {"input": "Hello", "stream": True, "ignore_eos": True}
    with split.open("/v1/responses", body) as stream:
        start = stream.readline() + stream.readline()
        created = json.loads(start.partition(b"data: ")[2])["response"]
        split.open("/abort_request", {"rid": created["id"]}).close()
        response = read_stream((start + stream.read()).decode())
    assert (response["status"], response["output"][-1]["status"]) == ("cancelled", "incomplete")
