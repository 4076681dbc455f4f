"""The release's routes, fields and metrics, and the files that a cluster writes."""

import json
import re
import urllib.error

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.compat.pins import IS_RECORDING, WORKER_ID, assert_kept, assert_still_written, fields
from tests.conftest import SMALL_PAGES
from tests.support.cluster import Cluster, Process, generate_body, wait_for

# With these, every metric has a sample.
FLAGS = (*SMALL_PAGES, "--served-model-name", "tiny", "--enable-hierarchical-cache", "--metrics-port", 0)
SLOS = ("--slo-ttft-ms", 60000, "--slo-tpot-ms", 30000, "--slo-itl-ms", 30000, "--placement", "fixed")
MESSAGES = [{"role": "user", "content": "Why is the sky blue?"}]
TOOL = {"name": "now", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}
BRIEF = {"model": "tiny", "max_tokens": 3, "temperature": 0, "ignore_eos": True}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
COMPLETION = BRIEF | {"prompt": "The sky is", "logprobs": 2, "echo": True}
CHAT = BRIEF | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 2}
CALL = {
    "messages": MESSAGES,
    "temperature": 0,
    "max_tokens": 100,
    "tools": [{"type": "function", "function": TOOL}],
    "tool_choice": {"type": "function", "function": {"name": "now"}},
}
GENERATE = generate_body([5, 6, 7], 3) | {
    "return_logprob": True,
    "top_logprobs_num": 2,
    "logprob_start_len": 0,
}
REQUESTS = [
    *(("/v1/completions", COMPLETION | more) for more in ({}, STREAM)),
    *(("/v1/chat/completions", body | more) for body in (CHAT, CALL) for more in ({}, STREAM)),
    *(("/generate", GENERATE | more) for more in ({}, {"stream": True})),
    ("/v1/completions", {"prompt": "a", "max_tokens": -1}),
    ("/tokenize", {"prompt": "The sky"}),
    ("/detokenize", {"tokens": [5, 6]}),
    ("/flush_cache", {}),
    *((path, None) for path in ("/v1/models", "/v1/models/tiny", "/health_generate", "/flush_cache")),
]
READ_ONLY = [
    *("/health", "/workers", "/v1/loads", "/server_info", "/get_server_info", "/model_info"),
    *("/get_model_info", "/tokenizer_info", "/dashboard", "/docs", "/metrics", "/no/such/route"),
]


@pytest.fixture(scope="module")
def cluster(tiny_model, tmp_path_factory):
    dumps = tmp_path_factory.mktemp("dumps")
    with Cluster.up(tiny_model, *FLAGS, *SLOS, "--crash-dump-folder", dumps) as cluster:
        cluster.dumps = dumps
        cluster.wait_ready(2)
        cluster.generate([5, 6, 7], 4)
        yield cluster


def exchange(server, path, body=None):
    try:
        response = server.open(path, body)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        text, kind = response.read().decode(), response.headers.get_content_type()
    name = f"{'GET' if body is None else 'POST'} {WORKER_ID.sub('WORKER', path)} {response.status} {kind}"
    yield name
    yield from (f"{name} header {key}" for key in map(str.lower, response.headers) if key.startswith("x-"))
    if "data: [DONE]" in text:
        yield f"{name} ends with [DONE]"
    for document in [text] if kind == "application/json" else re.findall(r"(?m)^data: ({.*)", text):
        yield from (f"{name} {field}" for field in fields(json.loads(document)))


def metrics(server):
    with server.open("/metrics") as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    for family in families:
        assert family.samples or not IS_RECORDING, f"{family.name} has no sample to show its labels"
        for sample in family.samples:
            yield f"{sample.name} is a {family.type} by [{' '.join(sorted(sample.labels))}]"
            named = sample.labels.keys() - {"le", "worker", "version"}
            yield from (f"{family.name} has {label}={sample.labels[label]}" for label in named)


def schema_fields(schema, path, components, within=()):
    """Like `fields`, for a JSON schema. The names of its classes are no part of the API."""
    if reference := schema.get("$ref"):
        if reference not in within:
            target = components[reference.rpartition("/")[2]]
            yield from schema_fields(target, path, components, (*within, reference))
    else:
        yield from (f"{path}: {schema[key]}" for key in ("type",) if key in schema and "enum" not in schema)
    yield from (f"{path} may be {value!r}" for value in schema.get("enum", ()))
    yield from [f"{path} has the default {schema['default']!r}"] if schema.get("default") is not None else ()
    parts = [(path, each) for each in (*schema.get("anyOf", ()), *schema.get("oneOf", ()))]
    parts += [(f"{path}[{index}]", each) for index, each in enumerate(schema.get("prefixItems", ()))]
    parts += [(f"{path}[]", schema.get("items")), (f"{path}.*", schema.get("additionalProperties"))]
    for name, each in schema.get("properties", {}).items():
        yield f"{path}.{name}" + " is optional" * (
            " request" in path and name not in schema.get("required", ())
        )
        parts.append((f"{path}.{name}", each))
    for place, each in parts:
        if isinstance(each, dict):
            yield from schema_fields(each, place, components, within)


