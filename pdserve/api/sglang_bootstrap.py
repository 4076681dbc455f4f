"""The fields that SGLang's router adds to a request, which pair its prefill half with its decode half."""

from dataclasses import dataclass
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct

from pdserve.api.schemas.requests import parse
from pdserve.common.config.worker import BOOTSTRAP_PORT
from pdserve.common.errors import Refused
from pdserve.common.request import Job

T = TypeVar("T")
Side = Literal["prefill", "decode"]
Host = Annotated[str, Meta(max_length=255)]
Port = Annotated[int, Meta(ge=1, le=65535)]

NO_TRANSFER = "2.2.2.2"  # SGLang's marker for a warm-up, and never an address


class RoomJob(Job, frozen=True):
    key: str  # the same on both workers
    host: str  # of the prefill worker
    port: int


class _Fields(Struct):
    bootstrap_host: Host | list[Host | None] | None = None
    bootstrap_port: Port | list[Port | None] | None = None
    bootstrap_room: int | list[int | None] | None = None


def _of_prompt(value: T | list[T | None] | None, prompt: int, prompts: int) -> T | None:
    """A list has an entry for each prompt. Some routers give one for each sample instead."""
    if isinstance(value, list):
        return value[prompt * len(value) // prompts] if value else None
    return value


@dataclass(frozen=True)
class Rooms:
    side: Side
    fields: _Fields

    @classmethod
    def of(cls, body: bytes | bytearray, side: Side | None) -> "Rooms | None":
        fields = parse(body, _Fields) if side else None
        return cls(side, fields) if side and fields and fields.bootstrap_room is not None else None

    def place(self, job: Job, prompt: int, prompts: int, sample: int) -> Job:
        """The job, with its bootstrap room if it has one. `sample` counts within the prompt."""
        fields = self.fields
        room = _of_prompt(fields.bootstrap_room, prompt, prompts)
        host = _of_prompt(fields.bootstrap_host, prompt, prompts)
        if room is None or host == NO_TRANSFER:
            return job
        if not host and self.side == "decode":
            raise Refused(
                400, "`bootstrap_room` needs `bootstrap_host`, the prefill worker's.", "bootstrap_host"
            )
        has_own_room = isinstance(fields.bootstrap_room, list) and len(fields.bootstrap_room) >= prompts
        key = f"room/{room % (1 << 64)}/{0 if has_own_room else prompt}/{sample}"
        port = _of_prompt(fields.bootstrap_port, prompt, prompts) or BOOTSTRAP_PORT
        return RoomJob(job.id, job.prompt, job.sampling, key, host or "", port)

    def withholds_prompt_logprobs(self, job: Job) -> bool:
        """SGLang's routers put prefill's list before decode's, but for some replies drop prefill's.

        Decode gets the list with the hand-off. If it alone reports it, the result is right either way.
        """
        return self.side == "prefill" and isinstance(job, RoomJob)
