"""What the API needs to know of a model. Workers send it, so a router needs no model files."""

from msgspec import Struct

UNLABELLED = "default"  # the name of the version whose workers have no --weight-version


class ModelCard(Struct, frozen=True):
    name: str
    model_path: str
    tokenizer_path: str | None
    model_type: str
    architectures: list[str]
    vocab_size: int
    context_length: int
    eos_token_ids: list[int]
    sampling_defaults: dict[str, float]  # temperature, top_k, top_p, min_p, repetition_penalty
    tokenizer_json: str | None  # None when only token ids are served
    chat_templates: dict[str, str]  # by name; the usual one is "default"
    special_tokens: dict[str, str]  # bos_token, eos_token and so on, for templates
    weight_version: str = ""  # its --weight-version, if it has one

    @property
    def version_name(self) -> str:
        return self.weight_version or UNLABELLED
