"""Metrics, logs, `pdserve status` and crash dumps, on real processes."""

import json
import time
from urllib.parse import urlsplit

import psutil
import pytest

from pdserve.common.errors import UsageError
from pdserve.observe.config import ObserveConfig
from pdserve.worker.metrics import check_worker_settings
from tests.router.metrics.helpers import Metrics, json_lines
from tests.support.cluster import Cluster, Process, generate_body, wait_for
from tests.support.models import random_prompt

SECRET_TEXT = "my account number is private"


def metrics_when(cluster, condition):
    return wait_for(lambda: condition(metrics := Metrics.of(cluster)) and metrics, what="the metrics")


def at_rest(cluster):
    cluster.wait_clean()
    metrics_when(cluster, lambda metrics: metrics("in_flight_requests") == 0)
    time.sleep(0.6)  # workers' reports are that old at most
    return Metrics.of(cluster)


def status(*flags):
    process = Process("status", *flags, env={"COLUMNS": "80"})
    return process.popen.wait(60), process.log


def test_metrics_count_what_was_sent(watched):
    before, prompt = at_rest(watched), random_prompt("metrics", 70)
    for _ in range(3):
        watched.generate(prompt, 8)
    assert watched.call("/generate", {"input_ids": "nonsense"})[0] == 400
    after = at_rest(watched)

    def grown(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert grown("requests_total", ending="length") == grown("slo_requests_total", verdict="met") == 3
    assert grown("refusals_total", status="400") == 1
    assert grown("time_to_first_token_seconds_count") == 3
    assert grown("inter_token_latency_seconds_count") == 3 * 7
    assert grown("time_to_first_token_seconds_sum") + grown(
        "inter_token_latency_seconds_sum"
    ) == pytest.approx(grown("request_duration_seconds_sum"))
    for stage in ("queue", "prefill", "transfer", "first_decode"):
        assert grown("stage_seconds_count", stage=stage) == 3
    assert [grown("tokens_total", kind=kind) for kind in ("prompt", "cached", "output")] == [210, 128, 24]
    assert grown("worker_prompt_tokens_computed_total", role="prefill") == 210 - 128
    assert grown("worker_kv_bytes_sent_total") == grown("worker_kv_bytes_received_total") > 0
    assert after("worker_pages", role="decode") == watched.workers("decode")[0]["pages"]["total"]
    assert after("workers", state="ready") == 2
    assert after("slo_limit_seconds", slo="ttft") == 60


def test_routers_and_workers_have_the_gateway_gauges(watched):
    announced = [line for line in json_lines(watched.processes[0].log) if "/metrics" in line["message"]]
    url = next(line["message"].split()[-1] for line in announced if line["process"].startswith("decode"))
    decode = Cluster(port=urlsplit(url).port)
    stream = watched.stream(random_prompt("gauges", 40), 4000)
    next(stream)
    for server in (decode, Cluster(port=watched.port)):  # with no key
        busy = metrics_when(server, lambda m: m("sglang:num_running_reqs") == 1 and m("sglang:token_usage"))
        assert (busy("sglang:num_queue_reqs"), busy("sglang:token_usage") < 1) == (0, True)
    stream.close()
    idle = metrics_when(decode, lambda m: m("worker_stage_seconds_count") and not m("sglang:token_usage"))
    assert idle("worker_stage_seconds_count") == idle("worker_stage_seconds_count", stage="first_decode")
    for path in ("/health", "/live"):
        with decode.open(path) as response:
            assert response.status == 200


def test_one_id_runs_through_every_log_and_no_text_does(watched):
    client = Cluster(port=watched.port)
    client.headers = watched.headers | {"X-Request-Id": "trace-7", "X-Pdserve-Timings": "1"}
    body = {"text": SECRET_TEXT, "sampling_params": {"max_new_tokens": 4, "ignore_eos": True}}
    with client.open("/generate", body) as response:
        assert response.headers["X-Request-Id"] == "trace-7"
        timings = json.load(response)["timings"]
    assert client.call("/generate", {"text": "a", "sampling_params": {"regex": f"({SECRET_TEXT}"}})[0] == 400

    def traced():
        lines = [line for line in json_lines(watched.processes[0].log) if line.get("request_id") == "trace-7"]
        return len(lines) >= 4 and lines

    lines = wait_for(traced)
    assert {line["process"] for line in lines} == {
        "router",
        timings["prefill_worker"],
        timings["decode_worker"],
    }
    (end,) = (line for line in lines if "ending" in line)
    assert (end["ending"], end["output_tokens"], end["decode_worker"]) == (
        "length",
        4,
        timings["decode_worker"],
    )
    assert end["prefill_ms"] == pytest.approx(timings["prefill_ms"], abs=0.01)
    assert [line["status"] for line in lines if "status" in line] == [400]
    assert "account" not in watched.processes[0].log


def test_status_in_a_terminal(watched, tmp_path):
    watched.generate(random_prompt("status", 20), 4)
    wait_for(lambda: watched.call("/status")[1]["recent"]["stages_ms"])
    code, output = status("--url", watched.url, "--api-key", watched.key, "--json", tmp_path / "status.json")
    assert code == 0, output
    for expected in (
        "Serving <b>tiny</b>[red]",
        "first decode",
        "60,000",
        *(w["id"] for w in watched.workers()),
    ):
        assert expected in output
    saved = json.loads((tmp_path / "status.json").read_text())
    assert (saved["version"], saved["recent"]["attainment"]) == (1, 1)
    code, output = status("--url", watched.url)
    assert (code, output.count("\n"), "give --api-key" in output) == (2, 1, True)


def test_a_bad_dump_folder_is_named_before_the_model_loads(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="--crash-dump-folder"):
        check_worker_settings(ObserveConfig(crash_dump_folder=str(tmp_path / "file" / "dumps")), "127.0.0.1")


@pytest.mark.slow
def test_a_router_with_no_worker_says_so_and_can_protect_its_metrics():
    with Cluster() as cluster:
        cluster.add_router("--api-key", "key", "--protect-metrics")
        wait_for(lambda: cluster.call("/metrics")[0] == 401)
        cluster.headers = {"Authorization": "Bearer key"}
        assert cluster.call("/generate", generate_body([1], 1))[0] == 503
        metrics = metrics_when(cluster, lambda metrics: metrics("refusals_total", status="503"))
        assert (metrics("ready"), metrics("slo_misses_total", cause="refused")) == (0, 1)
        code, output = status("--url", cluster.url, "--api-key", "key")
        assert (code, output.splitlines()[0]) == (1, "Not ready: no worker has joined")


@pytest.mark.slow
def test_counters_are_complete_with_several_processes_and_outlive_them(tiny_model):
    def totals():
        return {Metrics.of(cluster)("requests_total") for _ in range(20)}

    with Cluster() as cluster:
        router = cluster.add_router("--router-processes", 3, "--log-format", "json", "--slo-ttft-ms", 0)
        cluster.add_worker(tiny_model, "null")
        cluster.wait_ready()
        cluster.generate_all([random_prompt(seed, 8) for seed in range(40)], 3)
        metrics = metrics_when(cluster, lambda metrics: metrics("requests_total") == 40)
        wait_for(lambda: len({line["process"] for line in json_lines(router.log) if "ending" in line}) > 1)
        assert (metrics("slo_misses_total", cause="ttft"), metrics("workers", state="ready")) == (40, 1)
        wait_for(lambda: totals() == {40}, what=totals)
        wait_for(
            lambda: (
                sum(round(point["requests_per_s"] * 5) for point in cluster.call("/status")[1]["history"])
                == 40
            )
        )
        metrics_when(cluster, lambda metrics: metrics("worker_tokens_generated_total") == 120)

        parent = psutil.Process(router.pid)
        killed = parent.children()
        for child in killed:
            child.kill()
        wait_for(lambda: len(set(parent.children()) - set(killed)) == 2, what="the replacements")
        wait_for(lambda: all(cluster.call("/status")[0] == 200 for _ in range(20)), 60)
        assert totals() == {40}


@pytest.mark.slow
def test_dumps_are_left_by_a_crash_and_a_kill_but_not_by_a_drain(tiny_model, tmp_path):
    flags = ("--crash-dump-folder", tmp_path)
    prompt = random_prompt("dump", 31)

    def dump_of(pid):
        dumps = (json.loads(path.read_text()) for path in tmp_path.glob("*.json"))
        return next((dump for dump in dumps if dump["pid"] == pid), None)

    with Cluster() as cluster:
        cluster.add_router()
        faulty = cluster.add_worker(tiny_model, "null", *flags, module="tests.router.metrics.faulty_worker")
        cluster.wait_ready()
        cluster.generate(prompt[:10], 2, temperature=0.5)
        wait_for(lambda: "is done here" in faulty.log)
        stream = cluster.stream(prompt, 4000)
        next(stream)
        assert faulty.popen.wait(60) == 1
        dump = dump_of(faulty.pid)
        assert "RuntimeError: the device fell over" in dump["error"]
        assert [(r["prompt_tokens"], "temperature" in r["options"]) for r in dump["ended"]] == [(10, True)]
        assert [(r["prompt_tokens"], r["max_tokens"]) for r in dump["running"]] == [(31, 4000)]
        assert ",".join(map(str, prompt[:3])) not in json.dumps(dump, separators=",:")
        metrics_when(cluster, lambda metrics: metrics("failovers_total") == 1)
        stream.close()
        assert "failover" in {event["kind"] for event in cluster.call("/status")[1]["events"]}

        killed = cluster.add_worker(tiny_model, "null", *flags)
        cluster.wait_ready()
        cluster.generate(prompt, 2)
        wait_for(lambda: (dump := dump_of(killed.pid)) and dump["ended"])
        killed.popen.kill()
        killed.popen.wait()
        assert "killed" in dump_of(killed.pid)["error"]

        drained = cluster.add_worker(tiny_model, "null", *flags)
        wait_for(lambda: dump_of(drained.pid), 240)
        drained.popen.terminate()
        assert drained.popen.wait(60) == 0
        assert dump_of(drained.pid) is None
