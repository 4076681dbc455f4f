"""Images for `LLM`, whose caller may also give a Pillow image, a file's bytes or a path."""

import asyncio
import base64
import io
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from pdserve.api.config import ApiConfig
from pdserve.api.images.downloads import Downloads
from pdserve.api.images.sources import NeedsDownloads, RequestImages
from pdserve.common.images.files import as_seen

T = TypeVar("T")
_IMAGE_KEYS = ("image", "image_pil", "url", "path")  # as Transformers and vLLM name them in a part
_LIKELY_PATH = re.compile(r"[^:]{0,4000}\.\w{2,5}")  # base64 has no dot, and a URL has a colon


def as_urls(given: Any) -> Any:
    """An image, or nested lists of them, with each as a string that a server would take."""
    if isinstance(given, list | tuple):
        return [as_urls(each) for each in given]
    if isinstance(given, Image.Image):
        image, file = as_seen(given), io.BytesIO()
        is_plain = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
        (image if is_plain else image.convert("RGBA")).save(file, "PNG", compress_level=1)
        given = file.getvalue()
    elif isinstance(given, os.PathLike) or (isinstance(given, str) and os.path.isfile(given[:4096])):
        try:
            given = Path(given).read_bytes()
        except OSError as error:
            raise ValueError(f"An image cannot be read: {error}") from None
    elif isinstance(given, str) and _LIKELY_PATH.fullmatch(given):
        raise ValueError(f"An image cannot be read: there is no file {given!r}.")
    if not isinstance(given, bytes | str | Mapping | None):
        raise ValueError(f"An image is a Pillow image, bytes, a path or a URL, not {type(given).__name__}.")
    return base64.b64encode(given).decode() if isinstance(given, bytes) else given


def with_url_parts(messages: Any) -> Any:
    """Chat messages, with every image as an `image_url` part. Whatever is malformed is left to be refused."""

    def part(given: Any) -> Any:
        if isinstance(given, Mapping) and given.get("type") in ("image", "image_pil"):
            for key in filter(given.__contains__, _IMAGE_KEYS):
                return {"type": "image_url", "image_url": as_urls(given[key])}
        return given

    def message(given: Any) -> Any:
        has_parts = isinstance(given, Mapping) and isinstance(given.get("content"), list)
        return {**given, "content": list(map(part, given["content"]))} if has_parts else given

    return list(map(message, messages)) if isinstance(messages, list | tuple) else messages


def fetched(images: RequestImages, config: ApiConfig, plan: Callable[[], T]) -> T:
    """Run `plan`, after any downloads that it needs."""

    async def download(urls: list[str]) -> None:
        for url in urls:  # a batch is not one request, so the limits are for each image
            async with Downloads(config).fetch([url]) as files:
                images.downloaded |= files

    try:
        return plan()
    except NeedsDownloads as needed:
        with ThreadPoolExecutor(1) as thread:  # the caller's may have an event loop, as in a notebook
            thread.submit(asyncio.run, download(needed.urls)).result()
        return plan()
