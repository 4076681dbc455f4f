"""Pausing, updating and releasing through real routers and workers, against Transformers."""

import json
import shutil
import signal
import threading
from collections import Counter
from concurrent.futures import Future
from functools import partial

import pytest

from tests.e2e.faults.rig import Rig, prompts_of
from tests.external.sglang.test_standalone import Pair, in_room, really_split, start_worker
from tests.registry.etcd_server import Etcd
from tests.support.cluster import Cluster, Process, free_port, generate_body, wait_for
from tests.support.models import Reference, make_model

TOKENS = 12
PROMPTS = prompts_of("updates", 3, 40, 90)
ROUTES = [
    *("/update_weights_from_disk", "/update_weights_from_distributed", "/update_weights_from_tensor"),
    *("/init_weights_update_group", "/destroy_weights_update_group", "/update_weight_version"),
    *("/pause_generation", "/continue_generation", "/release_memory_occupation", "/resume_memory_occupation"),
]
TENSOR = {"names": ["a"], "dtypes": ["float32"], "shapes": [[1]]}
ON_GPU = ("--device", "cuda", "--dtype", "float32", "--max-total-tokens", 1024, "--max-running-requests", 4)
GROUP = {"master_address": "127.0.0.1", "master_port": 9, "rank_offset": 1}


class Checkpoints:
    def __init__(self, root, kind="Llama", **sizes):
        self.folders = {f"v{n}": make_model(root / str(n), kind, seed=n, **sizes) for n in (1, 2, 3)}
        self._references = {name: Reference(folder) for name, folder in self.folders.items()}

    def update(self, router, version, **fields):
        body = {"model_path": self.folders[version], "weight_version": version, **fields}
        status, reply = router.call("/update_weights_from_disk", body)
        assert status == 200 and reply["success"] is True and reply["weight_version"] == version, reply
        return reply

    def is_right(self, version, prompt, ids):
        return self._references[version].choices(list(prompt), list(ids)) == list(ids)

    def check(self, router, version, prompt=PROMPTS[0]):
        """By log-probabilities, which any page from other weights would change."""
        status, reply = router.call("/generate", generate_body(prompt, TOKENS) | {"return_logprob": True})
        assert status == 200 and reply["meta_info"]["weight_version"] == version, reply
        ids, scores = reply["output_ids"], [each[0] for each in reply["meta_info"]["output_token_logprobs"]]
        logits = self._references[version].logits(prompt + ids[:-1])[len(prompt) - 1 :]
        assert scores == pytest.approx(logits.log_softmax(-1)[range(TOKENS), ids].tolist(), abs=2e-3)
        return reply["meta_info"]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return Checkpoints(tmp_path_factory.mktemp("weights"))


def rig_for(weights, *flags):
    return Rig(weights.folders["v1"], None, "--skip-tokenizer-init", "--weight-version", "v1", *flags)


@pytest.fixture(scope="module")
def served(weights):
    """No request may need a second attempt."""
    with rig_for(weights, "--enable-memory-saver", "--enable-hierarchical-cache") as rig:
        rig.pools = rig.start(
            "prefill", "decode", router_flags=("--admin-api-key", "admin", "--max-retries", 0)
        )
        yield rig
        assert "Traceback" not in rig.logs


@pytest.fixture
def rig(served, weights):
    served.headers["Authorization"] = "Bearer admin"
    served.pools[1].pace(0)
    weights.update(served, "v1")
    return served


def ok(router, path, body=None):
    status, reply = router.call(path, body or {})
    assert status == 200, reply


def begin(rig, count=60):
    """A reply that is under way on the decode worker, and is slow enough to remain so for seconds."""
    rig.pools[1].pace(0.15)
    reply = rig.submit(rig.call, "/generate", generate_body(PROMPTS[1], count))
    wait_for(lambda: rig.about(rig.pools[1])["running"])
    return reply


