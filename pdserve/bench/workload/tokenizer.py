"""The server's tokenizer, from a file, a folder or the hub."""

from pathlib import Path

from tokenizers import Tokenizer

from pdserve.common.errors import UsageError
from pdserve.common.net.downloads import locate


def load_tokenizer(name: str) -> Tokenizer:
    path = Path(name).expanduser()
    try:
        if not path.is_file():
            path = locate(name, None, "tokenizer", "tokenizer.json").path / "tokenizer.json"
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the tokenizers library raises plain Exception
        raise UsageError(
            f"cannot load the tokenizer {name} ({error!s:.160}): "
            "give --tokenizer a hub name, or a folder with tokenizer.json"
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
