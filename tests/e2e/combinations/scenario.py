"""What one row goes through: a hand-off, a hit in its cache tier, a drain and a failover."""

import json
import signal
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import pairwise
from urllib.error import HTTPError

from tests.cache.test_cluster import flush, in_folder
from tests.cache.test_storage import start_store
from tests.e2e.combinations.checkpoints import ADAPTER
from tests.e2e.combinations.features import LAYOUTS, ROUNDING
from tests.e2e.faults.rig import Rig
from tests.images.pictures import SPECIAL, data_url, picture, user
from tests.support.cluster import START_SECONDS, free_port, generate_body, wait_for
from tests.support.models import random_prompt

POOL, PART, PATIENCE = 1024, 5, 120  # tokens; tokens that each worker must add to a reply; seconds
ENDLESS = 600  # tokens: a stream is closed long before
GRAMMAR = "([a-z]{1,6} ){900}"
BANNED = range(len(SPECIAL))  # in a reply, these would be taken for an image
SMALL = {"chunked_prefill_size": 80, "max_running_requests": 4}
SMALL |= {"num_reserved_decode_tokens": 16, "cpu_threads": 1}
SMALL |= dict.fromkeys(("kv_fetch_timeout", "transfer_timeout", "rank_timeout"), 60)  # the cores are shared
ON_GPU = {"gpu_id_step": 0, "mem_fraction_static": 0.05}
ADAPTIVE = ("--slo-ttft-ms", 300_000, "--slo-itl-ms", 60_000, "--adaptive-without", "short,slack,roles")
# Importing these takes longer than all else that a worker does here.
TRANSFORMERS = "transformers.models.auto.modeling_auto transformers.models.qwen3_vl.modeling_qwen3_vl"
TRANSFORMERS += " transformers.models.auto.image_processing_auto"
TIER_COUNTERS = {
    "device cache": "prompt_tokens_cached",
    "host cache": "prompt_tokens_from_host",
    "peer": "prompt_tokens_from_peers",
    "folder": "prompt_tokens_from_storage",
    "Mooncake Store": "prompt_tokens_from_storage",
}


def flags_of(settings):
    names = {f"--{name.replace('_', '-')}": value for name, value in settings.items()}
    return [name if value is True else f"{name}={value}" for name, value in names.items()]


@dataclass
class Ask:
    """A request, and its reply so far."""

    prompt: list[int]
    sampling: dict
    images: list
    is_adapted: bool
    count: int = 0
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str = ""
    moves: list[int] = field(default_factory=list)  # the reply's lengths when another worker had taken over
    is_closed: bool = False

    def body(self, prompt, count):
        body = generate_body(prompt, count, **self.sampling) | {"return_logprob": True}
        body |= {"lora_path": ADAPTER} if self.is_adapted else {}
        return body | {"image_data": list(map(data_url, self.images))}

    def read(self, rig):
        try:
            response = rig.open("/generate", self.body(self.prompt, self.count) | {"stream": True})
        except HTTPError as error:
            raise AssertionError(error.read().decode()) from None
        with response:
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    assert "error" not in event, event
                    assert event["output_ids"][: len(self.tokens)] == self.tokens
                    self.logprobs = [each[0] for each in event["meta_info"]["output_token_logprobs"]]
                    self.tokens, self.text = event["output_ids"], event["text"]
                if self.is_closed:
                    return
        assert len(self.tokens) == self.count

    @property
    def parts(self):
        """Of the reply: each is mostly the work of one worker."""
        return [slice(*ends) for ends in pairwise([0, *self.moves, len(self.tokens)])]


