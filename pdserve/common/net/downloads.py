"""A model's or a tokenizer's files, from a folder or from one commit of a repository on the hub.

Files are asked for by name, because a mirror may serve files but no listings.
"""

import logging
import multiprocessing
import sys
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatch
from multiprocessing.pool import ThreadPool
from pathlib import Path

from pdserve.common.errors import UsageError

log = logging.getLogger(__name__)

PARALLEL_DOWNLOADS = 8
PROGRESS_SECONDS = 10.0


class Folder:
    """Files that are already on this machine, so there is nothing to fetch."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def fetch(self, names: Iterable[str]) -> None:
        """Put these files into `path`, leaving out those that the source does not have."""

    def listed(self, pattern: str) -> list[str]:
        """The matching names that can be fetched, if the source gives listings."""
        return []


class Snapshot(Folder):
    """A commit on the hub, and its folder in the hub client's cache."""

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path)
        self._name, self._commit = name, path.name

    def fetch(self, names: Iterable[str]) -> None:
        from huggingface_hub import try_to_load_from_cache

        # The cache also remembers which files the hub said that this commit lacks.
        unknown = [n for n in names if try_to_load_from_cache(self._name, n, revision=self._commit) is None]
        # Unlike an executor, this pool lets Ctrl-C or an error end the process while other downloads run.
        with ThreadPool(PARALLEL_DOWNLOADS) as pool:
            results, done = pool.imap_unordered(self._download, unknown), 0
            while done < len(unknown):
                try:
                    results.next(PROGRESS_SECONDS)
                    done += 1
                except multiprocessing.TimeoutError:
                    if not sys.stderr.isatty():  # on a terminal, the hub client draws bars
                        log.info("downloading %s: %d of %d files are done", self._name, done, len(unknown))

    def listed(self, pattern: str) -> list[str]:
        from huggingface_hub import HfApi

        try:
            names = HfApi().list_repo_files(self._name, revision=self._commit)
        except Exception as error:  # mirrors refuse listings in many ways
            log.debug("the hub does not list %s: %s", self._name, _reason(error))
            return []
        return [name for name in names if fnmatch(name, pattern)]

    def _download(self, file: str) -> None:
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(self._name, file, revision=self._commit)
        except Exception as error:  # the hub client raises HTTP, validation and OS errors alike
            # Only a 404 means that there is no such file. After any other failure, going on would
            # serve the model without its chat template or its stop tokens.
            if _status(error) != 404:
                raise UsageError(
                    f"{file} of {self._name} could not be fetched from the hub ({_reason(error)}): check the "
                    "network and the free space in HF_HOME, and set HF_TOKEN for a gated model"
                ) from None


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error. The hub client wraps those that lack the hub's own error header."""
    response = getattr(error.__cause__, "response", getattr(error, "response", None))
    return getattr(response, "status_code", None)


def _reason(error: BaseException) -> str:
    if status := _status(error):
        return f"HTTP {status}"
    error = error.__cause__ or error
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def locate(name: str, revision: str | None, what: str, first: str = "config.json") -> Folder:
    """The folder or hub repository of that name. A repository's commit is the one that `first` comes from."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return Folder(folder)
    if folder.exists():
        raise UsageError(f"the {what} {name} is a file: give the folder that contains it")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UsageError(f"the {what} folder {name} does not exist: check the path")
    import huggingface_hub as hub
    from huggingface_hub import constants

    try:
        # A download would hide that the hub is down, and then each file that is not cached would time out.
        url = hub.hf_hub_url(name, first, revision=revision)
        hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return Snapshot(Path(hub.hf_hub_download(name, first, revision=revision)).parent, name)
    except Exception as error:  # the hub client raises HTTP, validation and OS errors alike
        reason = _reason(error)
    cached = None
    with suppress(ValueError):  # not a repository's name, as `reason` says
        cached = hub.try_to_load_from_cache(name, first, revision=revision)
    if not isinstance(cached, str):
        raise UsageError(
            f"the {what} {name} is not a folder and could not be fetched from the hub ({first}: {reason}): "
            "check the name, the revision and the network, and set HF_TOKEN for a gated model"
        )
    if not constants.HF_HUB_OFFLINE:
        log.warning("the hub does not serve %s (%s): using the cached copy", name, reason)
    return Folder(Path(cached).parent)
