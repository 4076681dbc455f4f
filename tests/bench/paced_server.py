"""An OpenAI-style server whose delays are known, so that a load generator's figures can be checked.

`python -m tests.bench.paced_server PORT` runs one for other load generators to measure too.
"""

import asyncio
import contextlib
import json
import socket
import sys
import threading
import time
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class Pace:
    first: float = 0.01
    gap: float = 0.002
    stall: float = 0.0  # added before token 3 of every `stall_every`th request
    stall_every: int = 1
    slots: int = 10_000  # prompts in progress at once
    text: str = " word"
    faults: dict[int, str] = field(default_factory=dict)  # by request number: refuse, cut, error, hang
    bodies: list[dict] = field(default_factory=list)
    headers: list[dict] = field(default_factory=list)
    written: list[list[float]] = field(default_factory=list)  # each request's start, and its tokens' times
    running: int = 0
    most_running: int = 0


def _event(path, pace, position, wanted):
    last = position == wanted
    if path == "/generate":
        meta = {"completion_tokens": position, "finish_reason": {"type": "length"} if last else None}
        event = {"text": pace.text * position, "output_ids": [7] * position, "meta_info": meta}
    else:
        chat = "chat" in path
        part = {"delta": {"content": pace.text}} if chat else {"text": pace.text}
        event = {
            "object": "chat.completion.chunk" if chat else "text_completion",
            "choices": [{"index": 0, **part, "finish_reason": "length" if last else None}],
        }
    return {**event, "timings": {"queue_ms": 1.0, "prefill_ms": 2.0}} if last else event


def make_app(pace):
    slots = asyncio.Semaphore(pace.slots)

    async def stream(request, body, fault, times):
        wanted = body.get("max_tokens") or body.get("max_completion_tokens")
        wanted = wanted or body["sampling_params"]["max_new_tokens"]
        stalls = len(pace.bodies) % pace.stall_every == 0
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send(event):
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        if "chat" in request.path:
            role = {"index": 0, "delta": {"role": "assistant", "content": ""}}
            await send({"object": "chat.completion.chunk", "choices": [role]})
        async with slots:
            await asyncio.sleep(pace.first)
        due = time.perf_counter()
        for position in range(1, wanted + 1):
            if position == 3 and fault:
                if fault == "error":
                    await send({"error": {"message": "the worker died"}})
                    break
                await asyncio.sleep(60 if fault == "hang" else 0)
                return response
            due += pace.stall if position == 3 and stalls else 0
            await asyncio.sleep(due - time.perf_counter())
            times.append(time.perf_counter())
            await send(_event(request.path, pace, position, wanted))
            due += pace.gap
        if body.get("stream_options"):
            kind = "chat.completion.chunk" if "chat" in request.path else "text_completion"
            await send({"object": kind, "choices": [], "usage": {"completion_tokens": wanted}})
        await response.write(b"data: [DONE]\n\n")
        return response

    async def generate(request):
        times = [time.perf_counter()]
        body = await request.json()
        fault = pace.faults.get(len(pace.bodies))
        pace.bodies.append(body)
        pace.headers.append(dict(request.headers))
        pace.written.append(times)
        if fault in ("refuse", "reject"):
            return web.json_response({"error": {"message": "no"}}, status=429 if fault == "refuse" else 400)
        pace.running += 1
        pace.most_running = max(pace.most_running, pace.running)
        try:
            return await stream(request, body, fault, times)
        finally:
            pace.running -= 1

    async def models(request):
        return web.json_response({"data": [{"id": "paced"}]})

    app = web.Application(client_max_size=1 << 26)
    app.add_routes(
        web.post(path, generate) for path in ("/v1/completions", "/v1/chat/completions", "/generate")
    )
    app.add_routes([web.get("/v1/models", models), web.get("/health", models)])
    return app


@contextlib.contextmanager
def serving(pace):
    """Yields the URL of a server that runs on a thread of its own."""
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    loop, stop = asyncio.new_event_loop(), asyncio.Event()

    async def serve():
        runner = web.AppRunner(make_app(pace), handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        await stop.wait()
        await runner.cleanup()

    thread = threading.Thread(target=loop.run_until_complete, args=(serve(),))
    thread.start()
    try:
        yield url
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
        loop.close()


if __name__ == "__main__":
    web.run_app(make_app(Pace(first=0.5, gap=0.05)), host="127.0.0.1", port=int(sys.argv[1]))
