"""Reading a --config file, and the files that contain secrets.

Values stay the text that was written, and are converted as flags are. So `revision: 1.10` is not 1.1,
and no error quotes a line, which might contain a secret.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from pdserve.common.errors import UsageError
from pdserve.common.system.files import decode_text

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 2  # `bench:`, then `serve:`


class Entry(NamedTuple):
    section: tuple[str, ...]  # the command that it is for; empty for all of them
    key: str
    value: str | list[str]
    is_null: bool
    place: str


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


def read_entries(path: str) -> list[Entry]:
    text = _tidy(path, read_small_file(path, "--config"))
    try:
        documents = list(yaml.compose_all(text, yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line} is not valid YAML ({error.problem}): fix it") from None
    except (yaml.YAMLError, RecursionError):
        raise UsageError(f"{path} is not valid YAML: write one `name: value` on each line") from None
    return [entry for node in documents if not _is_null(node) for entry in _entries(path, node, ())]


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")


def _place(path: str, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def _entries(path: str, node: yaml.Node, section: tuple[str, ...]) -> Iterator[Entry]:
    if not isinstance(node, yaml.MappingNode):
        raise UsageError(f"{_place(path, node)} is not a setting: write `name: value`, with the space")
    for name, value in node.value:
        place = _place(path, name)
        if not isinstance(name, yaml.ScalarNode):
            raise UsageError(f"{place} is not a setting: write `name: value`")
        key = name.value.strip().lstrip("-").lower().replace("_", "-")
        if isinstance(value, yaml.ScalarNode):
            yield Entry(section, key, value.value.strip(), _is_null(value), place)
        elif isinstance(value, yaml.MappingNode) and len(section) < MAX_DEPTH:
            yield from _entries(path, value, (*section, *key.split()))
        elif isinstance(value, yaml.SequenceNode) and all(
            isinstance(v, yaml.ScalarNode) for v in value.value
        ):
            yield Entry(section, key, [item.value.strip() for item in value.value], False, place)
        else:
            raise UsageError(f"{place}: {key} is nested too deeply: give it a value, or a list of values")
