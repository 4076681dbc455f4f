"""Adapters through real routers and workers, against PEFT."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from pdserve import LLM
from tests.adapters.peft_adapters import TOLERANCE, logprob_error, make_adapter, peft_reference
from tests.adapters.test_models import edited
from tests.cache.test_cluster import PATIENT, in_folder, wait_until_stored
from tests.conftest import SMALL_PAGES
from tests.e2e.faults.rig import Rig
from tests.registry.etcd_server import Etcd
from tests.support.cluster import Cluster, generate_body, wait_for
from tests.support.models import TINY_TOKENS, make_model, random_prompt

ADMIN, ANA, BOB = "admin", "ana-0123456789abcdef", "bob-0123456789abcdef"
TENANTS = f"""version: 1
tenants: [{{name: ana, keys: [{ANA}], models: [sql]}}, {{name: bob, keys: [{BOB}], models: [base]}}]
"""
USER = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def paths(tiny_model, tmp_path_factory):
    ranks = {"sql": 4, "poems": 20, "late": 8}
    return {
        name: make_adapter(tiny_model, tmp_path_factory.mktemp(name), seed=rank, r=rank, lora_alpha=2 * rank)
        for name, rank in ranks.items()
    }


@pytest.fixture(scope="module")
def references(tiny_model, paths):
    return {name: peft_reference(tiny_model, paths.get(name)) for name in (None, *paths)}


@pytest.fixture(scope="module")
def served(tiny_model, paths, tmp_path_factory):
    (tenants := tmp_path_factory.mktemp("tenants") / "tenants.yaml").write_text(TENANTS)
    flags = ["--lora-paths", f"sql={paths['sql']}", f"poems={paths['poems']}", "--max-loras-per-batch", 2]
    flags += ["--served-model-name", "base", "--admin-api-key", ADMIN, "--tenants-file", tenants]
    with Cluster() as cluster:
        cluster.headers = {"Authorization": f"Bearer {ADMIN}"}
        cluster.run("up", tiny_model, "--port", cluster.port, "--device", "cpu", *SMALL_PAGES, *flags)
        cluster.wait_ready()
        yield cluster


@contextmanager
def key(cluster, secret):
    before, cluster.headers = cluster.headers, {"Authorization": f"Bearer {secret}"}
    try:
        yield
    finally:
        cluster.headers = before


def body_of(prompt, count=6, **fields):
    return generate_body(prompt, count) | {"return_logprob": True} | fields


def error_of(reference, prompt, reply):
    values = [value for value, _, _ in reply["meta_info"]["output_token_logprobs"]]
    return logprob_error(reference, prompt + reply["output_ids"], values)


def check(cluster, reference, prompt, **fields):
    """Returns the cached tokens."""
    status, reply = cluster.call("/generate", body_of(prompt, **fields))
    assert status == 200 and error_of(reference, prompt, reply) < TOLERANCE, reply
    return reply["meta_info"]["cached_tokens"]


def load(cluster, name, path, **fields):
    return cluster.call("/load_lora_adapter", {"lora_name": name, "lora_path": str(path)} | fields)


def unload(cluster, name):
    return cluster.call("/unload_lora_adapter", {"lora_name": name})[0]


def listed(cluster):
    return {each["id"]: each.get("parent") for each in cluster.call("/v1/models")[1]["data"]}


def test_each_equals_peft_through_the_split_and_has_its_own_cache(served, references):
    prompt, names = random_prompt("split", 70), ["sql", None, "poems"]
    replies = served.call("/generate", body_of([prompt] * 3, lora_path=names))[1]
    for name, reply in zip(names, replies, strict=True):
        assert error_of(references[name], prompt, reply) < TOLERANCE
        assert reply["meta_info"]["cached_tokens"] == 0
    for fields in ({"model": "sql"}, {"model": "base:sql"}, {"model": "sql", "lora_path": "sql"}):
        assert check(served, references["sql"], prompt, **fields) == 64
    assert check(served, references["sql"], prompt, model="sql@default", cache_salt="s") == 0
    wait_for(lambda: served.counter("decode", "kv_bytes_received"))
    assert served.counter("decode", "prompt_tokens_computed") == 0


@pytest.mark.parametrize(
    ("path", "body", "text"),
    [
        ("/v1/completions", {"prompt": "Hello", "max_tokens": 8}, lambda r: r["choices"][0]["text"]),
        ("/v1/chat/completions", {"messages": USER, "max_tokens": 8}, lambda r: r["choices"][0]["message"]),
        ("/v1/messages", {"messages": USER, "max_tokens": 8}, lambda r: r["content"]),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 16}, lambda r: r["output"][0]["content"]),
    ],
)
def test_every_protocol_takes_an_adapter(served, path, body, text):
    asked = ({"model": "sql"}, {"model": "base", "lora_path": "sql"}, {"model": "base"})
    by_model, by_field, plain = (served.call(path, body | each | {"temperature": 0})[1] for each in asked)
    assert text(by_model) == text(by_field) != text(plain)
    assert [each["model"] for each in (by_model, by_field, plain)] == ["sql", "sql", "base"]
    for unknown in ({"model": "sqll"}, {"model": "base", "lora_path": "sqll"}, {"model": "other:sql"}):
        assert served.call(path, body | unknown)[0] == 404


def test_load_replace_and_unload(served, paths, references, tmp_path):
    prompt, folder = random_prompt("loading", 40), shutil.copytree(paths["late"], tmp_path / "a")
    assert load(served, "new", folder)[1]["loaded_adapters"]["new"] == str(folder)
    assert listed(served) == {"base": None, "sql": "base", "poems": "base", "new": "base"}
    assert check(served, references["late"], prompt, model="new") == 0
    with ThreadPoolExecutor(9) as clients:  # more adapters than places
        names = {"new": "late", "sql": "sql", "poems": "poems"}
        list(
            clients.map(lambda name: check(served, references[names[name]], prompt, model=name), [*names] * 3)
        )
    assert load(served, "new", folder)[0] == 200
    shutil.copytree(paths["poems"], folder, dirs_exist_ok=True)
    assert load(served, "new", folder)[0] == 409
    assert load(served, "new", folder, load_inplace=True)[0] == 200
    # The same contents share pages under any name.
    assert check(served, references["poems"], prompt, model="new") == 32
    assert (unload(served, "new"), unload(served, "new")) == (200, 404)
    assert served.call("/generate", body_of(prompt, model="new"))[0] == 404 and "new" not in listed(served)


def test_a_wrong_load_changes_nothing(served, paths, tmp_path):
    status, reply = served.call("/generate", body_of([5], lora_path="absent"))
    assert status == 404 and "adapter 'absent' is" in reply["error"]["message"]
    dora = edited(paths["sql"], tmp_path / "dora", {"use_dora": True})
    for name, path, status, cause in [
        ("a", dora, 400, "DoRA"),
        ("a", tmp_path / "absent", 400, "does not exist"),
        ("a:b", paths["sql"], 400, "colon"),
        ("base", paths["sql"], 409, "another model's"),
    ]:
        answer = load(served, name, path)
        assert answer[0] == status and cause in answer[1]["error"]["message"], answer
    assert set(listed(served)) == {"base", "sql", "poems"}


def test_a_tenants_models_name_its_adapters(served, paths):
    def statuses(*asked):
        return [served.call("/generate", body_of([[5, 6]] * 2, 1, **each))[0] for each in asked]

    with key(served, ANA):
        assert list(listed(served)) == ["sql"] and served.call("/model_info")[0] == 200
        assert statuses({"model": "sql"}, {"model": "base", "lora_path": "sql"}) == [200, 200]
        assert statuses({"model": "base"}, {"model": "poems"}, {"lora_path": ["sql", None]}) == [403] * 3
        assert statuses({"lora_path": ["sql", "poems"]}) == [404]
        assert {load(served, "a", paths["sql"])[0], unload(served, "sql")} <= {401, 403}
        assert served.call("/lora_adapters")[0] in (401, 403)
    with key(served, BOB):
        assert list(listed(served)) == ["base"]
        assert statuses({}, {"lora_path": "sql"}, {"model": "base:sql"}) == [200, 403, 403]
        assert statuses({"lora_path": [None, "sql"]}) != [200]


def test_offline(tiny_model, paths, references):
    llm = LLM(tiny_model, device="cpu", lora_paths={"sql": paths["sql"]}, max_total_tokens=512)
    llm.load_lora_adapter("late", paths["late"])
    prompt, names = random_prompt("offline", 30), ["late", None, "sql"]
    outputs = llm.generate([prompt] * 3, [{"lora_path": name} for name in names], max_tokens=4, logprobs=0)
    for name, out in zip(names, outputs, strict=True):
        values = [each.value for each in out.logprobs]
        assert logprob_error(references[name], prompt + out.token_ids, values) < TOLERANCE
    plain, adapted = llm.chat([USER] * 2, [{}, {"lora_path": "sql"}], max_tokens=8, temperature=0)
    assert plain.token_ids != adapted.token_ids
    llm.unload_lora_adapter("late")
    with pytest.raises(ValueError, match="not the name of a loaded adapter"):
        llm.generate(prompt, lora_path="late")


@pytest.mark.slow
def test_stored_kv_is_used_only_by_its_own_adapter_and_weights(tiny_model, paths, references, tmp_path):
    newer = make_model(tmp_path / "newer", seed=1, tokenizer=True, vocab_size=TINY_TOKENS)
    prompt, stored = random_prompt("rl", 200), 192
    flags = ["--lora-paths", f"sql={paths['sql']}", "--enable-memory-saver", *in_folder(tmp_path / "store")]
    flags += ["--prefill-pp-size", 2, "--decode-tp-size", 2, *SMALL_PAGES, *PATIENT]
    with Cluster.up(tiny_model, *flags) as cluster:

        def update(path, version):
            body = {"model_path": str(path), "weight_version": version}
            assert cluster.call("/update_weights_from_disk", body)[0] == 200

        assert check(cluster, references["sql"], prompt, model="sql") == 0
        wait_until_stored(cluster)
        assert cluster.call("/release_memory_occupation", {})[0] == 200
        assert load(cluster, "late", paths["late"])[0] == 200
        assert cluster.call("/resume_memory_occupation", {})[0] == 200
        assert check(cluster, references[None], prompt) == 0
        assert check(cluster, references["late"], prompt, model="late") == 0
        update(newer, "v2")
        for name in ("sql", "late"):
            assert check(cluster, peft_reference(newer, paths[name]), prompt, model=f"{name}@v2") == 0
        assert cluster.call("/generate", body_of(prompt, model="sql@default"))[0] == 404
        update(tiny_model, "v3")
        assert check(cluster, references["sql"], prompt, model="sql") == stored
        assert load(cluster, "sql", paths["poems"], load_inplace=True)[0] == 200
        assert check(cluster, references["poems"], prompt, model="sql") == 0


@pytest.mark.slow
def test_two_routers_a_later_worker_and_a_failover(tiny_model, paths, references):
    """The request's adapter is unloaded before its worker is killed, and a new worker takes over."""
    prompt, count = random_prompt("failover", 50), 150
    with (
        Etcd() as etcd,
        Rig(tiny_model, None, "--registry", etcd.url, "--enable-lora") as rig,
        Cluster() as other,
    ):
        rig.add_router("--registry", etcd.url)
        other.add_router("--registry", etcd.url, "--router-processes", 2)
        rig.worker("prefill", "--tp-size", 2)
        first = rig.worker("decode")
        for router in rig, other:
            router.wait_ready(workers=2)
        assert rig.call("/generate", body_of(prompt, model="any name"))[0] == 200
        for name in ("sql", "late"):
            assert load(rig, name, paths[name])[0] == 200
            for _ in range(4):  # at once, in whichever process
                check(other, references[name], prompt, model=name)
        first.pace(0.1)
        with rig.open("/generate", body_of(prompt, count, model="late", stream=True)) as response:
            events = (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
            next(event for event in events if len(event["output_ids"]) > 3)
            first.pace(0.5)  # so that the reply outlasts the start of another worker
            assert unload(other, "late") == 200
            assert rig.call("/generate", body_of(prompt, model="late"))[0] == 404
            later = rig.worker("decode")
            wait_for(lambda: later.log.count("it now holds the adapter") == 2, 60, lambda: rig.logs)
            first.kill()
            *_, reply = events
        assert len(reply["output_ids"]) == count and error_of(references["late"], prompt, reply) < TOLERANCE
        wait_for(lambda: "leaves" in rig.processes[0].log)
        rig.heal()
        check(rig, references["sql"], prompt, model="sql")

        def holders():
            return [(row["name"], len(row["workers"])) for row in rig.call("/lora_adapters")[1]]

        wait_for(lambda: holders() == [("sql", 2)], what=holders)
        wait_for(lambda: rig.about(later)["counters"]["kv_bytes_received"])
