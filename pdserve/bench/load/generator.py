"""Replays a schedule against a server, and watches whether it kept up itself."""

import asyncio
import contextlib
import gc
import resource
import secrets
import time
from collections.abc import Callable, Iterator

import aiohttp
import uvloop

from pdserve.bench.load.client import Dialogue, Server
from pdserve.bench.results.format import Generator, Record, Run, Slo
from pdserve.bench.results.summary import spread, summarise
from pdserve.bench.workload.shape import Conversation, Piece, Schedule, Turn
from pdserve.common.errors import UsageError

LEAD_S = 0.25  # prompts are built this long before they are due
PULSE_S = 0.01
MAX_CPU_SHARE = 0.9
MAX_LAG_MS = 5.0  # lag below this, or below a tenth of what it distorts, is not worth a warning
MISCONFIGURED = ("HTTP 400", "HTTP 401", "HTTP 403", "HTTP 404", "HTTP 405", "HTTP 422")


def prepare(server: Server) -> None:
    """Find the model and warm the server up. A request that it cannot understand stops us here."""

    async def first_contact() -> None:
        async with server.connect() as session:
            await server.discover(session)
            for _ in range(server.config.warmup_requests):
                dialogue, record = Dialogue(server, session, secrets.token_hex(3)), Record(0, 0, 0.0, 8, 2)
                await dialogue.send(dialogue.ask(Turn((Piece(0, 8),), 2)), record, time.perf_counter())
                if record.error and record.error.startswith(MISCONFIGURED):
                    raise UsageError(
                        f"{server.name} rejected a trial request ({record.error}): "
                        "check --endpoint, --model, --tokenizer and --extra-body"
                    )

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each open request is a socket
    uvloop.run(first_contact())


def generate_load(
    server: Server, schedule: Schedule, slo: Slo, advance: Callable[[], None], salt: str | None = None
) -> Run:
    """Runs share prompts only if they are given the same `salt`."""
    gc.collect()
    gc.freeze()  # a full collection over a long trace would look like a stall of the server
    try:
        return uvloop.run(_Replay(server, schedule, advance, salt or secrets.token_hex(3)).run(slo))
    finally:
        gc.unfreeze()


class _Replay:
    def __init__(self, server: Server, schedule: Schedule, advance: Callable[[], None], salt: str) -> None:
        self._server, self._schedule, self._advance = server, schedule, advance
        self._salt = salt
        self._records: list[Record] = []
        self._loop_lags: list[float] = []
        self._origin = time.perf_counter() + LEAD_S

    def _now(self) -> float:
        return time.perf_counter() - self._origin

    async def _until(self, moment: float) -> None:
        while (wait := moment - self._now()) > 0:
            await asyncio.sleep(wait)

    async def run(self, slo: Slo) -> Run:
        schedule, cpu = self._schedule, time.process_time()
        waiting = enumerate(schedule.conversations)
        pulse = asyncio.create_task(self._take_pulse())
        async with self._server.connect() as session, asyncio.TaskGroup() as group:
            if schedule.concurrency:
                for _ in range(min(schedule.concurrency, len(schedule.conversations))):
                    group.create_task(self._one_after_another(session, waiting))
            else:
                for index, conversation in waiting:
                    await self._until(conversation.at - LEAD_S)
                    group.create_task(self._converse(session, index, conversation, conversation.at))
        pulse.cancel()
        cpu_share = (time.process_time() - cpu) / (self._now() + LEAD_S)
        records = sorted(self._records, key=lambda record: (record.conversation, record.turn))
        run = Run(
            rate=schedule.rate,
            concurrency=schedule.concurrency,
            summary=summarise(records, slo),
            requests=records,
        )
        _judge(run, slo, self._loop_lags, cpu_share)
        return run

    async def _one_after_another(
        self, session: aiohttp.ClientSession, waiting: Iterator[tuple[int, Conversation]]
    ) -> None:
        for index, conversation in waiting:
            await self._converse(session, index, conversation, max(0.0, self._now()))

    async def _converse(
        self, session: aiohttp.ClientSession, index: int, conversation: Conversation, due: float
    ) -> None:
        dialogue = Dialogue(self._server, session, self._salt)
        for number, turn in enumerate(conversation.turns):
            due += turn.think
            body = dialogue.ask(turn)
            record = Record(index, number, due, dialogue.tokens, turn.output_len)
            await self._until(due)
            reply = await dialogue.send(body, record, self._origin)
            self._records.append(record)
            self._advance()
            due = self._now()
            if number + 1 < len(conversation.turns):
                dialogue.hear(reply, turn)

    async def _take_pulse(self) -> None:
        """A late timer means that tokens were read late too."""
        await self._until(0)
        while True:
            expected = self._now() + PULSE_S
            await asyncio.sleep(PULSE_S)
            self._loop_lags.append(max(0.0, self._now() - expected) * 1000)


def _judge(run: Run, slo: Slo, loop_lags: list[float], cpu_share: float) -> None:
    summary, loop = run.summary, spread(loop_lags)
    send_lag = spread(record.send_lag_ms for record in run.requests).p99 or 0
    symptoms = []
    if cpu_share > MAX_CPU_SHARE:
        symptoms.append(f"it used {cpu_share:.0%} of a core")
    if send_lag > max(MAX_LAG_MS, (summary.ttft_ms.p50 or 0) / 10):
        symptoms.append(f"it sent requests {send_lag:.0f} ms late (p99)")
    if (loop.p99 or 0) > max(MAX_LAG_MS, (summary.max_gap_ms.p50 or 0) / 10):
        symptoms.append(f"it read tokens {loop.p99:.0f} ms late (p99)")
    elif slo.itl_ms and (loop.max or 0) > slo.itl_ms and "max_gap_ms" in summary.misses:
        symptoms.append(f"it paused once for {loop.max:.0f} ms, which is over --slo-itl-ms")
    run.generator = Generator(send_lag, loop.p99 or 0, loop.max or 0, round(cpu_share, 3), bool(symptoms))
    if symptoms:
        run.warnings.append(
            f"The load generator was itself a bottleneck: {'; '.join(symptoms)}. "
            "The server is faster than these figures. Give the generator a core of its own, or less load."
        )
    short = sum(each.status == "ok" and each.output_tokens < each.wanted_tokens for each in run.requests)
    if short:
        run.warnings.append(f"{short} replies were shorter than asked for: the server may lack ignore_eos.")
