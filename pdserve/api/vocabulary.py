"""Text to tokens, and tokens to text one at a time."""

import codecs
import re
from collections.abc import Sequence

from tokenizers import Tokenizer

from pdserve.common.card import ModelCard
from pdserve.common.errors import Refused

# Tokenising takes about 150 times a text's size in memory, so a long text is first counted slice by slice.
COUNTED_FROM_BYTES = 1 << 19
SLICE_CHARS = 1 << 16
SLACK_PER_SLICE = 32  # tokens; more than slicing in the middle of a word can add
MAX_CHARS_PER_TOKEN = 16  # on average over a long text; prose and code have 3 to 5


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the rest as U+0100 onwards."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = sorted(set(range(256)) - printable)
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


class Vocabulary:
    """A model's tokenizer, or the lack of one: then every token decodes to nothing."""

    def __init__(self, card: ModelCard) -> None:
        self._tokenizer = Tokenizer.from_str(card.tokenizer_json) if card.tokenizer_json else None
        self._bytes: dict[int, bytes] = {}
        self.text_cache: dict[int, str] = {}  # of non-special tokens seen so far that are valid UTF-8 alone
        self.special_ids: frozenset[int] = frozenset()
        if (tokenizer := self._tokenizer) is None:
            return
        tokenizer.no_truncation()
        tokenizer.no_padding()
        added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)
        self._bytes = {token: entry.content.encode() for token, entry in added.items()}
        self._longest_token = max(map(len, tokenizer.get_vocab()), default=1)
        decoder = repr(tokenizer.decoder)
        self._alphabet = _byte_level_alphabet() if "ByteLevel" in decoder else {}
        self._has_byte_tokens = "ByteFallback" in decoder

    def require_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise Refused(400, "This model is served without a tokenizer: send token ids, not text.")
        return self._tokenizer

    def encode(self, text: str, add_special_tokens: bool, limit: int) -> list[int]:
        """A text that is far beyond `limit` tokens is refused without the cost of tokenising all of it."""
        self.require_tokenizer()
        if self._is_far_beyond(text, limit):
            raise Refused(
                400, f"A text of {len(text)} characters is too long for the limit of {limit} tokens."
            )
        return self._encode(text, add_special_tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call lets other threads run.
        return (
            self.require_tokenizer().encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        )

    def _is_far_beyond(self, text: str, limit: int) -> bool:
        if len(text) <= COUNTED_FROM_BYTES and len(text.encode(errors="replace")) <= COUNTED_FROM_BYTES:
            return len(text) > limit * self._longest_token
        if len(text) > limit * MAX_CHARS_PER_TOKEN:
            return True
        count = 0
        for start in range(0, len(text), SLICE_CHARS):
            count += len(self._encode(text[start : start + SLICE_CHARS], False)) - SLACK_PER_SLICE
            if count > limit:
                return True
        return False

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        if self._tokenizer is None:
            return ""
        return self._tokenizer.decode_batch([tokens], skip_special_tokens=skip_special_tokens)[0]

    def ids_of(self, names: Sequence[str]) -> frozenset[int]:
        """The ids of those names that are single tokens."""
        found = map(self.require_tokenizer().token_to_id, names)
        return frozenset(token for token in found if token is not None)

    def piece(self, token: int) -> str:
        """A token as it is written in the tokenizer's vocabulary."""
        return self.require_tokenizer().id_to_token(token) or ""

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self._look_up(token)
        return known

    def label(self, token: int) -> str:
        """A token's name in logprobs. Parts of characters are written as OpenAI writes them."""
        data = self.token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _look_up(self, token: int) -> bytes:
        if self._tokenizer is None or (name := self._tokenizer.id_to_token(token)) is None:
            return b""
        if self._alphabet and all(char in self._alphabet for char in name):
            return bytes(self._alphabet[char] for char in name)
        if self._has_byte_tokens and re.fullmatch("<0x[0-9A-Fa-f]{2}>", name):
            return bytes([int(name[3:5], 16)])
        if (decoder := self._tokenizer.decoder) is None:
            return f" {name}".encode()
        # Decoders treat a text's first token specially, so put another before it.
        return decoder.decode(["a", name]).removeprefix("a").encode()


class Detokenizer:
    """Detokenises one reply incrementally, buffering the bytes of an incomplete UTF-8 character."""

    __slots__ = ("_partial", "_text_cache", "_vocabulary", "hidden")

    def __init__(self, vocabulary: Vocabulary, hidden: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self._text_cache = vocabulary.text_cache
        self.hidden = hidden  # special tokens that add no text
        self._partial = b""

    def add(self, token: int) -> str:
        if not self._partial and (text := self._text_cache.get(token)) is not None:
            return text
        if token in self.hidden:
            return ""
        data = self._partial + self._vocabulary.token_bytes(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        if not self._partial and used == len(data) and token not in self._vocabulary.special_ids:
            self._text_cache[token] = text
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")
