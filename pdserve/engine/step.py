"""What the scheduler asks of the runner, and what comes back. Plain values, safe to pass between threads."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pdserve.common.images.prompt import PromptImage
from pdserve.common.request import Logprob, Pooling, Sampling

UNREAD = -1  # stands for the token that the step before this one samples for the same slot
MAX_STEPS_IN_FLIGHT = 2


class SlotStart(NamedTuple):
    slot: int
    sampling: Sampling
    tokens: list[int]
    prompt_length: int


class StepChunk(NamedTuple):
    slot: int
    position: int
    tokens: list[int]
    samples: bool  # it reaches the end of the known tokens
    score_from: int  # the position of the first of `score_targets`
    score_targets: list[int]  # prompt tokens whose log-probabilities are wanted
    pooling: Pooling | None = None

    @property
    def needs_every_state(self) -> bool:
        """Whether the last hidden state of each token is read, and not only that of the last one."""
        return bool(self.score_targets) or (self.pooling is not None and self.pooling.kind == "mean")


class StateUpdate(NamedTuple):
    slot: int
    snapshot_at: int  # 0: these are the pages of its live recurrent state
    pages: list[int]


class AdapterUse(NamedTuple):
    slot: int
    place: int  # on the device; 0 for no adapter
    digest: bytes


class SlotImages(NamedTuple):
    slot: int
    images: tuple[PromptImage, ...]


class Encode(NamedTuple):
    """Run the next layers of the vision tower on an image. Only one image is under way at a time."""

    image: PromptImage
    layers: int
    pixels: Any  # as the decoder gave them, with the first layers; afterwards None


class NgramDraft(NamedTuple):
    row: int
    position: int  # of the first of `tokens`
    tokens: list[int]


@dataclass(slots=True)
class Round:
    """The drafts that a step of decodes verifies. The next step's positions assume all are accepted."""

    width: int  # the most drafts that a row may have
    counts: list[int]  # by row
    ngrams: list[NgramDraft] = field(default_factory=list)  # the drafts, if there is no draft model
    catch_up: list[StepChunk] = field(default_factory=list)  # tokens that the draft model has skipped


class AcceptedDrafts(NamedTuple):
    """They come before the row's token in `StepResult.tokens`."""

    tokens: list[int]
    logprobs: list[Logprob]


class GroupShape(NamedTuple):
    """What the steps of a worker's attention sets must have in common: the largest of each."""

    rows: int  # decodes
    width: int  # of a round
    is_exact: bool  # there is a chunk, so every set runs eagerly at its own size

    @staticmethod
    def of(step: "Step") -> "GroupShape":
        rows = max(len(step.decode_slots), bool(step.encodes))  # the sets run no step in which none has a row
        return GroupShape(rows, step.round.width if step.round else 0, bool(step.chunks))


@dataclass(slots=True)
class Step:
    """Rows are the decodes, one token each, and then the chunks."""

    starts: list[SlotStart] = field(default_factory=list)
    page_updates: list[tuple[int, int, int, int]] = field(default_factory=list)  # group, slot, index, page
    page_copies: list[tuple[int, int]] = field(default_factory=list)  # source, target
    page_clears: list[int] = field(default_factory=list)
    state_updates: list[StateUpdate] = field(default_factory=list)
    adapters: list[AdapterUse] = field(default_factory=list)  # of the sequences that are new in their slots
    images: list[SlotImages] = field(default_factory=list)  # likewise, if the model takes images
    image_drops: list[bytes] = field(default_factory=list)  # digests whose features are no longer kept
    encodes: list[Encode] = field(default_factory=list)  # after the drops, and before the rows
    decode_slots: list[int] = field(default_factory=list)
    decode_positions: list[int] = field(default_factory=list)
    decode_tokens: list[int] = field(default_factory=list)
    chunks: list[StepChunk] = field(default_factory=list)
    round: Round | None = None
    layer_groups: int = 1  # if more, the end of each is reported while the step still runs
    agreed: GroupShape | None = None  # with expert dispatch; then a step may also have no rows

    @property
    def is_idle(self) -> bool:
        """It only encodes images, or computes experts for the other attention sets."""
        return not self.decode_slots and not self.chunks

    @staticmethod
    def of_scratch_decodes(rows: int) -> "Step":
        """For warming up, while every slot's pages are the scratch page."""
        return Step(decode_slots=[*range(rows)], decode_positions=[0] * rows, decode_tokens=[0] * rows)


@dataclass(slots=True)
class StepResult:
    tokens: list[int]  # for each decode, then for each chunk that samples
    logprobs: dict[int, Logprob] = field(default_factory=dict)  # these five are by slot
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    accepted: dict[int, AcceptedDrafts] = field(default_factory=dict)
    pooled: dict[int, bytes] = field(default_factory=dict)
    nonfinite: set[int] = field(default_factory=set)  # slots whose logits or hidden states were not finite
    seconds: float = 0.0  # on the device; measured only with speculation
    encode_seconds: float = 0.0  # on the device, for its `encodes`
