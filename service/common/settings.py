"""A node's settings. service/cli/nodes.py has the default and the meaning of each."""

import ipaddress
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class WorkerSettings:
    """The settings of `hlokiln worker`, which `hlokiln serve` has too."""

    redis_url: str | None = field(repr=False)  # The URL may hold a password.
    signing_key: Path | None
    signed_jobs_only: bool
    workers: int
    job_seconds: float
    job_memory_bytes: int
    kernel_cache_bytes: int
    drain_seconds: int
    log_format: str


@dataclass(frozen=True)
class Settings(WorkerSettings):
    """The settings of `hlokiln serve`."""

    host: str
    port: int
    allow_unauthenticated: bool
    data_dir: Path
    tokens_file: Path
    parsers: int
    max_queue: int
    max_body_bytes: int
    max_held_bytes: int
    upload_seconds: float
    worker_wait_seconds: float
    cache_bytes: int
    cache_ttl_seconds: float | None
    memory_cache_bytes: int

    @property
    def is_loopback(self) -> bool:
        address = ip_address(self.host)
        return address is not None and address.is_loopback


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Return the address that `host` spells out, or None for a name. DNS is not asked, since its answers can change."""
    try:
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return None
