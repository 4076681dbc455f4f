"""The prompts of completions with a `suffix`. A model's layout is recognised by its tokenizer's tokens."""

from dataclasses import dataclass

from pdserve.api.vocabulary import Vocabulary
from pdserve.common.errors import Refused

# Models end the middle with one of these, which need not be their end-of-sequence token.
END_TOKENS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|file_separator|>")


@dataclass(frozen=True)
class FimLayout:
    markers: tuple[str, ...]
    pattern: str = "{0}{prefix}{1}{suffix}{2}"

    def prompt(self, prefix: str, suffix: str) -> str:
        return self.pattern.format(*self.markers, prefix=prefix, suffix=suffix)


LAYOUTS = (
    FimLayout(("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")),  # Qwen, CodeGemma
    FimLayout(("<fim_prefix>", "<fim_suffix>", "<fim_middle>")),  # StarCoder, Granite Code
    FimLayout(("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>")),
    FimLayout(("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>")),  # GLM
    FimLayout(("[SUFFIX]", "[PREFIX]"), "{0}{suffix}{1}{prefix}"),  # Codestral
)


def fim_layout(vocabulary: Vocabulary) -> FimLayout:
    for layout in LAYOUTS:
        if len(vocabulary.ids_of(layout.markers)) == len(layout.markers):
            return layout
    raise Refused(400, "`suffix` needs a model with fill-in-the-middle tokens, and this has none.", "suffix")
