"""A backend that says what a test tells it to, behind a real uvicorn server."""

import asyncio
import contextlib
import json
import socket
import threading
import time

import httpx2
import msgspec
import openai
import uvicorn
import uvloop
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from pdserve.api.app import create_app
from pdserve.api.backend import Served as Resolved
from pdserve.api.config import ApiConfig
from pdserve.api.http.uvicorn_server import HttpServer
from pdserve.common.card import ModelCard
from pdserve.common.errors import Refused
from pdserve.common.net.address import listen
from pdserve.common.request import Delta, Failure, Logprob, PromptReport, Timings

TEMPLATE = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }} in <tool_call><|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CORPUS = 'Hello world, the quick brown fox.\nOne two three four five. {"name": "weather", "arguments": {}}'
EOS, OTHER_EOS = 0, 1


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|end|>", "<|stop|>", "<|start|>", "[TOOL_CALLS]", "<|python_tag|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tags = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    tokenizer.add_tokens([AddedToken(tag, special=False) for tag in tags])
    return tokenizer


def make_card(tokenizer, **changes):
    fields = {
        "name": "scripted",
        "model_path": "models/scripted",
        "tokenizer_path": "models/scripted",
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 500,
        "context_length": 1000,
        "eos_token_ids": [EOS, OTHER_EOS],
        "sampling_defaults": {},
        "tokenizer_json": tokenizer and tokenizer.to_str(),
        "chat_templates": {"default": TEMPLATE},
        "special_tokens": {"eos_token": "<|end|>"},
    }
    return ModelCard(**fields | changes)


def score(token, alternatives):
    return Logprob(-token / 100, [(10 + rank, -0.01 * (rank + 1)) for rank in range(alternatives)])


class ScriptedBackend:
    """Every job gets `script`: token ids, and perhaps a Failure. Past its end, a job hangs."""

    def __init__(self, card):
        self.card, self.longest_request = card, None
        self.reset()

    def reset(self):
        self.script, self.tokens_a_delta, self.refusal = [EOS], 1, None
        self.jobs, self.cancelled, self.running = [], [], {}

    def resolve(self, name, tenant=None):
        if self.card is None:
            raise Refused(503, "No worker has joined.")
        return self.served()[0]

    def served(self, tenant=None):
        return [Resolved(self.card, self.longest_request or self.card.context_length)] if self.card else []

    def start(self, jobs):
        if self.refusal:
            raise self.refusal
        self.jobs += [job for job, _ in jobs]
        for job, listener in reversed(jobs):  # nothing promises an order among jobs
            self.running[job.id] = asyncio.create_task(self._play(job, listener))

    def cancel(self, job_id, ending="cancelled"):
        if task := self.running.pop(job_id, None):
            self.cancelled.append(job_id)
            task.cancel()

    def timings(self, job_id):
        assert job_id in self.running
        return Timings(queue_ms=1.5, prefill_worker="p0")

    async def _play(self, job, listener):
        sampling = job.sampling
        wanted = sampling.logprobs
        report = PromptReport(cached_tokens=2)
        if sampling.score_prompt_from is not None:
            report.logprobs = [score(token, wanted) for token in job.prompt[sampling.score_prompt_from :]]
        delta = Delta([], prompt=report)
        for count, item in enumerate(self.script, 1):
            if isinstance(item, Failure):
                delta.failure = item
            else:
                delta.tokens.append(item)
                if item in sampling.stop_token_ids:
                    delta.finish = "stop"
                elif count == sampling.max_tokens:
                    delta.finish = "length"
            ended = delta.finish or delta.failure
            if ended or len(delta.tokens) == self.tokens_a_delta:
                if wanted is not None:
                    delta.logprobs = [score(token, wanted) for token in delta.tokens]
                listener(delta)
                if ended:
                    self.running.pop(job.id, None)
                    return
                delta = Delta([])
                await asyncio.sleep(0)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


class Served:
    def __init__(self, backend, tokenizer, port):
        self.backend, self.tokenizer, self.port = backend, tokenizer, port
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx2.Client(base_url=self.url, timeout=60, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, http_client=self.http
        )

    def ids(self, text):
        return self.tokenizer.encode(text).ids

    def say(self, text, *then):
        self.backend.script = [*self.ids(text), *(then or [EOS])]

    def change_card(self, **changes):
        self.backend.card = msgspec.structs.replace(self.backend.card, **changes)

    def post(self, path, headers=None, **body):
        return self.http.post(path, json=body, headers=headers)

    def events(self, path, headers=None, **body):
        """A stream's events: parsed JSON, or "[DONE]"."""
        response = self.post(path, headers, stream=True, **body)
        assert response.status_code == 200, response.text
        assert response.text.endswith("\n\n")
        events = response.text.split("\n\n")[:-1]
        assert all(event.startswith("data: ") for event in events)
        return [event[6:] if event == "data: [DONE]" else json.loads(event[6:]) for event in events]

    def open_socket(self, path, **body):
        """Send a request and read nothing."""
        data = json.dumps(body).encode()
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", self.port))
        head = (
            f"POST {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\nContent-Length: {len(data)}\r\n\r\n"
        )
        connection.sendall(head.encode() + data)
        return connection


class OtherServer(uvicorn.Server):
    """An ASGI server that offers none of what pdserve's own does."""

    def __init__(self, app):
        super().__init__(uvicorn.Config(app, http="h11", log_config=None, access_log=False))

    async def serve(self, listener):
        await super().serve([listener])

    def stop(self, at_once):
        self.should_exit = True


@contextlib.contextmanager
def serve(tokenizer, card, extend=None, http="httptools", **settings):
    backend, config = ScriptedBackend(card), ApiConfig(**settings)
    app = create_app(backend, config, open_paths=["/open"])
    if extend:
        extend(app)
    server = HttpServer(app, config, 5) if http == "httptools" else OtherServer(app)
    listener = listen("127.0.0.1", 0, "--port")
    served = Served(backend, tokenizer, listener.getsockname()[1])
    served.server = server
    thread = threading.Thread(target=uvloop.run, args=[server.serve(listener)], daemon=True)
    thread.start()
    try:
        yield served
    finally:
        served.http.close()
        server.stop(at_once=False)
        thread.join(30)
