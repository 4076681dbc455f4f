"""Reading the small files that operators write. No error quotes a line, which might contain a secret."""

import re
from pathlib import Path

import yaml

from pdserve.common.errors import UsageError
from pdserve.common.system.files import decode_text

MAX_FILE_BYTES = 1 << 20


def read_small_file(path: str, option: str) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path} ({error.strerror}): check {option}") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB: check {option}")
    text = decode_text(data)
    if "\0" in text:
        raise UsageError(f"{path} is not text: save it as UTF-8, or check {option}")
    return text.removesuffix("\x1a")


def _tidy(path: str, text: str) -> str:
    """Pasting from a page brings fences and non-breaking spaces, and YAML forbids tabs as indentation."""
    text = re.sub(r"(?m)^```.*", "", text).replace("\xa0", " ")
    if (tab := re.search(r"(?m)^ *\t[ \t]*[^\s#]", text)) and re.search(r"(?m)^ +[^\s#]", text):
        line = text.count("\n", 0, tab.start()) + 1
        raise UsageError(f"{path}, line {line} is indented with a tab, and others with spaces: use spaces")
    return text.expandtabs()


def read_yaml(path: str, option: str) -> list[yaml.Node]:
    """Its documents, with their values still the text that was written."""
    text = _tidy(path, read_small_file(path, option))
    try:
        return list(yaml.compose_all(text, yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line} is not valid YAML ({error.problem}): fix it") from None
    except (yaml.YAMLError, RecursionError):
        raise UsageError(f"{path} is not valid YAML: write one `name: value` on each line") from None
