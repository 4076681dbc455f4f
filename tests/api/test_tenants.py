"""Tenants' keys, what each may do, and the scope of its cached pages."""

import errno
from pathlib import Path

import pytest

from pdserve.api.http import tenants_file
from pdserve.api.http.tenants_file import read_tenants
from pdserve.common.errors import UsageError
from tests.api.scripted import make_card, serve
from tests.conftest import SMALL_PAGES
from tests.support.cluster import Cluster, generate_body, wait_for
from tests.support.models import random_prompt

ANA, BOB, ADMIN = "ana-0123456789abcdef", "0001112223334445", "admin"
FILE = f"""\
version: 1
tenants:
  - name: ana
    keys: [{ANA}]
    max_priority: 5
    share: 2.5
  - name: bob  # a batch job
    keys: {BOB}
    max_priority: -1
    max_concurrency: 1
"""


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "tenants.yaml").write_text(FILE)
    return path


@pytest.fixture
def keyed(small_tokenizer, path, monkeypatch):
    monkeypatch.setattr(tenants_file, "CHECK_SECONDS", 0)
    with serve(small_tokenizer, make_card(small_tokenizer), tenants_file=str(path)) as api:
        api.say("hello")
        yield api


def complete(api, key, **body):
    return api.post("/v1/completions", bearer(key), prompt="a", **body)