def test_the_openapi_document(cluster):
    page, statements = cluster.call("/openapi.json")[1], []
    for path, operations in page["paths"].items():
        for method, operation in operations.items():
            name = f"{method.upper()} {path}"
            bodies = {"request": operation.get("requestBody", {}), **operation["responses"]}
            if path != "/generate":  # every route has the same errors
                bodies.pop("default", None)
            schemas = [(each["name"], each["schema"]) for each in operation.get("parameters", ())]
            for part, body in bodies.items():
                statements += [f"{name} {part} is {kind}" for kind in body.get("content", ())]
                schemas += [(part, each.get("schema", {})) for each in body.get("content", {}).values()]
            for part, schema in schemas:
                statements += schema_fields(schema, f"{name} {part}", page["components"]["schemas"])
    assert_kept("OpenAPI", statements)


def test_the_replies_of_a_router(cluster):
    replies = [said for request in REQUESTS for said in exchange(cluster, *request)]
    assert_kept("replies", lambda: replies + [said for path in READ_ONLY for said in exchange(cluster, path)])


def test_the_replies_of_a_worker_that_serves_http_itself(tiny_model):
    with Cluster() as worker:
        worker.run("worker", "--model-path", tiny_model, "--device", "cpu", "--port", worker.port)
        worker.wait_ready()
        paths = ("/health", "/server_info", "/get_server_info", "/model_info", "/v1/loads")
        assert_kept("standalone worker", [said for path in paths for said in exchange(worker, path)])


def test_the_metrics_of_a_router(cluster):
    assert_kept("router metrics", lambda: metrics(cluster))


def test_the_metrics_and_probes_of_a_worker(cluster):
    ports = re.findall(r"http://127.0.0.1:(\d+)/metrics", cluster.processes[0].log)
    workers = [Cluster(port=int(port)) for port in ports]
    probes = [said for worker in workers for path in ("/health", "/live") for said in exchange(worker, path)]
    assert_kept("worker metrics", probes + [said for worker in workers for said in metrics(worker)])


def test_a_serving_benchmark_is_still_written(cluster, tiny_model, tmp_path):
    def run():
        flags = "--num-requests 3 --input-len 20 --output-len 3 --slo-ttft-ms 60000 --slo-itl-ms 30000"
        process = Process("bench", "serve", "--url", cluster.url, *flags.split(), "--json", tmp_path / "out")
        assert process.popen.wait(120) == 0, process.log
        return (tmp_path / "out").read_text()

    assert_still_written("serve.json", run, tiny_model)


def test_a_crash_dump_is_still_written(cluster):
    """A worker keeps its dump fresh, since one that is killed cannot write it."""
    path = cluster.dumps / f"{cluster.workers('decode')[0]['id']}.json"

    def dump_of_a_busy_worker():
        for _ in cluster.stream([5, 6, 7], 2000):
            if path.exists() and all(
                json.loads(text := path.read_text())[key] for key in ("running", "ended")
            ):
                return text

    assert_still_written("crash-dump.json", lambda: wait_for(dump_of_a_busy_worker, 120), takes_time=True)


def test_status_is_still_written(cluster):
    def read():
        with cluster.open("/status") as response:
            return response.read().decode()

    cluster.generate([5, 6, 7], 4)
    assert_still_written("status.json", read, takes_time=True)


def test_the_replies_of_the_admin_routes(tiny_model):
    with Cluster() as cluster:
        cluster.add_router()
        cluster.add_worker(tiny_model, "null", "--skip-tokenizer-init")
        wait_for(lambda: cluster.call("/health")[0] == 200, 120, lambda: cluster.logs)
        worker = f"/workers/{cluster.workers()[0]['id']}"
        paths = [f"{worker}/role/{role}" for role in ("prefill", "decode", "colocated", "auto")]
        paths += ["/workers/nobody/drain", f"{worker}/drain"]
        assert_kept("admin replies", [said for path in paths for said in exchange(cluster, path, {})])
