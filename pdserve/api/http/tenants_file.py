"""The --tenants-file: which tenant each API key belongs to. It is read again when it changes."""

import asyncio
import hashlib
import logging
import math
import time
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta

from pdserve.common.config.text_files import read_yaml
from pdserve.common.errors import UsageError
from pdserve.common.tenants import Tenant

log = logging.getLogger(__name__)

VERSION = 1
CHECK_SECONDS = 1.0
FORM = "write `version: 1`, and under `tenants:` a list in which each has a `name` and `keys`"
Keys = Annotated[list[Annotated[str, Meta(pattern=r"\A[!-~]{16,256}\Z")]], Meta(min_length=1)]


def _digest(key: str) -> bytes:
    """Looking up a digest takes no longer for a key that is nearly right."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _mapping(node: yaml.Node, path: str) -> dict[str, yaml.Node]:
    place = f"{path}, line {node.start_mark.line + 1}"
    if not isinstance(node, yaml.MappingNode):
        raise UsageError(f"{place} is not as expected: {FORM}")
    entries = {str(name.value).strip().replace("-", "_"): value for name, value in node.value}
    if len(entries) < len(node.value):
        raise UsageError(f"{place} has a setting twice: remove one, or put `- ` before the next tenant")
    return entries


def _value(node: yaml.Node, is_list: bool) -> Any:
    """Text, so that a key of digits keeps its zeros. A list may lack its brackets."""
    if isinstance(node, yaml.SequenceNode):
        return [item.value if isinstance(item, yaml.ScalarNode) else None for item in node.value]
    if node.tag.endswith(":null"):
        return None
    if not isinstance(node, yaml.ScalarNode):
        return {}
    return [item.strip() for item in node.value.split(",")] if is_list else node.value


def _read_tenant(node: yaml.Node, path: str) -> tuple[Tenant, list[str]]:
    place = f"{path}, line {node.start_mark.line + 1}"
    given = {name: _value(value, name in ("keys", "models")) for name, value in _mapping(node, path).items()}
    try:
        keys = msgspec.convert(given.pop("keys", None), Keys)
    except msgspec.ValidationError:
        raise UsageError(
            f"{place}: `keys` must list keys of 16 to 256 ASCII characters with no spaces: make one with "
            "`openssl rand -hex 32`"
        ) from None
    if not given.keys() <= set(Tenant.__struct_fields__):  # not named, since it may be a misplaced key
        raise UsageError(f"{place} has an unknown setting: use keys, {', '.join(Tenant.__struct_fields__)}")
    if given.get("models", []) is None:  # taking out its last model must not give a tenant all of them
        given["models"] = []
    try:
        return msgspec.convert(given, Tenant, strict=False), keys
    except msgspec.ValidationError as error:
        if "name`" in str(error):
            raise UsageError(
                f"{place} has a bad tenant: give it a `name` of up to 64 ASCII letters, digits and ._@-"
            ) from None
        raise UsageError(f"{place} has a bad tenant ({error}): correct it") from None


def read_tenants(path: str) -> dict[bytes, Tenant]:
    """By the digest of each key."""
    documents = [node for node in read_yaml(path, "--tenants-file") if not node.tag.endswith(":null")]
    top = _mapping(documents[0], path) if len(documents) == 1 else {}
    listed = top.get("tenants")
    # With the last tenant taken out, the list is null. Refusing that would leave its keys valid.
    is_list = isinstance(listed, yaml.SequenceNode) or (listed is not None and listed.value == "")
    if not is_list or not top.keys() <= {"version", "tenants"}:
        raise UsageError(f"{path} is not a file of tenants: {FORM}")
    if "version" in top and top["version"].value != str(VERSION):
        raise UsageError(f"{path} is not of version {VERSION}, which this release reads: upgrade pdserve")
    by_key: dict[bytes, Tenant] = {}
    names = set()
    for tenant, keys in (_read_tenant(node, path) for node in top["tenants"].value):
        if tenant.name in names:
            raise UsageError(f"{path} has the tenant {tenant.name} twice: list all of its keys in one place")
        names.add(tenant.name)
        for digest in map(_digest, keys):
            if (other := by_key.setdefault(digest, tenant)) is not tenant:
                raise UsageError(f"{path} gives {other.name} and {tenant.name} the same key: change one")
    return by_key


class TenantKeys:
    def __init__(self, path: str) -> None:
        self._path, self._checked_at = path, -math.inf
        self._stamp = self._stat()
        self._problem = ""  # why the file was last refused
        self._by_key = read_tenants(path)

    def find(self, key: str) -> Tenant | None:
        return self._by_key.get(_digest(key))

    async def refresh(self) -> None:
        """A large file takes seconds to parse, so that is done on a thread, while streams go on."""
        if time.monotonic() - self._checked_at < CHECK_SECONDS:
            return
        self._checked_at = time.monotonic()
        if (stamp := self._stat()) != self._stamp:
            self._checked_at = math.inf  # one reading at a time
            await asyncio.shield(asyncio.to_thread(self._reload, stamp))

    def _stat(self) -> tuple[int, ...]:
        try:
            found = Path(self._path).expanduser().stat()
        except OSError:
            return ()
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns

    def _reload(self, stamp: tuple[int, ...]) -> None:
        try:
            self._by_key, self._stamp, self._problem = read_tenants(self._path), stamp, ""
            log.info("read %d keys from %s", len(self._by_key), self._path)
        except UsageError as error:
            # A file that could not be opened is tried again: the process may have run out of descriptors.
            if not isinstance(error.__context__, OSError):
                self._stamp = stamp
            if self._stamp == stamp or str(error) != self._problem:
                log.error("the tenants stay as they were, because %s", error)
            self._problem = str(error)
        finally:
            self._checked_at = time.monotonic()
