"""The settings of speculative decoding. Names follow SGLang's flags."""

from dataclasses import dataclass
from typing import Literal

from pdserve.common.config.field import setting
from pdserve.common.errors import UsageError

MOST_DRAFTS = 15
DEFAULT_DRAFTS = {"NGRAM": 7, "STANDALONE": 4, "EAGLE3": 4, "NEXTN": 3, "EAGLE": 3}


@dataclass(frozen=True)
class SpeculationConfig:
    """Speculative decoding"""

    speculative_algorithm: Literal["NGRAM", "STANDALONE", "EAGLE3", "NEXTN", "EAGLE"] | None = setting(
        None,
        "Draft by n-gram lookup in the request's tokens, with a draft model, with an EAGLE-3 head, or with "
        "the checkpoint's own multi-token head (NEXTN, or EAGLE as in SGLang).",
    )
    speculative_draft_model_path: str | None = setting(
        None, "The draft model or EAGLE-3 head: a hub name or a folder.", "--speculative-draft-model"
    )
    speculative_draft_model_revision: str | None = setting(None, "Its hub branch, tag or commit.")
    speculative_num_draft_tokens: int | None = setting(
        None,
        "Maximum draft tokens per request and step. Default: 7 for NGRAM, 3 for NEXTN, else 4.",
        minimum=1,
        maximum=MOST_DRAFTS,
    )
    speculative_num_steps: int | None = setting(
        None, "The same limit; if both are given, the lower applies.", minimum=1, maximum=MOST_DRAFTS
    )
    speculative_eagle_topk: int = setting(1, "Drafts form a chain, so it must be 1.", hidden=True)
    disable_adaptive_speculation: bool = setting(
        False, "Draft as many as the SLOs allow, even if that is slower."
    )

    def __post_init__(self) -> None:
        algorithm, path = self.speculative_algorithm, self.speculative_draft_model_path
        if self.speculative_eagle_topk != 1:
            raise UsageError(
                f"--speculative-eagle-topk {self.speculative_eagle_topk} asks for a tree of drafts, and "
                "pdserve drafts chains: leave it out"
            )
        given = [name for name, value in vars(self).items() if value and name != "speculative_eagle_topk"]
        if given and not algorithm:
            raise UsageError(
                f"--{given[0].replace('_', '-')} needs --speculative-algorithm: give NGRAM, STANDALONE, "
                "EAGLE3 or NEXTN, or leave it out"
            )
        if algorithm == "NGRAM" and path:
            raise UsageError("NGRAM drafts with no model: leave out --speculative-draft-model-path")
        if algorithm == "STANDALONE" and not path:
            raise UsageError(
                "STANDALONE drafts with a small model: name it in --speculative-draft-model-path"
            )

    @property
    def uses_own_head(self) -> bool:
        return self.speculative_algorithm in ("NEXTN", "EAGLE")

    @property
    def most_drafts(self) -> int:
        if not self.speculative_algorithm:
            return 0
        limits = [limit for limit in (self.speculative_num_draft_tokens, self.speculative_num_steps) if limit]
        return min(limits, default=DEFAULT_DRAFTS[self.speculative_algorithm])