def test_every_route_needs_the_admin_key(served):
    served.headers.clear()
    assert {served.call(path, {})[0] for path in ROUTES} == {401}


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/update_weights_from_disk", {}, "model_path"),
        ("/update_weights_from_disk", {"model_path": "/no/such/folder"}, "/no/such/folder"),
        ("/update_weights_from_disk", {"model_path": "8b"}, "another model"),
        ("/update_weights_from_disk", {"model_path": "a", "load_format": "pt"}, "load_format"),
        ("/update_weights_from_disk", {"model_path": "a", "weight_version": "a\r\nb"}, "64 letters"),
        ("/update_weight_version", {"new_version": ""}, "`new_version` takes"),
        ("/update_weights_from_tensor", {"serialized_named_tensors": ["gASV"]}, "pickle"),
        ("/update_weights_from_distributed", TENSOR, "/init_weights_update_group"),
        ("/update_weights_from_distributed", TENSOR | {"shapes": []}, "equally long"),
        ("/init_weights_update_group", GROUP | {"world_size": 2}, "at least 3"),
        ("/init_weights_update_group", GROUP | {"world_size": 3}, "gloo"),
        ("/pause_generation", {"mode": "later"}, "mode"),
        ("/release_memory_occupation", {"tags": ["all"]}, "tags"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(rig, weights, path, body, named):
    status, reply = rig.call(path, body)
    assert status == 400 and named in reply["error"]["message"] and not reply.get("success")
    weights.check(rig, "v1")


def test_no_cache_serves_kv_of_the_old_weights_and_replies_name_the_new(rig, weights):
    weights.check(rig, "v1")
    assert weights.check(rig, "v1")["cached_tokens"]
    weights.update(rig, "v2", flush_cache=False)
    assert not weights.check(rig, "v2")["cached_tokens"]
    assert weights.check(rig, "v2")["cached_tokens"]
    info = rig.call("/model_info")[1]
    assert (info["weight_version"], info["model_path"]) == ("v2", weights.folders["v2"])
    assert [each["weight_version"] for each in rig.workers()] == ["v2", "v2"]
    name = info["served_model_name"]
    statuses = [rig.call("/generate", generate_body([5], 1) | {"model": f"{name}@v{n}"})[0] for n in (1, 2)]
    assert statuses == [404, 200]
    assert rig.call("/update_weight_version", {"new_version": 7})[1]["new_version"] == "7"
    assert rig.call("/get_weight_version")[1] == {"weight_version": "7", "ranks": 2}


def test_an_update_lets_replies_finish_or_aborts_them(rig, weights):
    running = begin(rig, 40)
    rig.pools[1].pace(0.02)
    weights.update(rig, "v2")
    reply = running.result()[1]
    assert reply["meta_info"]["weight_version"] == "v1" and weights.is_right(
        "v1", PROMPTS[1], reply["output_ids"]
    )
    running = begin(rig)
    weights.update(rig, "v3", abort_all_requests=True)
    reply = running.result()[1]
    assert reply["meta_info"]["finish_reason"]["type"] == "abort"
    assert weights.is_right("v2", PROMPTS[1], reply["output_ids"])
    running = begin(rig)
    ok(rig, "/pause_generation")
    assert running.result()[1]["meta_info"]["finish_reason"]["type"] == "abort"
    ok(rig, "/continue_generation")


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_paused_reply_goes_on_with_the_new_weights_and_none_of_the_old_kv(rig, weights, mode):
    running = begin(rig)
    ok(rig, "/pause_generation", {"mode": mode})
    assert rig.about(rig.pools[1])["running"] == (mode == "in_place")
    body = {"prompt": PROMPTS[0], "max_tokens": 4, "temperature": 0}
    waiting = rig.submit(rig.open, "/v1/completions", body)
    wait_for(lambda: rig.call("/traffic")[1][0]["versions"]["v1"]["requests"] == 2)
    assert weights.update(rig, "v2")["num_paused_requests"] == 2
    assert not (running.done() or waiting.done())
    rig.pools[1].pace(0)
    ok(rig, "/continue_generation")
    reply, prompt = running.result()[1], PROMPTS[1]
    ids = reply["output_ids"]
    old = next(n for n in range(1, 60) if not weights.is_right("v1", prompt, ids[: n + 1]))
    assert len(ids) == 60 and weights.is_right("v2", prompt + ids[:old], ids[old:])
    assert reply["meta_info"]["weight_version"] == "v2"
    with waiting.result() as response:
        assert (
            response.headers["x-pdserve-weight-version"] == json.load(response)["system_fingerprint"] == "v2"
        )


def test_requests_wait_while_memory_is_released_and_are_handed_off_after(rig, weights):
    running = begin(rig, 40)
    ok(rig, "/release_memory_occupation")
    assert (
        "resume_memory_occupation" in rig.call("/update_weights_from_disk", {"model_path": "x"})[1]["message"]
    )
    rig.pools[1].pace(0)
    ok(rig, "/resume_memory_occupation")
    assert weights.is_right("v1", PROMPTS[1], running.result()[1]["output_ids"])

    ok(rig, "/release_memory_occupation", {"tags": ["kv_cache", "weights"]})
    waiting, received = rig.submit(weights.check, rig, "v2"), rig.counter("decode", "kv_bytes_received")
    ok(rig, "/resume_memory_occupation", {"tags": ["weights"]})
    weights.update(rig, "v2")
    assert not waiting.done()
    ok(rig, "/resume_memory_occupation", {"tags": ["kv_cache"]})
    waiting.result()
    wait_for(lambda: rig.counter("decode", "kv_bytes_received") > received)


@pytest.mark.parametrize(
    ("hold", "undo"),
    [
        ("/pause_generation", "/continue_generation"),
        ("/release_memory_occupation", "/resume_memory_occupation"),
    ],
)
def test_status_names_the_call_that_requests_wait_for(rig, hold, undo):
    ok(rig, hold)
    try:
        status = Process("status", "--url", rig.url, "--admin-api-key", "admin")
        assert status.popen.wait(60) == 0 and undo in status.log
    finally:
        ok(rig, undo)
    wait_for(lambda: not rig.call("/status")[1]["notices"])


def test_a_resume_says_that_the_weights_are_empty_if_their_files_are_gone(rig, weights, tmp_path):
    folder = shutil.copytree(weights.folders["v2"], tmp_path / "step")
    ok(rig, "/update_weights_from_disk", {"model_path": str(folder)})
    ok(rig, "/release_memory_occupation")
    assert rig.call("/resume_memory_occupation", {}) == (200, {"status": "ok"})
    shutil.rmtree(folder)
    ok(rig, "/release_memory_occupation")
    status, reply = rig.call("/resume_memory_occupation", {})
    assert status == 200 and "incomplete" in reply["message"]
    weights.update(rig, "v3")
    weights.check(rig, "v3")


def train(rig, *rounds, backend="gloo", env=None):
    arguments = rig.url, free_port(), backend, json.dumps(rounds)
    trainer = Process(*arguments, module="tests.updates.trainer", env=env)
    try:
        return trainer.popen.wait(120), trainer.log
    finally:
        trainer.stop()


@pytest.mark.slow
def test_a_refused_bucket_keeps_the_rest_of_its_update_from_serving(weights):
    whole = {"folder": weights.folders["v2"], "version": "v2"}
    with rig_for(weights) as rig:
        prefill, _ = rig.start("prefill", "decode")
        status, log = train(rig, whole | {"prefix": "module.", "only": 6, "continues": 409})
        assert status == 0, log
        status, reply = rig.call("/generate", generate_body([5], 1))
        assert status == 503 and "None" not in reply["error"]["message"]
        assert "was refused: send that bucket again" in rig.about(prefill)["problem"]
        status, log = train(rig, whole)
        assert status == 0, log
        rig.heal()
        weights.check(rig, "v2")


@pytest.mark.slow
def test_a_trainer_broadcasts_to_pools_of_unequal_sizes(weights):
    def round_of(version, **fields):
        return {"folder": weights.folders[version], "version": version, **fields}

    with rig_for(weights, "--load-format", "dummy") as rig:
        rig.start("decode", flags=("--tp-size", 2), router_flags=("--router-processes", 2))
        rig.worker("prefill", "--pp-size", 2)
        rig.heal()
        rounds = round_of("v1"), round_of("v3", prefix="module."), round_of("v2", format="flattened_bucket")
        status, log = train(rig, *rounds)
        assert status == 0 and "v3 400 The weights are unchanged: the model has no tensor 'module." in log, (
            log
        )
        assert "v1 400" not in log and "v2 400" not in log
        for prompt in PROMPTS * 2:
            weights.check(rig, "v2", prompt)

        # Only a checkpoint could bring this worker up to date.
        late = rig.worker("decode")

        def entry_with_a_problem():
            entry = rig.about(late)
            return "lacks the weights of v2" in (entry.get("problem") or "") and entry

        entry = rig.wait_everywhere(entry_with_a_problem, 60)
        assert (entry["state"], entry["weight_version"]) == ("outdated", None)
        for prompt in PROMPTS:
            weights.check(rig, "v2", prompt)

        assert train(rig, round_of("v3", dies=True))[0] == 3
        rig.wait_everywhere(lambda: rig.call("/continue_generation", {})[0] == 409)
        assert rig.call("/generate", generate_body([5], 1))[0] == 503
        wait_for(lambda: (rig.call("/health?repairable=true")[1] or {}).get("status") == "repairable")
        assert train(rig, round_of("v3"))[0] == 0
        rig.heal()
        weights.check(rig, "v3")
        assert "Traceback" not in rig.logs


@pytest.mark.slow
def test_two_routers_on_etcd_agree_and_workers_that_missed_an_update_catch_up(weights):
    seen, stop = Counter(), threading.Event()

    def client(router, prompt):
        while not stop.is_set():
            status, reply = router.call("/generate", generate_body(prompt, TOKENS))
            assert status == 200, reply
            seen[reply["meta_info"]["weight_version"], tuple(prompt), tuple(reply["output_ids"])] += 1

    def states(router):
        return [(each["state"], each["weight_version"]) for each in router.call("/workers")[1] or ()]

    def is_passed_over(router, worker):
        return all(each["state"] != "ready" for each in router.workers() if each["pid"] == worker.pid)

    with (
        Etcd() as etcd,
        rig_for(weights, "--registry", etcd.url) as rig,
        Cluster() as other,
        Cluster() as third,
    ):
        for router in rig, other:
            router.add_router("--registry", etcd.url, "--worker-timeout", 4)
        *_, away = (rig.worker(mode) for mode in ("prefill", "decode", "decode"))
        for router in rig, other:
            router.wait_ready(workers=3)
        clients = [rig.submit(client, router, prompt) for router in (rig, other) for prompt in PROMPTS]
        try:
            for router, version in (rig, "v2"), (other, "v3"), (rig, "v1"):
                before = seen.total()
                wait_for(lambda before=before: seen.total() > before + 6 or any(c.done() for c in clients))
                weights.update(router, version)
                weights.check(other if router is rig else rig, version)
        finally:
            stop.set()
        for each in clients:
            each.result()
        assert {version for version, _, _ in seen} >= {"v1", "v2", "v3"}
        assert all(weights.is_right(*each) for each in seen)

        away.freeze()
        old, new = (
            rig.worker("prefill"),
            rig.worker("decode", "--model-path", weights.folders["v3"], "--weight-version", "v3"),
        )
        old.freeze()
        new.freeze()
        for router in rig, other:
            wait_for(partial(is_passed_over, router, away))
        ok(rig, "/pause_generation")
        weights.update(rig, "v3")
        ok(other, "/continue_generation")
        for each in away, old, new:
            each.wake()
        for prompt in PROMPTS * 2:
            weights.check(rig, "v3", prompt)
        wait_for(lambda: states(rig) == states(other) == [("ready", "v3")] * 5, 60, lambda: states(rig))
        assert "catching up" in away.log and "catching up" in old.log and "catching up" not in new.log
        third.add_router("--registry", etcd.url)
        wait_for(lambda: len(third.call("/traffic")[1] or ()) == 1 and states(third) == states(rig), 60)
        wait_for(
            lambda: len(third.call("/traffic")[1][0]["versions"]) == 1 and third.call("/health")[0] == 200
        )
        weights.update(third, "v2")
        for router in rig, other, third:
            weights.check(router, "v2")


@pytest.mark.slow
def test_a_worker_and_a_router_may_restart_while_memory_is_released(weights):
    with rig_for(weights, "--enable-memory-saver") as rig:
        _, decode = rig.start("prefill", "decode")
        ok(rig, "/release_memory_occupation")
        decode.send_signal(signal.SIGTERM)
        assert decode.wait() == 0, decode.log
        late = rig.worker("decode")
        wait_for(lambda: rig.about(late).get("state") == "ready", 60)
        rig.router.kill()
        rig.restart(rig.router)
        wait_for(lambda: rig.call("/health")[0] == 200 and len(rig.workers()) == 2, 60, lambda: rig.logs)
        waiting = rig.submit(weights.check, rig, "v2")
        ok(rig, "/resume_memory_occupation", {"tags": ["weights"]})
        weights.update(rig, "v2")
        ok(rig, "/resume_memory_occupation", {"tags": ["kv_cache"]})
        waiting.result()
        assert "Traceback" not in rig.logs


@pytest.mark.slow
def test_attention_sets_whose_experts_have_moved(tmp_path):
    weights = Checkpoints(
        tmp_path, "Qwen3Moe", num_experts=8, num_experts_per_tok=3, moe_intermediate_size=32
    )
    sets = ("--tp-size", 2, "--attn-dp-size", 2, "--ep-size", 2, "--enable-two-batch-overlap")
    balancing = ("--enable-eplb", "--ep-num-redundant-experts", 2, "--eplb-rebalance-num-iterations", 4)
    with rig_for(weights, "--enable-memory-saver") as rig:
        rig.add_router()
        _, decode = rig.worker("prefill"), rig.worker("decode", *sets, *balancing)
        rig.wait_ready(workers=3)
        wait_for(lambda: rig.generate_all(PROMPTS * 2, 30) and "moved" in decode.log, 60)
        assert train(rig, {"folder": weights.folders["v2"], "version": "v2"})[0] == 0
        list(map(Future.result, [rig.submit(weights.check, rig, "v2", each) for each in PROMPTS * 2]))
        weights.update(rig, "v3")
        ok(rig, "/release_memory_occupation")
        ok(rig, "/resume_memory_occupation")
        list(map(Future.result, [rig.submit(weights.check, rig, "v3", each) for each in PROMPTS * 2]))
        assert [each["state"] for each in rig.workers()] == ["ready"] * 3 and "Traceback" not in rig.logs


@pytest.mark.slow
def test_workers_that_are_updated_one_by_one_exchange_no_kv_meanwhile(weights):
    """As behind SGLang's router, where a trainer calls each worker. Their link is verified before."""

    def ask(room, version):
        body = in_room(pair, room, PROMPTS[1], TOKENS)
        ok(prefill, "/generate", body)
        assert weights.is_right(version, PROMPTS[1], decode.call("/generate", body)[1]["output_ids"])

    with Cluster() as prefill, Cluster() as decode:
        pair, usual = Pair(prefill, decode, free_port()), ("--skip-tokenizer-init", "--disable-radix-cache")
        port = ("--disaggregation-bootstrap-port", pair.bootstrap_port)
        start_worker(prefill, weights.folders["v1"], "prefill", *usual, *port)
        start_worker(decode, weights.folders["v1"], "decode", *usual)
        prefill.wait_ready()
        decode.wait_ready()
        with really_split(pair):
            ask(1, "v1")
        weights.update(decode, "v2")
        ask(2, "v2")
        wait_for(lambda: "KV from other weights" in decode.logs)
        weights.update(prefill, "v2")
        with really_split(pair):
            ask(3, "v2")


@pytest.mark.gpu
def test_on_a_gpu_hand_offs_use_the_local_transport_again_after_a_release(tmp_path):
    weights = Checkpoints(tmp_path, hidden_size=256, intermediate_size=512, head_dim=64)
    with rig_for(weights, *ON_GPU, "--enable-weights-cpu-backup") as rig:
        prefill, _ = rig.start("prefill", "decode")
        for version in "v2", "v3":
            weights.update(rig, version)
            ok(rig, "/release_memory_occupation")
            ok(rig, "/resume_memory_occupation")
            received = rig.counter("decode", "kv_bytes_received")
            reply = rig.generate(PROMPTS[1], 2)
            assert weights.is_right(version, PROMPTS[1], reply)
            wait_for(lambda received=received: rig.counter("decode", "kv_bytes_received") > received)
        assert [link["transport"] for link in rig.about(prefill)["links"].values()] == ["local"]


@pytest.mark.gpu
def test_a_trainer_broadcasts_with_nccl(tmp_path):
    """NCCL refuses two ranks on one GPU of a host, so each process claims a host of its own."""

    def host(name):
        return {"NCCL_HOSTID": name, "NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo"}

    weights = Checkpoints(tmp_path, hidden_size=256, intermediate_size=512, head_dim=64)
    with rig_for(weights, *ON_GPU) as rig:
        rig.add_router()
        for mode in "prefill", "decode":
            rig.worker(mode, env=host(mode))
        rig.wait_ready(workers=2)
        rounds = [{"folder": weights.folders[version], "version": version} for version in ("v2", "v3")]
        rounds[1]["format"] = "flattened_bucket"
        status, log = train(rig, *rounds, backend="nccl", env=host("trainer"))
        assert status == 0 and " 400 " not in log, log + rig.logs
        assert weights.is_right("v3", PROMPTS[1], rig.generate(PROMPTS[1], TOKENS))
