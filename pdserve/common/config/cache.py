"""Settings of the prefix cache in host memory. Names follow SGLang's flags."""

from dataclasses import dataclass

from pdserve.common.config.field import setting
from pdserve.common.errors import UsageError


@dataclass(frozen=True)
class HostCacheConfig:
    """Host cache"""

    enable_hierarchical_cache: bool = setting(False, "Keep a second, larger prefix cache in host memory.")
    hicache_size: float = setting(
        0.0, "The host cache's size per rank, in GB. Default: by --hicache-ratio.", minimum=0, maximum=1e6
    )
    hicache_ratio: float = setting(2.0, "Its size as a multiple of the KV pool's.", minimum=1, maximum=1e6)
    hicache_ranks: int = setting(1, "Ranks that start such a cache on this machine.", minimum=1, hidden=True)

    def __post_init__(self) -> None:
        is_sized = self.hicache_size or self.hicache_ratio != HostCacheConfig.hicache_ratio
        if is_sized and not self.enable_hierarchical_cache:
            raise UsageError("the host cache is given a size, but is off: add --enable-hierarchical-cache")

    def pages(self, page_bytes: int, pool_pages: int) -> int:
        pages = int(
            self.hicache_size * 1e9 // page_bytes if self.hicache_size else self.hicache_ratio * pool_pages
        )
        if not pages:
            raise UsageError(
                f"--hicache-size {self.hicache_size:g} is under one page of {page_bytes} bytes: raise it"
            )
        return pages

    def check(self, disable_radix_cache: bool) -> None:
        if self.enable_hierarchical_cache and disable_radix_cache:
            raise UsageError(
                "--enable-hierarchical-cache extends the cache that --disable-radix-cache turns off: give one"
            )
