"""Reading a --config file.

Values stay the text that was written, and are converted as flags are. So `revision: 1.10` is not 1.1,
and no error quotes a line, which might contain a secret.
"""

from collections.abc import Iterator
from typing import NamedTuple

import yaml

from pdserve.common.config.text_files import read_yaml
from pdserve.common.errors import UsageError

MAX_DEPTH = 2  # `bench:`, then `serve:`


class Entry(NamedTuple):
    section: tuple[str, ...]  # the command that it is for; empty for all of them
    key: str
    value: str | list[str]
    is_null: bool
    place: str


def read_entries(path: str) -> list[Entry]:
    documents = read_yaml(path, "--config")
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
