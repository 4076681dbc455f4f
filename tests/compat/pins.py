"""What release 0.1.0 (commit cd726e7) offered, as lists of plain statements that must stay true.

A test describes today's product in the same words, and fails if a statement of the release is missing.
So additions pass, and a removal or a rename fails. Do not edit `release/` to make a test pass.

`release/` was written by these tests, in a checkout of that commit, with RECORD_RELEASE=1. The model's folder
and the machine's id were replaced, and pdserve.yaml is written by hand, as a user's would be.
"""

import json
import os
import re
import time
from pathlib import Path

RELEASE = Path(__file__).parent / "release"
FILES = RELEASE / "files"
IS_RECORDING = bool(os.environ.get("RECORD_RELEASE"))
WORKER_ID = re.compile(r"\b(prefill|decode|colocated)-[0-9a-f]{8}\b")
KINDS = {bool: "boolean", int: "number", float: "number", str: "string", list: "list", dict: "object"}


def pinned(name, suffix=".txt"):
    return RELEASE / "pinned" / (name.lower().replace(" ", "-") + suffix)


def assert_kept(name, statements, expected=None):
    """`statements` may be a function, for figures that take a moment to reach the router."""
    path, describe = pinned(name), statements if callable(statements) else None
    if IS_RECORDING and expected is None:
        time.sleep(7 if describe else 0)
        path.write_text("".join(f"{line}\n" for line in sorted(set(describe() if describe else statements))))
        return
    missing = set(path.read_text().splitlines() if expected is None else expected)
    assert missing, f"nothing is pinned for {name}"
    missing -= set(describe() if describe else statements)
    deadline = time.monotonic() + 30
    while missing and describe and time.monotonic() < deadline:
        time.sleep(0.2)
        missing -= set(describe())
    assert not missing, f"the release's {name} had these, which are gone:\n" + "\n".join(sorted(missing))


def fields(value, path=""):
    """Each field of a JSON value, and its type. The items of a list count as one."""
    if path:
        yield path
    if path and value is not None:
        yield f"{path}: {KINDS[type(value)]}"
    if isinstance(value, list) and not path.endswith(".warnings"):  # a busy machine gets more of those
        for item in value:
            yield from fields(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            is_token = path.endswith("logprobs.top_logprobs[]")
            yield from fields(item, f"{path}.{'TOKEN' if is_token else WORKER_ID.sub('WORKER', key)}")


def values(value, path=""):
    """Each value within a JSON value, with its place."""
    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from values(item, f"{path}.{key}")
    else:
        yield f"{path} = {float(value) if type(value) is int else value!r}"


def stored(name):
    return json.loads((FILES / name).read_text())


def assert_still_written(name, write, model="", takes_time=False):
    """The JSON text that `write()` returns has every field of the release's file."""
    if IS_RECORDING:
        time.sleep(7 * takes_time)
        text = write().replace(model, "models/tiny") if model else write()
        (FILES / name).write_text(re.sub(r'"machine":"[^"]*"', '"machine":"machine"', text).strip() + "\n")
        return

    def describe():
        return fields(json.loads(write()))

    assert_kept(name, describe if takes_time else describe(), fields(stored(name)))