class Scenario(ExitStack):
    """The prefill worker has the row's layout, and so does one of the two decode workers."""

    def __init__(self, row, checkpoints, device, folder):
        super().__init__()
        self.row, self.asks, self._folder, self._ids = row, [], folder, {}
        model = checkpoints.settings(row) | SMALL | {"device": device} | (ON_GPU if device == "cuda" else {})
        # Three streams must fit at once. A recurrent state takes many of fp8's small pages, and with
        # compressed attention a prompt's chunk takes many window pages when it is computed again.
        has_large_states = row["cache"] in ("DeltaNet", "Mamba2") and row["KV dtype"] == "fp8 KV"
        needs_room = has_large_states or row["cache"] == "compressed"
        model["max_total_tokens"] = self._pool = 2 * POOL if needs_room else POOL
        # On a GPU, deterministic mode and fp8 products go with 16 bits.
        self.is_narrow = device == "cuda" and (row["mode"] == "deterministic" or row["weights"] in ROUNDING)
        model |= {"dtype": "bfloat16"} if self.is_narrow else {}
        self._model = (model.pop("model_path"), None, *flags_of(model))
        self.rig = Rig(*self._model)
        needs_transformers = row["input"] == "images" or row["cache"] == "Transformers"
        self._env = {"TESTS_PRELOAD": TRANSFORMERS} if needs_transformers else {}
        self._flags = flags_of(checkpoints.options(row))
        self._flags += ["--disaggregation-transfer-backend", row["transport"]]

    def run(self):
        row, rig = self.row, self.enter_context(self.rig)
        self._flags += self._start_tier()
        routing = ["--worker-timeout", PATIENCE, *ADAPTIVE * (row["placement"] == "adaptive")]
        rig.router = rig.add_router(*routing, *["--disable-peer-fetch"] * (row["tier"] != "peer"))
        wait_for(lambda: rig.call("/health")[0], PATIENCE)
        layout = LAYOUTS[row["layout"]]
        # In deterministic mode, all workers need the same tensor and expert parallelism.
        other = layout if row["mode"] == "deterministic" and "tp_size" in layout else {}
        first, second = (layout, other) if row["drain"] == "drain from layout" else (other, layout)
        prefill, old = self._start(("prefill", layout), ("decode", first))
        self._hit_tier(prefill)
        self._drain_and_kill(prefill, old, second)
        rig.wait_clean(PATIENCE)
        rig.check_clean()

    def start_plain_worker(self):
        """One rank with the row's weights, KV dtype and adapter, which nothing disturbs."""
        plain = self.enter_context(Rig(*self._model))
        plain.add_router()
        plain.worker("null", "--disable-radix-cache", env=self._env)
        plain.wait_ready(1)
        return plain

    def _start_tier(self):
        """Returns the workers' flags."""
        if self.row["tier"] != "Mooncake Store":
            return {
                "no cache": ["--disable-radix-cache"],
                "host cache": ["--enable-hierarchical-cache", "--hicache-ratio", 16],
                "folder": in_folder(self._folder),
            }.get(self.row["tier"], [])
        port = free_port()
        start_store(self, port, PATIENCE)
        return ["--hicache-storage-backend", "mooncake", "--hicache-storage-path", f"127.0.0.1:{port}"]

    def _start(self, *workers, pace=0):
        """Each attention set registers by itself, so a process stands for a list of ids."""
        rig, known = self.rig, {each for ids in self._ids.values() for each in ids}
        started = [
            rig.worker(role, *self._flags, *flags_of(layout), env=self._env) for role, layout in workers
        ]
        expected = len(known) + sum(layout.get("attn_dp_size", 1) for _, layout in workers)
        for process in started:
            process.pace(pace)

        def have_joined():
            time.sleep(0.2)
            assert all(process.poll() is None for process in started), "a worker did not start"
            return sum(each["state"] == "ready" for each in rig.workers()) == expected

        wait_for(have_joined, START_SECONDS)
        rig.wait_ready(expected)
        for process, (role, _) in zip(started, workers, strict=True):
            self._ids[process] = {each["id"] for each in rig.workers(role)} - known
        return started

    def _counters(self, process):
        time.sleep(0.15)  # workers report only a few times a second, and each listing costs the router time
        own = [each["counters"] for each in self.rig.workers() if each["id"] in self._ids[process]]
        return {name: sum(each[name] for each in own) for name in own[0]}

    def _counters_once(self, process, name, least=1):
        """The first report in which this counter is high enough."""
        return wait_for(
            lambda: (now := self._counters(process))[name] >= least and now, PATIENCE, f"{least} {name}"
        )

    def _batch(self, name, count):
        """A greedy request with every feature, a sampled one that can be drafted for, and one with none."""
        row, images, opening = self.row, [], []
        if row["input"] == "images":
            images = [picture(len(self.asks))]
            status, reply = self.rig.call("/tokenize", {"messages": [user("See:", *images)]})
            assert status == 200, reply
            opening = reply["tokens"]
        greedy = {"logit_bias": {str(token): -100 for token in BANNED}}
        # A random drafter is often right if the noise, which it shares with the model, decides the token.
        # Lookup is right if a reply has few tokens to choose from.
        few = {"100": 100, "101": 100} if row["drafter"] == "NGRAM" else {}
        sampled = {"logit_bias": greedy["logit_bias"] | few, "temperature": 4, "sampling_seed": 1}
        grammar = {"regex": GRAMMAR} if row["grammar"] == "regex" else {}
        first, second, third = (self._prompt(name, length) for length in (91, 32, 21))
        is_adapted = row["adapter"] == "LoRA"
        return [
            Ask(opening + first, greedy | grammar, images, is_adapted, count),
            Ask(opening + second, sampled, images, is_adapted, count),
            Ask(third, greedy, [], False, count),
        ]

    @staticmethod
    def _prompt(name, length):
        return [max(token, BANNED.stop) for token in random_prompt(name, length)]

    def _send(self, asks):
        self.asks += asks
        return [self.rig.submit(ask.read, self.rig) for ask in asks]

    def _complete(self, asks):
        for reading in self._send(asks):
            reading.result(PATIENCE)
        return asks

    def _hit_tier(self, prefill):
        """Whether a worker fetches or computes depends on its timings, so there are several tries."""
        rig, tier = self.rig, self.row["tier"]
        prefill.pace(0.05)  # or computing a page would be as fast as copying it
        for attempt in range(5):
            ask, sampled, _ = self._batch(f"tier {attempt}", PART)
            if tier == "peer":
                # The reply fills a page, and passes a recurrent model's snapshot at 256. It has no grammar,
                # since a page stays out of the cache until a draft model has computed it too.
                first = replace(sampled, prompt=(ask.prompt + self._prompt("more", 252))[:252], count=12)
                self._complete([first])
                prompt = first.prompt + first.tokens + self._prompt("turn", 20)
            else:
                prompt = self._complete([ask])[0].prompt
            if tier == "host cache":
                rig.generate_all(
                    [self._prompt(f"{attempt} {each}", self._pool - 8) for each in self._ids[prefill]], 1
                )
            elif tier in ("folder", "Mooncake Store"):
                self._wait_until_stored(prefill)
                flush(rig)
            elif tier == "peer":
                rig.wait_clean(PATIENCE)
            self._complete([replace(ask, prompt=prompt, count=PART, tokens=[])])
            asked = sum(len(each.prompt) for each in self.asks)
            if tier == "no cache":
                assert not self._counters_once(prefill, "prompt_tokens_computed", asked)[
                    "prompt_tokens_cached"
                ]
                return
            if self._heard_afresh(prefill)[TIER_COUNTERS[tier]]:
                return
        raise AssertionError(f"no prompt came from this tier: {tier}")

    def _heard_afresh(self, prefill):
        """The counters, once they include every finished request's first token."""
        return self._counters_once(prefill, "tokens_generated", len(self.asks))

    def _wait_until_stored(self, prefill):
        seen = []

        def is_steady():
            seen.append(self._counters(prefill)["storage_entries_written"])
            return seen[-1] and seen[-4:] == seen[-1:] * 4

        wait_for(is_steady, PATIENCE)

    def _drain_and_kill(self, prefill, old, layout):
        """Three open streams move from `old` to a new decode worker, and from there to the prefill worker."""
        asks = self._batch("faults", ENDLESS)
        prefill.pace(0)
        old.pace(0.1)
        readings = self._send(asks)

        def advance():
            wanted = [len(ask.tokens) + PART for ask in asks]

            def has_advanced():
                for reading in readings:
                    assert not reading.done(), f"a stream ended too soon: {reading.result()}"
                return all(len(ask.tokens) >= each for ask, each in zip(asks, wanted, strict=True))

            wait_for(has_advanced, PATIENCE, "the streams")

        def mark():
            for ask in asks:
                ask.moves.append(len(ask.tokens))

        advance()
        is_drafting = self.row["drafter"] != "no drafter"
        counters = self._counters_once(old, "draft_tokens_accepted" if is_drafting else "tokens_generated")
        assert counters["kv_bytes_received"] and not counters["prompt_tokens_computed"], "no hand-off"
        assert " stays on " not in self.rig.router.log, "the decode worker had no room for a stream"
        old.pace(2)
        [new] = self._start(("decode", layout), pace=0.2)
        old.pace(0.2)
        old.send_signal(signal.SIGTERM)
        assert old.wait(PATIENCE) == 0
        mark()
        advance()
        counters = self._counters_once(new, "tokens_generated", PART * len(asks))
        assert counters["kv_bytes_received"] and not counters["prompt_tokens_computed"], "KV did not move"
        prefill.pace(0.1)
        new.kill()
        wait_for(lambda: " leaves " in self.rig.router.log, PATIENCE, "the failover")
        mark()
        advance()
        for ask in asks:
            ask.is_closed = True
        for reading in readings:
            reading.result(PATIENCE)