@pytest.mark.parametrize(
    "data",
    [
        FILE.encode("utf-16"),
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.replace("max_", "max-").encode(),
    ],
)
def test_the_file_reads_the_same_however_it_was_saved(path, data):
    plain = read_tenants(str(path))
    path.write_bytes(data)
    assert read_tenants(str(path)) == plain
    assert sorted((each.name, each.share) for each in plain.values()) == [("ana", 2.5), ("bob", 1)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (FILE, "", "is not a file of tenants"),
        ("version: 1", "version: 2", "is not of version 1"),
        ("name: bob", "name: ana", "the tenant ana twice"),
        ("- name: bob", "  name: bob", "line 3 has a setting twice"),
        (BOB, ANA, "gives ana and bob the same key"),
        (BOB, "short", "line 7: `keys` must list keys of 16"),
        ("share: 2.5", "share: 0", r"line 3 has a bad tenant .*share"),
        ("share: 2.5", f"{BOB}: x", "line 3 has an unknown setting"),
        ("name: ana", "name: a/b", "bad tenant: give it a `name` of up to 64 ASCII"),
        (f"[{ANA}]", f"[{ANA}", "is not valid YAML"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause_and_without_its_keys(path, old, new, message):
    path.write_text(FILE.replace(old, new))
    with pytest.raises(UsageError, match=message) as caught:
        read_tenants(str(path))
    assert ANA not in str(caught.value) and BOB not in str(caught.value)


def test_a_changed_file_counts_at_once_and_a_broken_one_changes_nothing(keyed, path, caplog):
    assert [complete(keyed, key).status_code for key in (ANA, BOB, "none")] == [200, 200, 401]
    path.write_text(FILE[:40])
    assert complete(keyed, BOB).status_code == 200
    assert "the tenants stay as they were" in caplog.text
    path.write_text(FILE.replace(BOB, BOB[::-1]))
    assert [complete(keyed, key).status_code for key in (ANA, BOB, BOB[::-1])] == [200, 401, 200]
    path.write_text("version: 1\ntenants:\n# - name: ana\n")
    assert complete(keyed, ANA).status_code == 401


def test_a_link_that_is_pointed_at_a_new_file_counts_as_a_change(keyed, path):
    """That is how Kubernetes updates a mounted Secret."""
    for number, key in enumerate((BOB[::-1], BOB)):
        (target := path.with_name(f"{number}.yaml")).write_text(FILE.replace(BOB, key))
        (link := path.with_name("link")).symlink_to(target)
        link.rename(path)
        assert [complete(keyed, each).status_code for each in (key, key[::-1])] == [200, 401]


def test_a_change_is_not_missed_because_the_file_could_not_be_opened_once(keyed, path, monkeypatch):
    def exhausted(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    path.write_text(FILE.replace(BOB, BOB[::-1]))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", exhausted)
        assert complete(keyed, BOB).status_code == 200
    assert complete(keyed, BOB).status_code == 401


@pytest.mark.parametrize(("written", "models"), [("a, b", ("a", "b")), ("[a]", ("a",)), ("", ())])
def test_a_tenant_has_only_the_models_that_are_listed(path, written, models):
    path.write_text(FILE.replace("share: 2.5", f"models: {written}"))
    assert {each.name: each.models for each in read_tenants(str(path)).values()} == {
        "ana": models,
        "bob": None,
    }


def test_a_tenant_has_a_highest_priority(keyed):
    statuses = [
        complete(keyed, key, priority=n).status_code for key, n in [(ANA, 5), (ANA, 6), (BOB, 0), (BOB, None)]
    ]
    assert statuses == [200, 403, 403, 200]
    assert [job.sampling.priority for job in keyed.backend.jobs] == [5, -1]


def test_a_stored_response_exists_only_for_its_tenant(keyed):
    made = keyed.post("/v1/responses", bearer(ANA), input="a").json()
    path, reference = (
        f"/v1/responses/{made['id']}",
        [{"type": "item_reference", "id": made["output"][0]["id"]}],
    )
    for key, status in (BOB, 404), (ANA, 200):
        replies = [
            keyed.post("/v1/responses", bearer(key), input="b", previous_response_id=made["id"]),
            keyed.post("/v1/responses", bearer(key), input=reference),
            keyed.http.get(f"{path}/input_items", headers=bearer(key)),
            keyed.http.get(path, headers=bearer(key)),
            keyed.http.delete(path, headers=bearer(key)),
        ]
        assert [reply.status_code for reply in replies] == [status] * 5


def test_every_route_takes_a_salt_and_each_combination_is_a_scope_of_its_own(keyed):
    messages = [{"role": "user", "content": "a"}]
    for path, body in [
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/chat/completions", {"messages": messages}),
        ("/v1/messages", {"messages": messages, "model": "m", "max_tokens": 9}),
        ("/v1/responses", {"input": "a"}),
        ("/generate", {"text": "a"}),
    ]:
        assert keyed.post(path, bearer(ANA), cache_salt="salt", **body).status_code == 200
    assert len({job.sampling.cache_scope for job in keyed.backend.jobs}) == 1
    keyed.post("/generate", bearer(ANA), text=["a"] * 3, extra_key=[None, "salt", "pepper"])
    complete(keyed, BOB, cache_salt="salt")
    assert len({job.sampling.cache_scope for job in keyed.backend.jobs}) == 5


def test_tenants_on_a_split_cluster(tiny_model, path):
    flags = ("--tenants-file", path, "--admin-api-key", ADMIN, "--skip-tokenizer-init", *SMALL_PAGES)
    prompt = random_prompt("tenants", 70)
    with Cluster() as cluster:
        cluster.run("up", tiny_model, "--port", cluster.port, "--device", "cpu", *flags)
        cluster.headers = bearer(ADMIN)
        cluster.wait_ready()

        def call(key, route, body=None):
            cluster.headers = bearer(key)
            return cluster.call(route, body)

        def cached(key, **salts):
            return call(key, "/generate", generate_body(prompt, 2) | salts)[1]["meta_info"]["cached_tokens"]

        assert [cached(ANA), cached(ANA), cached(BOB), cached(BOB), cached(ADMIN)] == [0, 64, 0, 64, 0]
        assert [cached(ANA, cache_salt="a"), cached(ANA, extra_key="a"), cached(ANA, cache_salt="a")] == [
            0,
            0,
            64,
        ]
        for route in ("/workers", "/status", "/flush_cache", "/server_info", "/get_server_info", "/v1/loads"):
            assert call(ANA, route)[0] == 403
        assert call(BOB, "/health_generate")[0] == 200

        cluster.headers = bearer(BOB) | {"X-Request-Id": "long"}
        stream = cluster.stream(prompt, 4000)
        next(stream)
        call(ANA, "/abort_request", {"rid": "long"})
        assert call(BOB, "/generate", generate_body(prompt, 2))[0] == 429
        call(BOB, "/abort_request", {"rid": "long"})
        assert len(list(stream)[-1]) < 4000
        assert cached(BOB) == 64

        def has_counted():
            with cluster.open("/metrics") as response:
                return (
                    'pdserve_tenant_tokens_total{kind="prompt",tenant="ana"} 350.0'
                    in response.read().decode()
                )

        wait_for(has_counted)
        path.write_text(FILE.replace("share: 2.5", "models: [another]"))
        wait_for(lambda: call(ANA, "/generate", generate_body(prompt, 2))[0] == 403)
        assert call(ANA, "/v1/models")[1]["data"] == []
        assert ANA not in cluster.logs and BOB not in cluster.logs
